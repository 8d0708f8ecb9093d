"""A recipe is the kernels that carry out an operation, in order. This turns one into a function."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from flashpool._core.dtypes import DType
from flashpool._core.forms import Array
from flashpool._cpu.host import Host
from flashpool._jit import launch
from flashpool._jit.instruction_sets import InstructionSet

Runner: TypeAlias = Callable[..., int]
"""A function of the arrays' addresses, which returns the bits of `_jit.outcomes`."""


class Variant(NamedTuple):
    """What a recipe is asked for, besides an operation and its problem."""

    isa: InstructionSet
    threads: int = 1  # that will share the work. A result never depends on it
    exact: bool = False  # kernels that handle NaN, in place of those that report it
    strides: tuple[int, ...] | None = None  # of the first operand, if they are not its slot's


class Step(NamedTuple):
    strategy: str  # the name that `explain` shows
    launch: launch.Launch
    # Numbered over the operands, the results and then the temporaries. None is all of them, in that order.
    tensors: Sequence[int] | None = None

    def on(self, *tensors: int) -> "Step":
        return self._replace(tensors=tensors)


class Slices(NamedTuple):
    """A batch that goes a few samples at a time, since its temporaries would be large."""

    batch: int
    length: int
    sample_bytes: Sequence[int]  # in each array
    recipes: dict[int, "Recipe"]  # by the samples of a slice: `length`, and those of a shorter last one


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    temporaries: tuple[int, ...] = ()  # the bytes of each array that only the steps see
    has_exact_variant: bool = False  # a report then calls for that variant, and not for an error
    slices: Slices | None = None  # which run in place of the steps

    @property
    def name(self) -> str:
        return "+".join(step.strategy for step in self.steps)


def runner(recipe: Recipe, isa: InstructionSet, host: Host) -> Runner:
    """Compiles the steps."""
    if recipe.slices is not None:
        return _in_slices(recipe.slices, isa, host)
    runs = [(launch.prepare(step.launch, isa, host.threads), step.tensors) for step in recipe.steps]
    if len(runs) == 1 and runs[0][1] is None and not recipe.temporaries:
        return runs[0][0]

    def run(*addresses: int) -> int:
        temporaries = [_temporary(host, size) for size in recipe.temporaries]
        addresses += tuple(map(host.address, temporaries))
        outcome = 0
        for step, numbers in runs:
            outcome |= step(*(addresses if numbers is None else map(addresses.__getitem__, numbers)))
        return outcome

    return run


def _temporary(host: Host, size: int) -> Array:
    return _allocator(host, size)()


@lru_cache
def _allocator(host: Host, size: int) -> Callable[[], Array]:
    return host.allocator((size,), (1,), DType.uint8)


def _in_slices(slices: Slices, isa: InstructionSet, host: Host) -> Runner:
    batch, length, sample_bytes, recipes = slices
    runs = {samples: runner(recipe, isa, host) for samples, recipe in recipes.items()}

    def run(*addresses: int) -> int:
        outcome = 0
        for first in range(0, batch, length):
            starts = (address + size * first for address, size in zip(addresses, sample_bytes, strict=True))
            outcome |= runs[min(length, batch - first)](*starts)
        return outcome

    return run
