"""A job's tensors as its kernel reads and writes them."""

from collections.abc import Sequence

from flashpool._cpu.reducers import Place, State
from flashpool._cpu.shared.job import Job
from flashpool._cpu.shared.validity import Validity
from flashpool._jit.floats import convert
from flashpool._jit.memory import Buffer, NanWatch, Part
from flashpool._jit.values import Operand, Value, Width


class Tensors:
    def __init__(self, job: Job, pointers: Sequence[str], lanes: int) -> None:
        self._reducer = job.reducer
        # Prefetches to the first level are the faster from the last one, but the slower from main memory.
        self._level = 2 if job.uncached else 1
        planes, remaining = job.images * job.channels, iter(pointers)
        sources = planes * job.source_plane if job.view is None else job.view.length
        lengths = (sources, planes * job.target_plane, planes * job.target_plane)
        self.sources, self.companions, self.results = (
            [Buffer(next(remaining), dtype, length) for dtype in dtypes]
            for dtypes, length in zip(job.reducer.signature, lengths, strict=True)
        )
        if job.broadcasting is not None:
            beside = self.companions if job.backward else self.sources
            beside[-1] = Validity(beside[-1].pointer, job.broadcasting)  # type: ignore[call-overload]
        self._nan = NanWatch(lanes, job.reducer.lane) if job.reducer.misses_nan else None

    def read(self, offset: Operand, width: Width) -> State:
        """The lifted state of sources that all lie inside the tensor."""
        return self._reducer.lift(*(source.load(offset, width) for source in self.sources))

    def read_near(self, offset: Operand, width: Width) -> State:
        """As `read`, where spare lanes may pass an end of the tensor."""
        return self._reducer.lift(
            *(source.near(offset, width.total).load(0, width) for source in self.sources)
        )

    def stretch(self, offset: Value, count: Operand) -> tuple[list[Buffer], Operand]:
        """The sources from `offset` on, and whether `count` elements may be loaded there with no check."""
        buffers, is_direct = [], (offset >= 0) & (offset + count <= self.sources[0].length)
        for source in self.sources:
            buffer, in_order = (
                source.run(offset, count) if isinstance(source, Validity) else (source.at(offset), True)
            )
            buffers.append(buffer)
            is_direct &= in_order
        return buffers, is_direct

    def read_spaced(self, offset: Operand, step: Operand, lanes: int) -> State:
        return self._reducer.lift(*(source.at(offset).spaced(step, lanes) for source in self.sources))

    def gather(self, base: Operand, offsets: Value) -> State:
        """The lifted state of the source at each lane's offset from `base`."""
        return self._reducer.lift(*(source.at(base).gather(offsets) for source in self.sources))

    def prefetch(self, offset: Operand, count: int) -> None:
        for source in self.sources:
            source.prefetch(offset, count, self._level)

    def prefetch_results(self, offset: Operand, count: int) -> None:
        """And the companions, which are read at the same offsets."""
        for buffer in *self.companions, *self.results:
            buffer.prefetch(offset, count, self._level)

    def watch(self, *states: State) -> None:
        """Looks for NaN, two registers at a time. Every source must pass through here at least once."""
        if self._nan is not None:
            registers = [register for state in states for register in state[0].registers]
            for pair in zip(registers[::2], [*registers[1::2], registers[-1]], strict=False):
                self._nan.note(*pair)

    @property
    def saw_nan(self) -> Value | None:
        return None if self._nan is None else self._nan.raised

    def finish(self, offset: Operand, state: State, place: Place, partial: bool = False) -> list[Value]:
        """What each result holds at the targets from `offset` on."""
        width = state[0].width
        companions = [
            buffer.near(offset, width.total).load(0, width) if partial else buffer.load(offset, width)
            for buffer in self.companions
        ]
        if companions:
            self.watch(self._reducer.screen(*companions))
        values = self._reducer.finalize(state, place, *companions)
        return [convert(value, result.dtype) for value, result in zip(values, self.results, strict=True)]

    def write(self, offset: Operand, state: State, place: Place, part: Part | None = None) -> None:
        for result, value in zip(
            self.results, self.finish(offset, state, place, part is not None), strict=True
        ):
            result.store(offset, value, part)
