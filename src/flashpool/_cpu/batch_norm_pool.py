"""The recipes of the fused batch norm and pool, from the passes of a norm and the kernels for windows.

    forward    normalize a piece into scratch memory, and pool it from there
    backward   1. take each window's winner from the input, and add up the norm's two sums over the winners
               2. send a piece's gradient to its winners, and finish it while it is still in the cache

Pooling the normalized values, and not the input, needs no second kernel for the channels whose scale is
negative and no rule for those where it is 0. It also serves every window that the other kernels do.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from flashpool._core.batch_norm_pool import BatchNormPoolOperation, BatchNormPoolProblem, channel_dtype
from flashpool._core.contract import Role
from flashpool._core.dtypes import DType
from flashpool._core.forms import Layout
from flashpool._core.windows.operations import Operation
from flashpool._cpu import windows
from flashpool._cpu.candidates import choose
from flashpool._cpu.recipes import Recipe, Step, Variant
from flashpool._cpu.reducers import batch_norm
from flashpool._cpu.reducers.ties import CountTies, ShareAmongTies
from flashpool._cpu.shared.job import make_job, position_dtype
from flashpool._cpu.strategies import channel_finalize, channel_map_reduce, pieces
from flashpool._cpu.strategies.channel_finalize import Column, Finalizer
from flashpool._cpu.strategies.channel_map_reduce import Formula, Stack

PIECE_BYTES = 128 * 1024
"""Of the input. With what is made from it, a piece stays in any processor's second-level cache."""
FEWEST_PIECES = 4
LARGEST_SCRATCH = 8 * 2**20

Line: TypeAlias = tuple[Recipe, str]
"""Some kernels, and the names of their tensors."""
TABLES = "mean variance weight bias weight_gradient bias_gradient pivot scale shift slope offset".split()  # noqa: SIM905
"""The tensors with an entry for each channel. Every other has so many bytes for each plane."""


