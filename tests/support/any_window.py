"""Draws calls of `pool` with all its arguments, on arrays as people hold them, and checks them."""

import math
import os
import random
from unittest import mock

import numpy as np
import torch

import flashpool
from flashpool._engine import dispatch
from support import windows_in_numpy
from support.comparing import differentiate

ASSOCIATIVE = ("max", "min", "sum", "mean", "var", "std", "prod", "logsumexp")
RANKS = ("median", "quantile", "mode")
DTYPES = ("float32", "float32", "float64", "float16", "uint8", "int16", "uint32", "int64", "uint64", "bool")
MODES = (None, "constant", "reflect", "replicate", "circular", "symmetric")
INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")


def _values(rng, shape, dtype, reduce):
    numbers = np.random.default_rng(rng.getrandbits(32))
    if dtype.kind == "f":
        values = numbers.normal(1, 0.2 if reduce == "prod" else 2, shape)
        values = values.round() if reduce == "mode" else values
        return np.where(numbers.random(shape) < rng.choice([0, 0, 0.1]), np.nan, values).astype(dtype)
    top = 1 if dtype.kind == "b" else np.iinfo(dtype).max
    if reduce == "logsumexp" or dtype.kind == "b" or rng.random() < 0.5:
        return numbers.integers(0, min(top, 5), shape, endpoint=True).astype(dtype)
    return dtype.type(top) - numbers.integers(0, 100, shape).astype(dtype)


def held(rng, array):
    """The same values with their axes in any order in memory, perhaps flipped or with gaps."""
    order = rng.sample(range(array.ndim), array.ndim) if rng.random() < 0.5 else list(range(array.ndim))
    steps = [rng.choice([1, 1, 1, 1, -1, 2]) if rng.random() < 0.5 else 1 for _ in order]
    extra = [rng.choice([0, 0, 0, 3]) for _ in order]
    sizes = [array.shape[axis] for axis in order]
    room = np.zeros(
        [size * abs(step) + more for size, step, more in zip(sizes, steps, extra, strict=True)], array.dtype
    )
    view = room[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, sizes))].transpose(
        np.argsort(order)
    )
    view[...] = array
    return view


def draw(seed, reductions=ASSOCIATIVE + RANKS, dtypes=DTYPES, elements=(30, 400, 6000)):
    """The input, the reduction and the other arguments."""
    rng = random.Random(seed)
    reduce, dtype, rank = rng.choice(reductions), np.dtype(rng.choice(dtypes)), rng.choice([1, 2, 2, 3])
    ndim = rank + rng.choice([0, 0, 1, 2])
    shares = [rng.random() + 0.2 for _ in range(ndim)]
    total = rng.choice(elements)
    shape = [max(round(total ** (share / sum(shares))), 1) for share in shares]
    dims = rng.sample(range(ndim), rank) if rng.random() < 0.6 else list(range(ndim - rank, ndim))
    modes = rng.choice([[None] * rank, [rng.choice(MODES)] * rank, [rng.choice(MODES) for _ in dims]])
    kernel, dilation, padding = [], [], []
    for axis, mode in zip(dims, modes, strict=True):
        taps = rng.choice([1, 2, 3, 3, 5, 9] if rank < 3 else [1, 2, 3])
        gap = rng.choice([1, 1, 1, 2]) if shape[axis] > 1 else 1
        extent = (taps - 1) * gap + 1
        most = extent - 1 if mode is None else rng.choice([extent - 1, min(2 * shape[axis] + 1, 12)])
        pair = rng.choice(
            [(0, 0), (extent // 2, (extent - 1) // 2), (rng.randint(0, most), rng.randint(0, most))]
        )
        kernel, dilation = [*kernel, taps], [*dilation, gap]
        padding.append(pair if shape[axis] + sum(pair) >= extent else (extent // 2, extent // 2))
    stride = [rng.choice([1, 1, 1, 2, 3]) for _ in dims]
    arguments = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    arguments |= {"dim": dims, "padding_mode": modes, "ceil_mode": rng.random() < 0.15}
    numbers = np.random.default_rng(seed)
    if "constant" in modes:
        arguments["fill"] = rng.choice([0, 1])
    if rng.random() < 0.35:
        arguments["footprint"] = numbers.random(kernel) < 0.7
        arguments["footprint"].flat[rng.randrange(math.prod(kernel))] = True
    if reduce in ("sum", "mean", "var", "std") and rng.random() < 0.45:
        low = -1 if reduce == "sum" else 0.1
        arguments["weights"] = [
            numbers.uniform(low, 1, taps) if axis == 0 or rng.random() < 0.8 else None
            for axis, taps in enumerate(kernel)
        ]
    elif reduce in ("var", "std"):
        arguments["correction"] = rng.choice([0, 1])
    if reduce == "quantile":
        arguments["q"] = rng.choice([0, 1, 0.25, rng.random()])
    if reduce in ("median", "quantile"):
        arguments["interpolation"] = rng.choice([None, *INTERPOLATIONS])
    if rng.random() < 0.3:
        arguments["mask"] = held(
            rng, numbers.random([size if rng.random() < 0.7 else 1 for size in shape]) < 0.7
        )
    if rng.random() < 0.25:
        arguments["min_count"] = rng.randint(1, math.prod(kernel))
    arguments |= {"skip_nan": rng.random() < 0.3, "empty": 1}
    return held(rng, _values(rng, shape, dtype, reduce)), reduce, arguments


def assert_same(found, expected, magnitude):
    """`expected` holds objects. Floats may err by their precision, relative to the size of the input."""
    assert found.shape == expected.shape
    if found.dtype.kind != "f":
        assert [*map(int, found.flat)] == [*map(int, expected.flat)]
        return
    with np.errstate(over="ignore"):
        expected, tolerance = expected.astype(found.dtype), max(40 * np.finfo(found.dtype).eps, 1e-12)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * magnitude)


def check(input, reduce, arguments):
    before, found = input.copy(), flashpool.pool(input, reduce, **arguments)
    is_large = reduce in ("sum", "mean") and input.dtype.kind != "f"
    assert_same(
        found, windows_in_numpy.pool(input, reduce, **arguments), float(input.max()) if is_large else 1
    )
    np.testing.assert_array_equal(input, before)
    return found


def as_tensor(array):
    """It lies in memory as the array does, but for flips, which PyTorch lacks."""
    return torch.from_numpy(array.copy("K") if min(array.strides) < 0 else array)


def check_gradient(input, reduce, arguments):
    """Our kernels and our decomposition must both give NumPy's values, and agree on the gradient."""
    expected, found = windows_in_numpy.pool(input, reduce, **arguments), {}
    if "mask" in arguments:
        arguments = arguments | {"mask": as_tensor(arguments["mask"])}
    for backend in "cpu", "torch":
        with mock.patch.dict(os.environ, FLASHPOOL_BACKEND=backend), dispatch.recording() as ran:
            values, found[backend] = differentiate(
                lambda leaf: flashpool.pool(leaf, reduce, **arguments), as_tensor(input)
            )
        assert {choice.backend for choice in ran} == {backend}
        assert_same(values.detach().numpy(), expected, 1)
    if reduce == "prod":  # PyTorch gives a NaN factor either NaN or the product of the others, by its method.
        found = {name: each.masked_fill(as_tensor(input).isnan(), 0) for name, each in found.items()}
    torch.testing.assert_close(found["cpu"], found["torch"], equal_nan=True)
