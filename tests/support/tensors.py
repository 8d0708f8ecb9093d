"""Seeded tensors in awkward strides, with awkward values."""

import math

import torch

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
VIEWS = ("default", "channels_last", "offset", "sliced", "permuted", "expanded", "overlapping", "negated")
FILLS = ("normal", "ties", "special", "rare", "constant")


def strided(shape, view, rng, fill):
    """A view of `fill(count)`, a flat tensor that has just the elements which the strides reach."""
    order = list(range(len(shape)))
    if view == "permuted":
        rng.shuffle(order)
    elif len(shape) > 1 and (view == "channels_last" or (view != "default" and rng.random() < 0.4)):
        order.append(order.pop(1))
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order):
        gaps = rng.choice(((1, 0), (1, 0), (2, 0), (1, 3))) if view == "sliced" else (1, 0)
        strides[dimension] = step * gaps[0]
        step = strides[dimension] * (max(shape[dimension], 1) + gaps[1])
    if view == "expanded":
        strides = [rng.choice((0, stride)) for stride in strides]
    elif view == "overlapping":
        strides = [(stride + 1) // 2 for stride in strides]
    elif view == "scalar":
        strides = [0] * len(shape)
    offset = rng.choice((1, 3, 7)) if view in ("offset", "sliced") else 0
    reach = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    tensor = fill(offset + reach + 1).as_strided(shape, strides, offset)
    return torch._neg_view(tensor) if view == "negated" and tensor.is_floating_point() else tensor


def values(count, dtype, fill, rng, extremes=True):
    """`extremes` allows the largest and smallest finite floats, which a sum may lose."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def whole(low, high):
        return torch.randint(low, high, (count,), generator=generator)

    if dtype == torch.bool:
        return whole(0, rng.choice((2, 2, 30))).bool() ^ (rng.random() < 0.5)
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        odd = [math.nan, -math.nan, math.inf, -math.inf, -math.inf, 0.0, -0.0]
        odd += (
            [limits.max, limits.min, limits.tiny * limits.eps, -limits.tiny * limits.eps] if extremes else []
        )
        plain = torch.randn(count, generator=generator, dtype=torch.float64)
    else:
        odd = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1]
        plain = whole(-(2**62), 2**62)
    odd = torch.tensor(rng.sample(odd, rng.randint(1, len(odd))), dtype=dtype)
    if fill == "constant":
        return odd[:1].repeat(count)
    base = (plain if fill in ("normal", "rare") else whole(-2, 3)).to(dtype)
    if fill in ("normal", "ties"):
        return base
    # A rare NaN is the harder case for a kernel that notices one and then takes a slower path.
    one_in = rng.choice((1, 2, 10)) if fill == "special" else max(count // 2, 1)
    return torch.where(whole(0, one_in) == 0, odd[whole(0, len(odd))], base)


def channels_last(tensor, rank=None):
    channels = 1 if rank is None else -rank - 1
    return tensor.movedim(channels, -1).clone(memory_format=torch.contiguous_format).movedim(-1, channels)


def memory_of(tensor):
    """A copy of all the bytes behind a view."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).clone()


def same_strides(left, right):
    pairs = zip(left.shape, left.stride(), right.stride(), strict=True)
    return left.numel() == 0 or all(size == 1 or ours == theirs for size, ours, theirs in pairs)
