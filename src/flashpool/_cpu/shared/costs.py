"""What a strategy's `cost` is written in: the price of each stage of a reducer, and counts along an axis.

A cost is a sum of counts, each times a rate. It must stay linear in the prices, since that is how they are
fitted. It leaves out what any strategy pays alike, which is to read and write each tensor once, in order.
"""

import copy
import functools
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from flashpool._core.dtypes import DType
from flashpool._cpu.reducers import Place, Reducer
from flashpool._cpu.shared.axes import AxisWindows, Counting
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.prices import Prices
from flashpool._jit.floats import convert
from flashpool._jit.function import current, writing
from flashpool._jit.instruction_sets import InstructionSet
from flashpool._jit.shuffles import BLOCK_BYTES
from flashpool._jit.trees import map_leaves
from flashpool._jit.values import Value, Width, integer_like

FIRST_CACHE_BYTES, SECOND_CACHE_BYTES = 32 * 1024, 512 * 1024

_Written = TypeVar("_Written")
_PRICE_OF_OPCODE = {
    "select": "select",
    "shufflevector": "shuffle",
    **dict.fromkeys(("fdiv", "llvm.sqrt"), "division"),
    # These become no instruction, are hoisted out of the loops, or lie on a branch that is rarely taken.
    **dict.fromkeys(("bitcast", "insertelement", "load", "sdiv"), ""),
}
_INSTRUCTION = re.compile(r"= (?:call [^@]*@(llvm\.sqrt)|(\w+))(.*)")


class _Stages(NamedTuple):
    """The instructions in each stage of a reducer, by the name of their price."""

    lift: Counter[str]
    position: Counter[str]
    combine: Counter[str]
    unordered: Counter[str]
    finalize: Counter[str]


def _tally(text: str) -> Counter[str]:
    counts, compared = Counter[str](), None
    for intrinsic, opcode, rest in _INSTRUCTION.findall(text):
        operands = set(re.findall(r"%\w+", rest))
        if opcode in ("fcmp", "icmp"):
            compared = operands
        # To select one of two values that were just compared is a maximum, which is one instruction in all.
        if not (opcode == "select" and compared is not None and len(compared) == 2 and compared <= operands):
            counts[_PRICE_OF_OPCODE.get(intrinsic or opcode, "operation")] += 1
    del counts[""]
    return counts


@functools.lru_cache(256)
def _stages(reducer: Reducer, isa: InstructionSet) -> _Stages:
    """Writes each stage once, and counts what came out. So a reducer need not say what it costs."""
    numbers, tallies = iter(range(100)), []

    def unknown(*dtypes: DType) -> tuple[Value, ...]:
        return tuple(Value([f"%unknown{next(numbers)}"], dtype, isa.lanes(reducer.lane)) for dtype in dtypes)

    def counted(stage: Callable[[], _Written]) -> _Written:
        with writing(isa):
            written = stage()
            tallies.append(_tally(current().text))
        return written

    def finalize() -> list[Value]:
        values = reducer.finalize(unknown(*reducer.members), place, *unknown(*companions))
        return list(map(convert, values, results))

    def bind(leaf: object) -> object:
        """As a launch does with the numbers that are read at run time."""
        if type(leaf) in (int, float):
            return Value([f"%unknown{next(numbers)}"], DType.int64 if type(leaf) is int else DType.float64)
        return leaf

    reducer = map_leaves(bind, reducer)
    (sources, companions, results), tag = reducer.signature, integer_like(reducer.lane)
    place = Place(*unknown(tag, tag, reducer.lane))
    lifted = counted(lambda: reducer.lift(*unknown(*sources)))
    counted(lambda: reducer.add_position(unknown(*(member.dtype for member in lifted)), place, Place()))
    counted(lambda: reducer.combine(unknown(*reducer.members), unknown(*reducer.members)))
    counted(lambda: reducer.combine(unknown(*reducer.members), unknown(*reducer.members), ordered=False))
    counted(finalize)
    return _Stages(*tallies)


