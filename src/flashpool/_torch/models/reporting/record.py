"""What `report` returns, the advice that follows from it, and how it prints."""

import html
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from flashpool._core.pickling import stored

AS_IT_IS, ENABLE, CONVERT, BACK_END, DIRECT = "as it is", "enable()", "convert", "back end", "direct call"
LINES = {ENABLE: "flashpool.enable()", BACK_END: 'model = torch.compile(model, backend="flashpool")'}
LEAST_GAIN = 1.05
"""A smaller ratio of two times is within the noise of so few runs."""
LEAST_SAVING = 1.1


@stored
@dataclass(frozen=True)
class PoolingRow:
    """The calls that one module makes with the same arguments. The times are for all of them together."""

    module: str  # its path, which is empty for the model itself
    call: str
    shape: tuple[int, ...]  # of the input
    count: int
    reached_by: tuple[str, ...]
    missed_by: tuple[tuple[str, str], ...]  # each other way in, with the reason
    rules: tuple[str, ...]  # those of the back end's that fired here
    kernel: str | None
    pytorch_seconds: float | None
    flashpool_seconds: float | None
    share: float | None  # of the time of the model as it is


@stored
@dataclass(frozen=True)
class WayRow:
    """The whole model under one way in. If that did not run, `failure` says why."""

    seconds: float | None
    bytes_kept: int | None = None
    failure: str | None = None


class _Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int  # how many columns hold text. The rest hold numbers


def _milliseconds(seconds: float | None) -> str:
    return (
        "-" if seconds is None else f"{seconds * 1e3:.{0 if seconds > 0.1 else 1 if seconds > 0.01 else 2}f}"
    )


@stored
@dataclass(frozen=True, repr=False)
class Report:
    model: str
    training: bool
    poolings: tuple[PoolingRow, ...]
    as_it_is: WayRow
    enabled: WayRow
    back_end: WayRow

    @property
    def ways(self) -> Mapping[str, WayRow]:
        return {AS_IT_IS: self.as_it_is, ENABLE: self.enabled, BACK_END: self.back_end}

    @property
    def line(self) -> str | None:
        """The line to add to the program, or None if nothing is to be gained."""
        return None if (way := self._best_way()) is None else LINES[way]

    @property
    def advice(self) -> str:
        if (way := self._best_way()) is None:
            cause = "" if self.poolings else " The model ran no pooling."
            return f"Nothing is to be gained.{cause}"
        gains = [f"run {self._gain(way):.2f}x as fast"] if self._gain(way) >= LEAST_GAIN else []
        if self._saving(way) >= LEAST_SAVING:
            gains.append(f"keep {1 - 1 / self._saving(way):.0%} less for backward")
        return f"To {' and '.join(gains)}, add: {LINES[way]}"

    def _gain(self, way: str) -> float:
        before, after = self.as_it_is.seconds, self.ways[way].seconds
        return before / after if before and after else 0

    def _saving(self, way: str) -> float:
        before, after = self.as_it_is.bytes_kept, self.ways[way].bytes_kept
        return before / max(after, 1) if before and after is not None else 1

    def _reaches(self, way: str) -> bool:
        """A way that reaches nothing can be ahead only by chance."""
        return any(way in row.reached_by for row in self.poolings)

    def _best_way(self) -> str | None:
        """`enable()` compiles no graph, so the back end is advised only where it is clearly better."""
        best, gain, saving = None, 1.0, 1.0
        for way in LINES:
            if self._reaches(way):
                is_leaner = (
                    self._saving(way) >= LEAST_SAVING * saving and self._gain(way) * LEAST_GAIN >= gain
                )
                if self._gain(way) >= LEAST_GAIN * gain or is_leaner:
                    best, gain, saving = way, max(self._gain(way), 1), self._saving(way)
        return best

    def _poolings_table(self) -> _Table:
        rows = [
            [
                row.module or "(model)",
                row.call + (f", {row.count} times" if row.count > 1 else ""),
                "x".join(map(str, row.shape)),
                ", ".join(row.reached_by) or "none: " + "; ".join(map(" ".join, row.missed_by)),
                row.kernel or "-",
                _milliseconds(row.pytorch_seconds),
                _milliseconds(row.flashpool_seconds),
                "-" if row.share is None else f"{row.share:.0%}",
            ]
            for row in self.poolings
        ]
        header = "module", "call", "input", "reached by", "kernel", "PyTorch, ms", "flashpool, ms", "share"
        return _Table(header, rows, 5)

    def _gain_cell(self, way: str) -> str:
        if way == ENABLE and not self._reaches(way):
            return "reaches nothing"
        return f"{self._gain(way):.2f}x" if self.ways[way].seconds else "-"

    def _ways_table(self) -> _Table:
        rows = [
            [
                name,
                _milliseconds(way.seconds),
                self._gain_cell(name),
                *["-" if way.bytes_kept is None else f"{way.bytes_kept / 1e6:.1f}"] * self.training,
            ]
            for name, way in self.ways.items()
        ]
        return _Table(["whole model", "ms", "gain", *["kept for backward, MB"] * self.training], rows, 1)

    def _parts(self) -> list[str | _Table]:
        return [
            f"{self.model}, in {'a training step' if self.training else 'inference'}",
            *[self._poolings_table()] * bool(self.poolings),
            self._ways_table(),
            *(f"No time for {name}: {way.failure}" for name, way in self.ways.items() if way.failure),
            self.advice,
        ]

    def __repr__(self) -> str:
        return "\n\n".join(part if isinstance(part, str) else _as_text(part) for part in self._parts())

    def _repr_html_(self) -> str:
        parts = self._parts()
        return "".join(
            f"<p>{html.escape(part)}</p>" if isinstance(part, str) else _as_html(part) for part in parts
        )


def _as_text(table: _Table) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    width = shutil.get_terminal_size((200, 0)).columns
    gap = 1 if width >= 100 else 0  # A narrow terminal needs the room for whole words.
    drawn = Table(
        box=box.SIMPLE_HEAD, show_edge=False, padding=(0, gap), pad_edge=False, collapse_padding=True
    )
    for number, name in enumerate(table.header):
        side: Literal["left", "right"] = "left" if number < table.left else "right"
        # A shape that is broken inside a number reads as another shape.
        drawn.add_column(name, justify=side, overflow="fold", no_wrap=name == "input")
    for row in table.rows:
        drawn.add_row(*row)
    console = Console(width=width, markup=False, emoji=False, force_jupyter=False)
    return "\n".join("".join(piece.text for piece in line).rstrip() for line in console.render_lines(drawn))


def _as_html(table: _Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        sides = ["left"] * table.left + ["right"] * (len(cells) - table.left)
        pairs = zip(sides, map(html.escape, cells), strict=True)
        return (
            "<tr>"
            + "".join(f'<{tag} style="text-align:{side}">{text}</{tag}>' for side, text in pairs)
            + "</tr>"
        )

    body = "".join(line("td", row) for row in table.rows)
    return f"<table><thead>{line('th', table.header)}</thead><tbody>{body}</tbody></table>"
