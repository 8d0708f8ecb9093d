"""Tensors and single planes past 2^31 elements. These need 12 GB, and run with `make test-large`."""

import math

import pytest
import torch
from support import reference

import flashpool

pytestmark = pytest.mark.large

PAST_INT32 = 2**31 + 2**24


@pytest.fixture(autouse=True)
def on_our_kernels(monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")


def repeated(block, dimension, count, channels_last):
    """Repeats a block along a dimension that only sizes of one precede."""
    counts = [count if axis == dimension else 1 for axis in range(block.dim())]
    if not channels_last:
        return block.repeat(counts)
    return block.movedim(1, -1).repeat(counts[0], *counts[2:], 1).movedim(-1, 1)


def assert_repeats(large, small, dimension, count, step=0):
    """`large` must be the first third of `small`, its middle third many times, and its last third."""
    large, small = large.unflatten(dimension, (count, -1)), small.unflatten(dimension, (3, -1))
    large, small = large.movedim(dimension, 0), small.movedim(dimension, 0)
    torch.testing.assert_close((large[0], large[-1]), (small[0], small[2] + step * (count - 3)))
    middle = large[1]
    torch.testing.assert_close(middle, small[1])
    for done in range(0, count - 2, 1000):
        part = large[1:-1][done : done + 1000]
        if step:
            part = part - step * torch.arange(done, done + len(part)).view(-1, *[1] * middle.dim())
        assert part.equal(middle.expand_as(part)), f"wrong after {done} repeats"


# No block's size divides 2^32, so an offset that wraps lands on other values.
@pytest.mark.parametrize(
    ("shape", "dimension", "channels_last"),
    [
        pytest.param((1, 19, 30, 43), 0, False, id="batch"),
        pytest.param((1, 19, 30, 43), 0, True, id="channels-last batch"),
        pytest.param((1, 1, 12, 4099), 2, False, id="plane"),
        pytest.param((1, 19, 12, 211), 2, True, id="channels-last image"),
        pytest.param((1, 1, 36_036), 2, False, id="row"),
        pytest.param((1, 1, 6, 90, 91), 2, False, id="volume"),
    ],
)
@pytest.mark.parametrize("family", ["max", "avg"])
def test_values_and_gradients(family, shape, dimension, channels_last):
    torch.manual_seed(0)
    name, count = f"{family}_pool{len(shape) - 2}d", math.ceil(PAST_INT32 / math.prod(shape))
    block, results = torch.randint(-100, 100, shape).bfloat16(), []
    upstream = torch.randint_like(getattr(reference, name)(block, 3, 2, 1), -4, 5)
    for module, repeats in ((flashpool, count), (reference, 3)):
        input = repeated(block, dimension, repeats, channels_last).requires_grad_()
        values = getattr(module, name)(input, 3, 2, 1)
        (gradient,) = torch.autograd.grad(
            values, input, repeated(upstream, dimension, repeats, channels_last)
        )
        results.append((values.detach(), gradient))
    for large, small in zip(*results, strict=True):
        assert_repeats(large, small, dimension, count)


@pytest.mark.parametrize("kernel", [6, 18], ids=["byte mask", "wide mask"])
def test_indices_and_unpooling_in_one_plane(kernel):
    torch.manual_seed(0)
    block = torch.randint(256, (1, 1, 18, 4086), dtype=torch.uint8)
    count, results = math.ceil(PAST_INT32 / block.numel()), []
    for module, repeats in ((flashpool, count), (reference, 3)):
        values, indices = module.max_pool2d(repeated(block, 2, repeats, False), kernel, return_indices=True)
        results.append((values, indices, module.max_unpool2d(values, indices, kernel)))
    assert results[0][1].max() > 2**31
    for large, small, step in zip(*results, (0, block.numel(), 0), strict=True):
        assert_repeats(large, small, 2, count, step)


@pytest.mark.parametrize("outputs", [1, 3])
def test_adaptive_windows_over_one_plane(outputs):
    side = math.isqrt(PAST_INT32)
    plane = torch.ones(1, 1, side, side, dtype=torch.bfloat16)
    plane[..., -2, -3] = 2
    assert flashpool.adaptive_avg_pool2d(plane, outputs).eq(1).all()
    values, indices = flashpool.adaptive_max_pool2d(plane.requires_grad_(), outputs, return_indices=True)
    assert (values[..., -1, -1], indices[..., -1, -1]) == (2, (side - 1) * side - 3)
    (gradient,) = torch.autograd.grad(values.sum(), plane)
    assert gradient.count_nonzero() == outputs**2 and gradient[..., -2, -3] == 1