class Rates:
    """What it costs to take one vector of a job's states through each thing that strategies do."""

    def __init__(self, job: Job, isa: InstructionSet, prices: Prices) -> None:
        reducer, self.isa, self.prices = job.reducer, isa, prices
        (sources, companions, results), members = reducer.signature, len(reducer.members)
        self.lift, self.position, self.combine, self.unordered, finalize = (
            sum(count * getattr(prices, name) for name, count in stage.items())
            for stage in _stages(reducer, isa)
        )
        self.lift += reducer.misses_nan * prices.operation
        self.load = len(sources) * prices.load + (job.broadcasting is not None) * prices.span
        self.reload = self.load - len(sources) * (prices.load - prices.scratch)  # from the first-level cache
        self.read = self.load + self.lift
        self.write = len(companions) * prices.load + finalize + len(results) * prices.store
        self.rewrite = self.write if companions else len(results) * prices.store  # the same state once more
        self.partial = len(results) * prices.partial
        self.keep, self.shuffle = members * prices.select, members * prices.shuffle
        self.wait = _stages(reducer, isa).combine.total() / members * prices.wait
        self.jump = min(max(math.log2(job.work / SECOND_CACHE_BYTES), 0), 6) / 4 * prices.jump
        self.step, self.loop, self.task = prices.step, prices.loop, prices.task
        self._members, self._source_bytes = reducer.members, sum(dtype.itemsize for dtype in sources)

    def in_cache(self) -> "Rates":
        """For a kernel that runs on scratch memory."""
        rates = copy.copy(self)
        rates.jump = 0
        return rates

    def scratch(self, working_set: int = 0) -> float:
        """To load or store a state, among so many bytes."""
        return len(self._members) * (self.prices.scratch + self.spill(working_set))

    def spill(self, working_set: float) -> float:
        """What a load costs more if so many bytes have been touched since its own were."""
        outgrown = (
            max(1 - size / max(working_set, 1), 0) for size in (FIRST_CACHE_BYTES, SECOND_CACHE_BYTES)
        )
        return sum(outgrown) * self.prices.spill

    def crowding(self, states: int) -> float:
        """To carry so many states round a loop. Those that the registers cannot hold go through memory."""
        return 2 * max(states * len(self._members) - self.isa.registers * 3 // 4, 0) * self.prices.scratch

    def at_an_end(self, loaded: Width, pitch: int) -> float:
        """The loads that pass an end of the sources, which `Buffer.near` copies and so stalls."""
        words = loaded.total * self._source_bytes / 8
        return (loaded.total / pitch + 0.5) * (words + 64) * self.prices.lane

    def transposing(self, dtype: DType, lanes: int) -> float:
        """To transpose one vector from memory to memory. It is put together from blocks."""
        prices, block = self.prices, min(BLOCK_BYTES // dtype.itemsize, lanes)
        blocks = lanes // block
        return (blocks + 1) * prices.scratch + (blocks - 1 + math.log2(block)) * prices.shuffle

    def locating(self, job: Job) -> float:
        """To find an image of a view, which takes a division."""
        return (job.view is not None) * 2 * self.prices.span

    def span(self, windows: AxisWindows) -> float:
        """To find the sources of one target along an axis."""
        if windows.is_unit or (windows.whole and not windows.backward):
            return 0
        divides = windows.backward + (not windows.slides) + (windows.axis.dilation > 1)
        return (1 + divides) * self.prices.span

    def place(self, windows: AxisWindows) -> float:
        """To find the divisor or the tags of one window along an axis."""
        is_needed = isinstance(windows.divisor, Counting) or windows.radix
        return (2 - windows.slides) * self.prices.span if is_needed and not windows.is_unit else 0

    def folding(self, taps: float, registers: int, element: float, ordered: bool = True) -> float:
        """To combine so many elements in a loop."""
        combine = self.combine if ordered else self.unordered
        return self.loop + taps * (self.step + self.wait / registers + registers * (element + combine))


def mean_taps(windows: AxisWindows) -> float:
    """The sources of a target, on average."""
    axis = windows.axis
    if not windows.slides:
        return float(axis.size + axis.outputs - 1) / windows.targets
    overhangs = axis.before, max(axis.start(axis.outputs - 1) + axis.extent - axis.size, 0)
    padding = sum(length * (length / axis.stride + 1) / 2 for length in overhangs) / axis.dilation
    return float(
        max(min(axis.kernel * axis.outputs - padding, axis.longest * axis.outputs), 1) / windows.targets
    )
