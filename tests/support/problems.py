"""Problems for tests of kernels, written tersely or drawn at random. `contract` checks plans for them."""

import dataclasses
import math

import torch

from flashpool._core import geometry
from flashpool._core.forms import Layout
from flashpool._core.geometry import UNIT, Axis, Kind
from flashpool._core.reductions import BY_NAME
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._torch.tensors import DTYPES, TORCH_DTYPES
from support import draw, reference
from support.tensors import FLOATS

FAMILIES = {"max": "max", "min": "min", "mean": "avg", "norm": "lp"}
OTHER_FAMILIES = {"max": ["adaptive_max", "fractional_max"], "mean": ["adaptive_avg"]}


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
    index_dtype=torch.int64,
    **fields,
):
    """A problem on `shape`, which is (batch, channels, *sizes) even when it is not `batched`.

    `kernel` alone gives sliding windows, `outputs` alone adaptive ones, and both fractional ones. Each is an
    int or has an entry for each axis; an entry of `padding` may be a (before, after) pair. `result_layout`
    defaults to `layout`. `fields` are the reduction's, which ignores those that it lacks.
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
    kind = BY_NAME[reduction]
    own = {field.name for field in dataclasses.fields(kind)}
    fields = {name: value for name, value in ({"count_padding": True} | fields).items() if name in own}
    planes = (batch, channels) if batched else (channels,)
    return WindowProblem(
        *(kind(**fields), axes, len(sizes), planes, DTYPES[dtype], torch.device(device)),
        *(Layout(layout), Layout(result_layout or layout), DTYPES[index_dtype]),
    )


def torch_slots(operation, problem):
    """The slots of the operands and of the results, with PyTorch's dtypes."""
    return [
        [slot._replace(dtype=TORCH_DTYPES[slot.dtype]) for slot in slots]
        for slots in operation.slots(problem)
    ]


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


def random_problem(rng, reduction=None, elements=2000, **overrides):
    """The problem of a valid drawn call of at most `elements` inputs. `overrides` go to `make_problem`."""
    reduction = reduction or rng.choice(list(FAMILIES))
    family = rng.choice([FAMILIES[reduction]] * 2 + OTHER_FAMILIES.get(reduction, []))
    dtypes = [*FLOATS, *(getattr(torch, name) for name in draw.FAMILIES[family])]
    while True:
        rank, shape, keywords = draw.draw_geometry(rng, family, (elements // 10, elements))
        layout = rng.choice(list(Layout))
        arguments = {
            "dtype": rng.choice(dtypes),
            "layout": layout,
            "result_layout": rng.choice((layout, layout, Layout.DEFAULT)),
            "index_dtype": rng.choice((torch.int32, torch.int64)),
            **_windows_of(shape[-rank:], keywords),
        }
        problem = make_problem(reduction, (1, *shape)[-rank - 2 :], **arguments | overrides)
        if is_valid(problem) and math.isfinite(keywords.get("norm_type", 0)):
            return problem


def _windows_of(sizes, keywords):
    """`make_problem`'s arguments, from those of a public function."""
    names = {"kernel_size": "kernel", "output_size": "outputs", "norm_type": "power"}
    names |= {"count_include_pad": "count_padding", "divisor_override": "divisor"}
    arguments = {names.get(name, name): value for name, value in keywords.items()}
    if "power" in arguments:
        arguments["power"] = float(arguments["power"])
    if isinstance(keywords.get("padding"), str):
        arguments["padding"] = [
            reference.padding_pair(padding, size, (taps - 1) * gap + 1, step)
            for size, taps, step, padding, gap in draw.sliding_axes(sizes, keywords)
        ]
    return arguments


def operations(problem):
    """The operations that a set of kernels may be asked for on a problem."""
    chosen = [Operation.POOL, Operation.BACKWARD] if problem.dtype.is_floating_point else [Operation.POOL]
    if problem.reduction.selects:
        chosen += [Operation.POOL_WITH_WINNERS, Operation.LOCATE]
        if not problem.fractional:
            chosen += [Operation.CHECK_WINNERS, Operation.ENCODE, Operation.UNPOOL, Operation.TAKE]
    return chosen
