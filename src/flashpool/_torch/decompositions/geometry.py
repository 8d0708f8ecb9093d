"""A call's window arguments, and the positions that its windows hold."""

# PyTorch's stubs are narrower than what its functions, and TorchScript, accept.
# mypy: disable-error-code="attr-defined, no-any-return"
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from flashpool._core.geometry import larger


class Window(NamedTuple):
    """Sliding windows, with an entry for each axis. `same` names a padding that depends on the size."""

    kernel: list[int]
    stride: list[int]
    before: list[int]
    after: list[int]
    dilation: list[int]
    same: str
    ceil_mode: bool


def integers(value: Any) -> list[int]:
    """An integer, or a sequence of them, as a list. None is an empty one."""
    if not torch.jit.is_scripting():
        entries = value if isinstance(value, (tuple, list)) else [] if value is None else [value]
        # A size that is being traced has to stay as it is.
        return [e if isinstance(e, (Tensor, torch.SymInt, Proxy)) else operator.index(e) for e in entries]  # type: ignore[misc]
    # TorchScript has a type for each length of tuple.
    elif isinstance(value, int):
        return [value]
    elif torch.jit.isinstance(value, list[int]):
        return value
    elif torch.jit.isinstance(value, tuple[int]):
        return [value[0]]
    elif torch.jit.isinstance(value, tuple[int, int]):
        return [value[0], value[1]]
    elif torch.jit.isinstance(value, tuple[int, int, int]):
        return [value[0], value[1], value[2]]
    elif torch.jit.isinstance(value, int | None):  # `is None` is never true of an Any.
        return torch.jit.annotate(list[int], [])
    else:
        raise TypeError("flashpool: expected an integer, or one integer for each axis")


def rows(value: Any) -> list[list[int]]:
    """Each entry of a sequence as `integers` reads it. Anything else is its own only entry."""
    if not torch.jit.is_scripting():
        return [integers(entry) for entry in (value if isinstance(value, (tuple, list)) else [value])]
    elif torch.jit.isinstance(value, tuple[Any]):
        return [integers(value[0])]
    # TorchScript fails to fold a None whose type is Any, so these come first.
    elif torch.jit.isinstance(value, tuple[int | None, int | None]):
        return [integers(value[0]), integers(value[1])]
    elif torch.jit.isinstance(value, tuple[int | None, int | None, int | None]):
        return [integers(value[0]), integers(value[1]), integers(value[2])]
    elif torch.jit.isinstance(value, tuple[Any, Any]):
        return [integers(value[0]), integers(value[1])]
    elif torch.jit.isinstance(value, tuple[Any, Any, Any]):
        return [integers(value[0]), integers(value[1]), integers(value[2])]
    elif torch.jit.isinstance(value, list[list[int]]):
        return value
    elif torch.jit.isinstance(value, list[tuple[int, int]]):
        return [integers(pair) for pair in value]
    else:
        return [[number] for number in integers(value)]


def fractions(value: Any) -> list[float]:
    if not torch.jit.is_scripting():
        return [float(entry) for entry in (value if isinstance(value, (tuple, list)) else [value])]
    elif isinstance(value, float):
        return [value]
    elif torch.jit.isinstance(value, list[float]):
        return value
    elif torch.jit.isinstance(value, tuple[float, float]):
        return [value[0], value[1]]
    elif torch.jit.isinstance(value, tuple[float, float, float]):
        return [value[0], value[1], value[2]]
    else:
        raise TypeError("flashpool: expected a float, or one float for each axis")


def each_axis(values: list[int], rank: int) -> list[int]:
    if len(values) != 1 and len(values) != rank:
        raise RuntimeError(f"flashpool: expected one integer or {rank}, not {values}")
    return [values[axis % len(values)] for axis in range(rank)]


def read_output_size(input: Tensor, rank: int, output_size: Any) -> list[int]:
    """An entry that is None keeps the size of its axis."""
    given = rows(output_size)
    counts = sizes_of(input, rank)
    for axis in range(rank):
        for count in given[axis if len(given) > 1 else 0]:
            counts[axis] = count
    return counts


def are_known(numbers: list[int]) -> bool:
    """torch.fx cannot branch on a number that was read from a shape."""
    if not torch.jit.is_scripting():
        return not any(isinstance(number, Proxy) for number in numbers)
    return True


