"""Problems for tests of back ends, written tersely or drawn at random. `contract` checks plans for them."""

import math

import torch

from flashpool._core import geometry
from flashpool._core.geometry import UNIT, Axis, Kind
from flashpool._core.operations import Operation
from flashpool._core.problem import Layout, Problem
from flashpool._core.reductions import Reduction

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
POWERS = (1.0, 2.0, 2.0, 3.0, 4.0, 0.5, 2.5, -1.0, -2.0)


def make_problem(
    reduction,
    shape,
    kernel=None,
    stride=None,
    padding=0,
    dilation=1,
    ceil_mode=False,
    *,
    outputs=None,
    dtype=torch.float32,
    layout="default",
    result_layout=None,
    device="cpu",
    batched=True,
    **fields,
):
    """A problem on `shape`, which is (batch, channels, *sizes) even when it is not `batched`.

    `kernel` alone gives sliding windows, `outputs` alone adaptive ones, and both fractional ones. Each is an
    int or has an entry for each axis; an entry of `padding` may be a (before, after) pair. `result_layout`
    defaults to `layout`. `fields` are Problem's own: count_padding, divisor, power and index_dtype.
    """
    batch, channels, *sizes = shape

    def along(axis, value):
        return value if isinstance(value, int) else value[axis]

    def make_axis(axis, size):
        if kernel is None:
            return geometry.adaptive(size, along(axis, outputs))
        if outputs is not None:
            return Axis(Kind.FRACTIONAL, size, along(axis, outputs), along(axis, kernel))
        pad = along(axis, padding)
        before, after = (pad, pad) if isinstance(pad, int) else pad
        step = along(axis, stride or kernel)
        return geometry.sliding(
            size, along(axis, kernel), step, before, after, along(axis, dilation), ceil_mode
        )

    axes = (UNIT,) * (3 - len(sizes)) + tuple(make_axis(*pair) for pair in enumerate(sizes))
    return Problem(
        *(
            Reduction(reduction),
            axes,
            len(sizes),
            (batch, channels) if batched else (channels,),
            dtype,
            torch.device(device),
        ),
        *(Layout(layout), Layout(result_layout or layout)),
        **fields,
    )


def spans(axis):
    """Each window's positions, padding included, from the definition. A fractional window is put at 0."""
    if axis.kind is Kind.ADAPTIVE:
        size, count = axis.size, axis.outputs
        return [range(index * size // count, -(-(index + 1) * size // count)) for index in range(count)]
    step = 0 if axis.kind is Kind.FRACTIONAL else axis.stride
    starts = (index * step - axis.before for index in range(axis.outputs))
    return [range(start, start + axis.kernel * axis.dilation, axis.dilation) for start in starts]


def is_valid(problem):
    """Whether there are windows, and each holds a real element."""
    return all(
        axis.outputs > 0 and all(any(0 <= at < axis.size for at in span) for span in spans(axis))
        for axis in problem.axes
    )


def random_problem(rng, reduction=None, kind=None, elements=2000, **overrides):
    """A valid problem of at most about `elements` inputs, from a `random.Random`.

    `kind` is "sliding", "adaptive" or "fractional". `overrides` replace any argument of `make_problem`.
    """
    kinds = {"max": ("adaptive", "fractional"), "mean": ("adaptive",)}
    if reduction is None:
        reduction = rng.choice(
            [name for name in kinds if kind in kinds[name]] or ["max", "min", "mean", "norm"]
        )
    reduction = Reduction(reduction).value
    kind = Kind(kind or rng.choice(("sliding", "sliding", *kinds.get(reduction, ()))))
    dtypes = FLOATS + {"max": INTEGERS, "min": INTEGERS, "mean": (torch.int64,), "norm": ()}[reduction]
    for _ in range(1000):
        rank = rng.choice((2, 3) if kind is Kind.FRACTIONAL else (1, 2, 2, 3))
        planes = [rng.choice((1, 1, 2, 3)), rng.choice((1, 2, 3, 4, 8, 16, 17, 35))]
        side = max(2, round(1.5 * (elements / math.prod(planes)) ** (1 / rank)))
        shape = overrides.get("shape", (*planes, *(rng.randint(1, side) for _ in range(rank))))
        layout = overrides.get("layout", rng.choice(list(Layout)))
        arguments = {
            "shape": shape,
            "dtype": rng.choice(dtypes),
            "layout": layout,
            "result_layout": rng.choice((layout, layout, Layout.DEFAULT)),
            "index_dtype": rng.choice((torch.int32, torch.int64)),
            **_random_windows(rng, kind, shape[2:], padded=reduction != "norm"),
        }
        if reduction == "mean" and kind is Kind.SLIDING:
            arguments |= {"count_padding": rng.random() < 0.5, "divisor": rng.choice((None,) * 4 + (3, -2))}
        if reduction == "norm":
            arguments["power"] = rng.choice(POWERS)
        problem = make_problem(reduction, **arguments | overrides)
        if is_valid(problem) and ("shape" in overrides or math.prod(shape) <= elements):
            return problem
    raise ValueError(f"no valid problem has {overrides}")


def _random_windows(rng, kind, sizes, padded):
    if kind is Kind.ADAPTIVE:
        return {"outputs": [rng.choice((1, rng.randint(1, 7), rng.randint(1, size + 3))) for size in sizes]}
    kernel = [rng.choice((1, 2, 2, 3, 3, 4, 5, rng.randint(1, size + 2))) for size in sizes]
    if kind is Kind.FRACTIONAL:
        kernel = [min(pair) for pair in zip(kernel, sizes, strict=True)]
        room = [size - taps + 1 for size, taps in zip(sizes, kernel, strict=True)]
        return {"kernel": kernel, "outputs": [rng.randint(1, most) for most in room]}
    padding = [rng.choice((0, taps // 2, (rng.randrange(taps), rng.randrange(taps)))) for taps in kernel]
    return {
        "kernel": kernel,
        "stride": [rng.choice((1, 2, 3, taps)) for taps in kernel],
        "padding": padding if padded else 0,
        "dilation": [rng.choice((1, 1, 1, 1, 2, 3)) for _ in kernel],
        "ceil_mode": rng.random() < 0.3,
    }


def operations(problem):
    """The operations that a back end may be asked for on a problem."""
    chosen = [Operation.POOL, Operation.BACKWARD] if problem.dtype.is_floating_point else [Operation.POOL]
    if problem.reduction.selects:
        chosen += [Operation.POOL_WITH_MASK, Operation.LOCATE]
        if not problem.fractional:
            chosen += [Operation.CHECK_MASK, Operation.ENCODE, Operation.UNPOOL, Operation.TAKE]
    return chosen
