"""Prints results as tables."""

import statistics
from collections.abc import Callable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from flashpool._bench import machine
from flashpool._bench.results import FLOOR, OURS, Figure, Results, Row

WIDE_ENOUGH_FOR_KERNELS = 110


def console() -> Console:
    """Output to a file or a pipe is never squeezed."""
    return Console(width=None if Console().is_terminal else 200, markup=False, highlight=False)


def number(value: float | None, unit: str = "") -> str:
    """Three significant digits, without an exponent."""
    if value is None:
        return "-"
    return f"{value:.0f}{unit}" if value >= 100 or value == int(value) else f"{float(f'{value:.3g}'):g}{unit}"


def milliseconds(row: Row, engine: str) -> str:
    return number(1000 * row.seconds[engine] if engine in row.seconds else None)


def show(results: Results) -> None:
    out = console()
    out.print(f"{machine.summary(results.machine, results.device)}. Times are in milliseconds.\n")
    for kind in dict.fromkeys((row.setting, row.baseline) for row in results.rows):
        rows = [row for row in results.rows if (row.setting, row.baseline) == kind]
        out.print(rows_table(str(kind[0]), rows), "")
    if results.sweep:
        show_losses(out, results.sweep)
    if results.figures:
        out.print(figures_table(results.figures))
    excused = {name: reason for row in results.rows for name, reason in row.excused.items()}
    for name, reason in excused.items():
        if not any(name in row.seconds for row in results.rows):
            out.print(f"{name} ran no case: {reason}")
    for note in results.notes:
        out.print(note)


def show_losses(out: Console, rows: Sequence[Row]) -> None:
    lost = sorted((row for row in rows if row.lost), key=lambda row: row.speedup() or 1)
    for setting in sorted({row.setting for row in lost}):
        out.print(rows_table(f"sweep: {setting}", [row for row in lost if row.setting == setting]), "")
    gain, contested = number(mean(rows, Row.speedup), "x"), sum(row.speedup() is not None for row in rows)
    out.print(f"sweep: {gain} PyTorch, which takes {contested} of {len(rows)} calls and wins {len(lost)}\n")


def mean(rows: Sequence[Row], quantity: Callable[[Row], float | None]) -> float | None:
    values = [value for value in map(quantity, rows) if value is not None]
    return statistics.geometric_mean(values) if values else None


def rows_table(title: str, rows: Sequence[Row]) -> Table:
    table = Table(
        title=title,
        title_justify="left",
        box=box.SIMPLE,
        show_edge=False,
        show_footer=len(rows) > 1,
        padding=(0, 1, 0, 0),
    )
    columns: list[list[str]] = []

    def text(header: str, cell: Callable[[Row], str], footer: str = "") -> None:
        table.add_column(header, footer, overflow="fold")
        columns.append([cell(row) for row in rows])

    def times(header: str, engine: Callable[[Row], str]) -> None:
        table.add_column(header, justify="right", no_wrap=True)
        columns.append([milliseconds(row, engine(row)) for row in rows])

    def ratios(header: str, quantity: Callable[[Row], float | None]) -> None:
        table.add_column(
            header, number(mean(rows, quantity), "x"), justify="right", style="bold", no_wrap=True
        )
        columns.append([number(quantity(row), "x") for row in rows])

    text("case", lambda row: row.case, "geomean")
    times(OURS, lambda _: OURS)
    times(rows[0].baseline, lambda row: row.baseline)
    ratios("gain", Row.speedup)
    if any(row.best_peer for row in rows):
        text("best peer", lambda row: row.best_peer)
        times("time", lambda row: row.best_peer)
        ratios("gain", lambda row: row.speedup(row.best_peer))
    if any(row.over_floor for row in rows):
        times(FLOOR, lambda _: FLOOR)
        ratios("over it", lambda row: row.over_floor)
    if any(row.bytes_kept for row in rows):
        text(f"MB kept\n({rows[0].baseline})", megabytes_kept)
    if console().width >= WIDE_ENOUGH_FOR_KERNELS:
        text("kernel", lambda row: row.kernel)
    for cells in zip(*columns, strict=True):
        table.add_row(*cells)
    return table


def megabytes_kept(row: Row) -> str:
    ours, theirs = (
        number(row.bytes_kept[name] / 1e6) if name in row.bytes_kept else "-" for name in (OURS, row.baseline)
    )
    return f"{ours} ({theirs})"


def figures_table(figures: Sequence[Figure]) -> Table:
    measured = Column("measured", justify="right", style="bold")
    judged = ["target", ""] if any(figure.target for figure in figures) else []
    table = Table("", "", measured, *judged, box=box.SIMPLE, show_edge=False, padding=(0, 1, 0, 0))
    for figure in figures:
        table.add_row(*cells_of(figure), style="red" if figure.met is False else None)
    return table


def cells_of(figure: Figure) -> list[str]:
    """What is measured, its value and, if it has a target, that and the verdict."""
    quantity = f"{figure.quantity} ({figure.worst})" if figure.worst else figure.quantity
    cells = [figure.subject, quantity, number(figure.value, figure.unit)]
    if figure.target is None:
        return cells
    target = f"{figure.target.relation} {number(figure.target.limit, figure.unit)}"
    return [*cells, target, "met" if figure.met else "MISSED"]