def read_window(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Window:
    """The padding is given in numbers wherever those do not depend on the input's size."""
    kernel, gaps = each_axis(integers(kernel_size), rank), each_axis(integers(dilation), rank)
    steps = integers(stride)
    steps = each_axis(steps, rank) if len(steps) > 0 else kernel
    none = [0 for _ in range(rank)]
    if isinstance(padding, str):
        name = padding.lower()
        if name == "valid":
            return Window(kernel, steps, none, none, gaps, "", ceil_mode)
        if name not in ["same", "same_lower"]:
            raise ValueError(f"flashpool: padding '{padding}' is not 'same', 'same_lower' or 'valid'")
        window = Window(kernel, steps, none, none, gaps, name, False)
        is_fixed = are_known(kernel + steps + gaps) and all([step == 1 for step in steps])
        return settle(window, kernel) if is_fixed else window
    pairs = [each_axis(row, 2) for row in rows(padding)]
    before, after = each_axis([pair[0] for pair in pairs], rank), each_axis([pair[1] for pair in pairs], rank)
    return Window(kernel, steps, before, after, gaps, "", ceil_mode)


def window_of(windows: Any) -> Window:
    """From the core's sliding `Windows`."""
    kernel, stride, padding, dilation = map(
        list, (windows.kernel, windows.stride, windows.padding, windows.dilation)
    )
    return Window(kernel, stride, padding[::2], padding[1::2], dilation, "", windows.ceil_mode)


def sizes_of(input: Tensor, rank: int) -> list[int]:
    return [input.size(axis - rank) for axis in range(rank)]


def at_least_zero(size: int) -> int:
    """`max` would fix the outcome of a comparison in the graph."""
    if not torch.jit.is_scripting() and isinstance(size, (int, torch.SymInt)):
        return larger(size, 0)
    return (size + abs(size)) // 2


def extent(window: Window, axis: int) -> int:
    return (window.kernel[axis] - 1) * window.dilation[axis] + 1


def settle(window: Window, sizes: list[int]) -> Window:
    """The same windows, with their padding in numbers."""
    if window.same == "":
        return window
    before: list[int] = []
    after: list[int] = []
    for axis, size in enumerate(sizes):
        total = at_least_zero(extent(window, axis) - 1 - (size - 1) % window.stride[axis])
        before.append((total + (1 if window.same == "same_lower" else 0)) // 2)
        after.append(total - before[axis])
    return Window(window.kernel, window.stride, before, after, window.dilation, "", False)


def padding_is_native(window: Window) -> bool:
    """Whether PyTorch's operators take this padding: the same on both sides, and at most half the kernel."""
    # A trace would keep the answer for one size, and ONNX's pooling takes its padding as a constant.
    if not torch.jit.is_scripting():  # noqa: SIM102
        if any(isinstance(amount, (Tensor, torch.SymInt)) for amount in window.before + window.after):
            return False
    native = window.same == ""
    for axis, before in enumerate(window.before):
        if before != window.after[axis] or (before != 0 and before > window.kernel[axis] // 2):
            native = False
    return native


def is_dilated(window: Window) -> bool:
    return any([gap != 1 for gap in window.dilation])


def outputs(window: Window, axis: int, size: int) -> int:
    stride, before = window.stride[axis], window.before[axis]
    room = size + before + window.after[axis] - extent(window, axis)
    if window.ceil_mode:
        # Ceil mode may not add a window that starts past the last real element.
        room = room + stride - 1
        room = room - at_least_zero(room - (size + before - 1))
    return room // stride + 1


def margins(window: Window, sizes: list[int]) -> list[int]:
    """What `torch.nn.functional.pad` has to add, for windows without padding to do the same work."""
    found: list[int] = []
    for axis, size in enumerate(sizes):
        reach = (outputs(window, axis, size) - 1) * window.stride[axis] + extent(window, axis)
        found.insert(0, at_least_zero(reach - window.before[axis] - size))
        found.insert(0, window.before[axis])
    return found


def volume(window: Window) -> int:
    taps = 1
    for kernel in window.kernel:
        taps = taps * kernel
    return taps


def sliding_positions(window: Window, axis: int, size: int, device: torch.device) -> Tensor:
    """A row for each window, holding the position of each tap. Those on padding lie outside `range(size)`."""
    starts = torch.arange(outputs(window, axis, size), device=device) * window.stride[axis]
    taps = torch.arange(window.kernel[axis], device=device) * window.dilation[axis]
    return starts[:, None] + taps - window.before[axis]


def nearest_real(positions: Tensor, size: int, dilation: int) -> Tensor:
    """Moves each tap that is on padding to the nearest real tap of its window.

    A repeated element changes neither a maximum, nor which element is the first to reach it.
    """
    positions = torch.where(positions < 0, positions % dilation, positions)
    return torch.where(positions < size, positions, size - 1 - (size - 1 - positions) % dilation)


def checked(window: Window, sizes: list[int], device: torch.device) -> Window:
    """Settles the padding. A scripted call is checked here, since it meets none of flashpool's validation."""
    window = settle(window, sizes)
    if torch.jit.is_scripting():
        for axis, size in enumerate(sizes):
            positions = sliding_positions(window, axis, size, device)
            real = (positions >= 0) & (positions < size)
            if min(window.before[axis], window.after[axis]) < 0 or not bool(real.any(-1).all()):
                raise RuntimeError(
                    f"flashpool: along axis {axis}, of size {size}, padding must not be negative "
                    "and every window must hold a real element"
                )
    return window


def real_positions(window: Window, sizes: list[int], device: torch.device) -> list[Tensor]:
    window = checked(window, sizes, device)
    return [
        nearest_real(sliding_positions(window, axis, size, device), size, window.dilation[axis])
        for axis, size in enumerate(sizes)
    ]


def adaptive_positions(size: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A row for each window, filled out by repeating its last position, and which entries are not repeats."""
    output = torch.arange(count, device=device)[:, None]
    last = torch.div((output + 1) * size - 1, count, rounding_mode="floor")
    positions = torch.div(output * size, count, rounding_mode="floor")
    positions = positions + torch.arange(size // count + 2, device=device)
    return torch.minimum(positions, last), positions <= last


def expose(input: Tensor, dimension: int, positions: Tensor) -> Tensor:
    """Puts an axis's windows in its place, and their taps along a new last dimension."""
    dimension = dimension + input.dim()
    shape = input.shape[:dimension] + positions.shape + input.shape[dimension + 1 :]
    taken = input.index_select(dimension, positions.flatten()).reshape(shape)
    return taken.movedim(dimension + 1, input.dim())
