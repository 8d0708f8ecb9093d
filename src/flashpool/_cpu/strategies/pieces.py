"""Several kernels as one, run on a piece of their tensors at a time.

What one kernel hands to the next is then a thread's scratch memory, which stays in its cache, where it would
otherwise be a temporary as large as the tensors. The lanes are those of each kernel. For kernels A and B:

    apart       A0 A1 A2 A3   B0 B1 B2 B3      B0 reads what A0 wrote long ago
    in pieces   A0 B0   A1 B1   A2 B2   A3 B3
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flashpool._core.dtypes import DType
from flashpool._cpu.recipes import Recipe
from flashpool._jit.control import Variable, loop, unravel
from flashpool._jit.launch import Fixed, Generator, Launch, Worker
from flashpool._jit.memory import Buffer
from flashpool._jit.values import Operand, Value, constant, typed


class Inner(NamedTuple):
    generator: Generator
    arguments: Any
    tasks: Operand
    tensors: tuple[int, ...]  # numbered as a step's are
    regions: int  # of scratch memory


class Nested(NamedTuple):
    """A recipe as part of another kernel, whose scratch memory ends with the regions that `of` returns."""

    steps: tuple[Inner, ...]
    temporaries: int

    @staticmethod
    def of(recipe: Recipe) -> tuple["Nested", tuple[int, ...]]:
        launches = [step.launch for step in recipe.steps]
        steps = tuple(
            Inner(
                each.generator,
                each.arguments,
                each.tasks,
                tuple(map(Fixed, step.tensors or range(each.tensors))),
                Fixed(len(each.scratch)),
            )
            for step, each in zip(recipe.steps, launches, strict=True)
        )
        scratch = recipe.temporaries + tuple(size for each in launches for size in each.scratch)
        return Nested(steps, Fixed(len(recipe.temporaries))), scratch

    def run(self, tensors: list[str], regions: Sequence[str], reported: Variable) -> None:
        scratch = iter(regions)
        tensors = tensors + [next(scratch) for _ in range(self.temporaries)]
        for step in self.steps:
            own = [next(scratch) for _ in range(step.regions)]
            inner = Worker(typed(0), typed(step.tasks), [tensors[number] for number in step.tensors], own)
            report = step.generator(step.arguments, inner)
            if report is not None:
                reported.value |= report


class Tiling(NamedTuple):
    recipe: Nested
    columns: Operand
    moves: tuple[tuple[Operand, Operand], ...]


def launch(recipe: Recipe, rows: int, columns: int, moves: Sequence[tuple[int, int]]) -> Launch:
    """`recipe` does one piece of a grid. A tensor `moves` by so many bytes a row, and so many a column."""
    nested, scratch = Nested.of(recipe)
    work = rows * columns * sum(step.launch.work for step in recipe.steps)
    return Launch(kernel, Tiling(nested, columns, tuple(moves)), len(moves), rows * columns, work, scratch)


def kernel(tiling: Tiling, worker: Worker) -> Value:
    reported = Variable(constant(0, DType.bool))
    for piece in loop(worker.first, worker.end):
        row, column = unravel(piece, tiling.columns)
        tensors = [
            Buffer(pointer, DType.uint8).at(row * down + column * across).pointer
            for pointer, (down, across) in zip(worker.tensors, tiling.moves, strict=True)
        ]
        tiling.recipe.run(tensors, worker.scratch, reported)
    return reported.value