class _Planner(NamedTuple):
    """Plans for the whole problem, or for a piece of it. `options` are always those of the whole."""

    problem: BatchNormPoolProblem
    options: batch_norm.Options
    variant: Variant

    # Sizes

    @property
    def lane(self) -> DType:
        return channel_dtype(self.problem.dtype)

    def stack(self, is_large: bool) -> Stack:
        problem = self.problem.windows
        plane = problem.input_plane if is_large else problem.output_plane
        return Stack(problem.batch, problem.channels, plane, problem.layout is Layout.CHANNELS_LAST)

    def bytes_for_each(self, name: str) -> int:
        """For each channel of a table, or for each plane of another tensor."""
        problem = self.problem.windows
        large, small, size = problem.input_plane, problem.output_plane, problem.dtype.itemsize
        sizes = {
            "input input_gradient normalized routed": large * size,
            "pooled gradient won": small * size,
            "maxima shares": small * self.lane.itemsize,
            "winners": small * problem.winners.dtype.itemsize,
            "indices": small * problem.index_dtype.itemsize,
            "totals squares": self.stack(True).parts.number * 8,
            "sums products": self.stack(self.problem.reduction.shares_ties).parts.number * 8,
            " ".join(TABLES): self.lane.itemsize,
        }
        return next(size for names, size in sizes.items() if name in names.split())

    # Kernels

    def map_reduce(self, compute: Callable[..., Any], sources: str, tables: str, results: str) -> Line:
        counts = len(sources.split()), len(tables.split())
        formula = Formula(compute, self.options, *counts, sums=len(results.split()) == 2)
        stack = self.stack(is_large="input" in sources.split())
        launch = channel_map_reduce.launch(formula, stack, self.problem.dtype, self.lane, self.variant.isa)
        return Recipe((Step("channel_map_reduce", launch),)), f"{sources} {tables} {results}"

    def finalize(self, compute: Callable[..., Any], sources: str, results: str) -> Line:
        columns = tuple(map(self._column, sources.split()))
        finalizer = Finalizer(compute, self.options, columns, (self.lane,) * len(results.split()))
        launch = channel_finalize.launch(finalizer, self.problem.windows.channels)
        return Recipe((Step("channel_finalize", launch),)), f"{sources} {results}"

    def _column(self, name: str) -> Column:
        batch, channels, plane, channels_last = self.stack(is_large=True)
        if name in TABLES:
            return Column(self.lane)
        if name == "input":
            return Column(self.problem.dtype, 1 if channels_last else plane)
        parts = self.bytes_for_each(name) // 8
        across, down = (1, channels) if channels_last else (parts, 1)
        return Column(DType.float64, across, ((batch, channels * parts), (parts, down)))

    def on_windows(self, operation: Operation, names: str) -> Line:
        problem = self.problem.windows
        if operation in (Operation.LOCATE, Operation.TAKE):
            problem = problem._replace(result_layout=problem.layout)
        return windows.whole_batch(operation, problem.in_simplest_layout(), self.variant), names

    # Putting kernels together

    def chain(self, given: Sequence[str], lines: Sequence[Line]) -> Recipe:
        """One recipe whose tensors are those `given`. Any other that the lines name is a temporary."""
        problem, steps, temporaries = self.problem.windows, [], []
        numbers = {name: number for number, name in enumerate(given)}

        def temporary(size: int) -> int:
            temporaries.append(size)
            return len(given) + len(temporaries) - 1

        for recipe, names in lines:
            for name in names.split():
                if name not in numbers:
                    count = problem.channels * (1 if name in TABLES else problem.batch)
                    numbers[name] = temporary(count * self.bytes_for_each(name))
            own = [*map(numbers.__getitem__, names.split()), *map(temporary, recipe.temporaries)]
            for step in recipe.steps:
                steps.append(step.on(*[own[number] for number in step.tensors or range(step.launch.tensors)]))
        return Recipe(tuple(steps), tuple(temporaries))

    def in_pieces(self, lines: Callable[[Self], Sequence[Line]], names: str) -> Line:
        """Runs the lines on one piece at a time, unless the pieces are too few for the threads or too large.

        A piece is some whole samples or, in the default layout, some of the channels of one.
        """
        problem, given = self.problem.windows, names.split()
        planes = PIECE_BYTES // self.bytes_for_each("input")
        is_split = problem.layout is Layout.DEFAULT
        channels = _largest_divisor(problem.channels, planes) if is_split else problem.channels
        samples = _largest_divisor(problem.batch, planes // problem.channels)
        piece = self._replace(
            problem=self.problem._replace(windows=problem._replace(planes=(samples, channels)))
        )
        sizes = [(self.bytes_for_each(name), name not in TABLES) for name in given]
        moves = [(size * samples * problem.channels * by_plane, size * channels) for size, by_plane in sizes]
        recipe = piece.chain(given, lines(piece))
        launch = pieces.launch(recipe, problem.batch // samples, problem.channels // channels, moves)
        if launch.tasks < FEWEST_PIECES or sum(launch.scratch) > LARGEST_SCRATCH:
            return self.chain(given, lines(self)), names
        return Recipe((Step(f"pieces({recipe.name})", launch),)), names

    # The operations

    def moments(self) -> list[Line]:
        return [
            self.finalize(batch_norm.pivot, "input", "pivot"),
            self.map_reduce(batch_norm.deviations, "input", "pivot", "totals squares"),
            self.finalize(batch_norm.moments, "totals squares pivot", "mean variance"),
        ]

    def scale_and_shift(self) -> Line:
        return self.finalize(batch_norm.scale_and_shift, "mean variance weight bias", "scale shift")

    def normalize(self) -> Line:
        return self.map_reduce(batch_norm.normalized, "input", "scale shift", "normalized")

    def pool(self, operation: Operation, results: str) -> list[Line]:
        def lines(piece: _Planner) -> list[Line]:
            return [piece.normalize(), piece.on_windows(operation, f"normalized {results}")]

        return [self.scale_and_shift(), self.in_pieces(lines, f"input scale shift {results}")]

    def route(self, result: str) -> list[Line]:
        """Sends each window's gradient to the elements that won it."""
        if not self.problem.reduction.shares_ties:
            return [self.on_windows(Operation.BACKWARD, f"gradient winners {result}")]
        problem, dtypes = self.problem.windows.in_simplest_layout(), (self.problem.dtype, self.lane)
        count = choose(make_job(problem, CountTies(*dtypes)), self.variant.isa)
        share = choose(make_job(problem, ShareAmongTies(*dtypes), backward=True), self.variant.isa)
        return [
            self.normalize(),
            (Recipe((count,)), "normalized gradient maxima shares"),
            (Recipe((share,)), f"maxima shares normalized {result}"),
        ]

    def add_up(self) -> list[Line]:
        if self.problem.reduction.shares_ties:
            lines, sources = self.route("routed"), "routed input"
        else:
            locate = self.on_windows(Operation.LOCATE, "winners indices")
            lines = [locate, self.on_windows(Operation.TAKE, "input indices won")]
            sources = "gradient won"
        return [
            *lines,
            self.map_reduce(batch_norm.gradient_terms, sources, "scale shift mean", "sums products"),
        ]

    def finish(self) -> list[Line]:
        tables = "scale shift mean slope offset"
        in_place = self.map_reduce(
            batch_norm.input_gradient, "input_gradient input", tables, "input_gradient"
        )
        return [*self.route("input_gradient"), in_place]

    def backward(self) -> list[Line]:
        read = "gradient input scale shift mean" + ("" if self.problem.reduction.shares_ties else " winners")
        results = "weight_gradient bias_gradient slope offset"
        return [
            self.scale_and_shift(),
            self.in_pieces(_Planner.add_up, f"{read} sums products"),
            self.finalize(batch_norm.channel_gradients, "sums products variance scale", results),
            self.in_pieces(_Planner.finish, f"{read} slope offset input_gradient"),
        ]


def _largest_divisor(number: int, limit: int) -> int:
    return next(each for each in range(max(min(limit, number), 1), 0, -1) if number % each == 0)


def recipe(
    operation: BatchNormPoolOperation, problem: BatchNormPoolProblem, variant: Variant
) -> Recipe | None:
    if variant.strides is not None:
        return None
    pooling = problem.windows.in_simplest_layout()
    problem = problem._replace(windows=pooling._replace(index_dtype=position_dtype(pooling)))
    count = float(pooling.batch * pooling.input_plane)
    # Only backward depends on whose moments they are, so the other kernels serve both cases.
    of_batch = problem.reduction.of_batch and operation is BatchNormPoolOperation.BACKWARD
    options = batch_norm.Options(
        problem.reduction.rectified, of_batch, float(problem.reduction.epsilon), count
    )
    planner = _Planner(problem, options, variant)
    match operation:
        case BatchNormPoolOperation.MOMENTS:
            lines = planner.moments()
        case BatchNormPoolOperation.POOL:
            lines = planner.pool(Operation.POOL, "pooled")
        case BatchNormPoolOperation.POOL_WITH_WINNERS:
            lines = planner.pool(Operation.POOL_WITH_WINNERS, "pooled winners")
        case BatchNormPoolOperation.BACKWARD:
            lines = planner.backward()
    operands = [slot.operand for slot in itertools.chain(*operation.slots(problem))]
    given = ["winners" if operand.role is Role.WINNERS else operand.name for operand in operands]
    return planner.chain(given, lines)._replace(has_exact_variant=True)
