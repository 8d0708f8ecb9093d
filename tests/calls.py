"""Calls of the public functions, drawn at random, and the comparison of two implementations of one."""

import math
from typing import NamedTuple

import torch

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
FAMILIES = (
    "max_pool",
    "avg_pool",
    "lp_pool",
    "adaptive_max_pool",
    "adaptive_avg_pool",
    "fractional_max_pool",
)
# In torch 2.11 an infinite norm is always 1, so only the oracle can judge ours there.
TORCH_HAS_INFINITE_NORMS = torch.nn.functional.lp_pool1d(torch.tensor([[2.0]]), math.inf, 1).item() == 2


class Call(NamedTuple):
    name: str
    input: torch.Tensor
    keywords: dict

    def __call__(self, module, input=None):
        return getattr(module, self.name)(self.input if input is None else input, **self.keywords)

    def __repr__(self):
        input = self.input
        return f"{self.name}({input.dtype} {tuple(input.shape)} strides {input.stride()}, {self.keywords})"


def channels_last(tensor, rank=None):
    channels = 1 if rank is None else -rank - 1
    return tensor.movedim(channels, -1).clone(memory_format=torch.contiguous_format).movedim(-1, channels)


def draw_data(shape, dtype, special):
    """Small integers, so that there are ties, and with `special` NaN and -inf or the integer extremes."""
    data = torch.randint(-4, 5, shape)
    if dtype is torch.bool:
        return data > 2
    data, chance = data.to(dtype), torch.rand(shape)
    if special and dtype.is_floating_point:
        return data.masked_fill(chance < 0.3, -math.inf).masked_fill(chance > 0.96, math.nan)
    if special:
        limits = torch.iinfo(dtype)
        return data.masked_fill(chance < 0.3, limits.min).masked_fill(chance > 0.96, limits.max)
    return data


def draw_call(rng, family, dtype, added=False):
    """With `added`, the arguments that PyTorch lacks are drawn too. The call may be invalid."""
    rank = rng.choice((2, 3) if family == "fractional_max_pool" else (1, 2, 2, 3))
    sizes = [rng.randint(1, (20, 9, 5)[rank - 1]) for _ in range(rank)]
    planes = [*rng.choice(([2], [1], [2], [])), rng.choice((1, 2, 3, 5))]
    selects = "max" in family or "min" in family
    input = draw_data(planes + sizes, dtype, special=selects and rng.random() < 0.5)
    if family == "lp_pool":
        input = input.abs() + 1
    if rng.random() < 0.5:
        input = channels_last(input, rank)

    def each(low, high):
        return tuple(rng.randint(low, high) for _ in range(rank))

    keywords = {"return_indices": rng.random() < 0.5} if selects else {}
    if family.startswith("adaptive"):
        keywords["output_size"] = rng.choice((1, each(1, 3), each(1, 7)))
    elif family == "fractional_max_pool":
        kernel = [rng.randint(1, min(size, 3)) for size in sizes]
        outputs = [rng.randint(1, size - taps + 1) for size, taps in zip(sizes, kernel, strict=True)]
        samples = torch.rand(([1, *planes])[-2], planes[-1], rank).to(dtype)
        keywords |= {"kernel_size": kernel, "output_size": outputs, "_random_samples": samples}
    else:
        kernel = each(1, 4) if family != "lp_pool" or rank > 1 or added else rng.randint(1, 4)
        keywords |= {"kernel_size": kernel, "stride": rng.choice((None, each(1, 3)))}
        keywords["ceil_mode"] = rng.random() < 0.4
        if selects or added:
            keywords["dilation"] = rng.choice((1, each(1, 3)))
        if family == "lp_pool":
            keywords["norm_type"] = rng.choice((1, 2, 2.0, 3, 0.5, -2, math.inf, -math.inf))
        else:
            pairs = tuple(zip(each(0, 3), each(0, 3), strict=True))
            extras = ("same", "same_lower", "valid", pairs, pairs, each(0, 2)) if added else ()
            keywords["padding"] = rng.choice((0, tuple(rng.randint(0, k // 2) for k in kernel), *extras))
        if family == "avg_pool":
            keywords["count_include_pad"] = rng.random() < 0.5
            if rank > 1 or added:
                keywords["divisor_override"] = rng.choice((None, None, None, 3, -2))
    return Call(f"{family}{rank}d", input, keywords)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def differentiate(function, input, seed=0):
    """The results and, for floats, the gradient under an uneven upstream one, exact in every dtype."""
    if not input.is_floating_point():
        return as_tuple(function(input))
    leaf = input.detach().requires_grad_()
    results = as_tuple(function(leaf))
    upstream = torch.randint(-8, 9, results[0].shape, generator=torch.Generator().manual_seed(seed)) / 4
    return *results, *torch.autograd.grad(results[0], leaf, upstream.to(results[0].dtype))


def assert_same(actual, expected, what="", exact=False):
    """Floats may differ by a rounding of their own dtype, unless `exact`."""
    for left, right in zip(as_tuple(actual), as_tuple(expected), strict=True):
        tolerance = 0 if exact or not left.is_floating_point() else max(torch.finfo(left.dtype).eps, 1e-5)
        tolerance = min(tolerance, 1e-11) if left.dtype is torch.float64 else tolerance
        right = right.to(left.dtype) if left.is_floating_point() else right
        torch.testing.assert_close(
            left, right, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{what}: {text}"
        )
