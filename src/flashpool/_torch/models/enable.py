"""Sends the pooling calls of a whole process to flashpool, without a change to any model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from flashpool._core.pickling import public
from flashpool._torch import switch
from flashpool._torch.models import overrides, region_overrides
from flashpool._torch.models.profitability import DEVICES

# An override costs every call on its device a hop through Python, which a GPU's small calls would feel.
DEFAULT_DEVICES = ("cpu",)


def _install(function: str, devices: Iterable[str] | None) -> tuple[str, ...]:
    """Reads the argument, and registers the kernels of its devices."""
    devices = DEFAULT_DEVICES if devices is None else devices
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise TypeError(f"{function}: devices is {devices!r}, but it must be a list such as ['cpu', 'cuda']")
    names = tuple(map(str, devices))
    for name in names:
        if name not in DEVICES:
            types = ", ".join(DEVICES)
            raise ValueError(f"{function}: devices holds {name!r}, but the types are {types}")
    for name in names:
        overrides.install(name)
    if "cpu" in names:
        region_overrides.install()
    return names


@public
def enable(devices: Iterable[str] | None = None) -> None:
    """Sends PyTorch's own pooling calls to flashpool's kernels, for the whole process.

    No model, class or graph changes. A call that flashpool declines, that is invalid or that is too small to
    gain goes to PyTorch in silence. What is too small is estimated from the windows: on the CPU any input of
    under 16,384 elements, and on a GPU of under 4,194,304. Of Lp pooling only the inner average is reached.

    A large call that PyTorch refuses and flashpool accepts may then work, while a small one still fails. A
    dilated window that holds no real element is an error if a gradient is wanted, since PyTorch's backward
    would write out of bounds.

    Args:
        devices: the types of device to take calls on, from `"cpu"`, `"cuda"` and `"npu"`. The list replaces
            that of an earlier call. None means the CPU. Naming another type also lets flashpool's own
            functions run the Triton kernels there, on a kind of device that they have not been tested on.

    Example:
        >>> flashpool.enable()
        >>> flashpool.explain(torch.nn.MaxPool2d(2), torch.randn(8, 16, 32, 32)).backend
        'cpu'
        >>> flashpool.disable()
    """
    switch.turn_to(_install("enable", devices))


@public
def disable() -> None:
    """Undoes `enable`, however many times it was called.

    Example:
        >>> flashpool.disable()
    """
    switch.turn_to(())


@public
@contextmanager
def enabled(devices: Iterable[str] | None = None) -> Iterator[None]:
    """As `enable`, for a block.

    Blocks may overlap, on one thread or several. flashpool stays on until the last of them ends, and is then
    as it was before the first.

    Args:
        devices: as for `enable`.

    Example:
        >>> with flashpool.enabled():
        ...     result = torch.nn.functional.max_pool2d(torch.randn(8, 16, 32, 32), 2)
    """
    with switch.held_at(_install("enabled", devices)):
        yield
