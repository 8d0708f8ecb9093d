"""Markdown tables of one suite's results, for the docs."""

import statistics

from benchmarks.judging import OVER_FLOOR, OVER_PEER
from benchmarks.targets import is_long
from flashpool._bench.display import cells_of, mean, milliseconds, number
from flashpool._bench.machine import summary
from flashpool._bench.results import FLOOR, OURS, USUAL_SETTINGS, Row, Setting

LOSSES_SHOWN = 10


def table(header, lines, left=1):
    """The first `left` columns hold text, and the rest numbers."""
    rule = ["---"] * left + ["---:"] * (len(header) - left)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *lines))


def measured_on(results):
    return f"\n{summary(results.machine, results.device)}.\n"


def label(setting):
    return str(setting).replace(", float32", "")


def gain(row):
    return number(row.speedup(), "x") if row else "-"


def rows_in(results, setting):
    return [row for row in results.rows if row.setting == setting]


def spread(rows, quantity):
    """The median, with the least and the greatest."""
    values = [value for value in map(quantity, rows) if value is not None]
    if not values:
        return "-"
    return f"**{number(statistics.median(values), 'x')}** ({number(min(values))} to {number(max(values))})"


def headline(results):
    lines = [
        [
            label(setting),
            *(spread(rows_in(results, setting), of) for of in (Row.speedup, OVER_PEER.of, OVER_FLOOR.of)),
        ]
        for setting in USUAL_SETTINGS
    ]
    header = ["", "gain over PyTorch", "gain over the best peer", "time over the memory floor"]
    caption = f"The median of {len(rows_in(results, Setting()))} workloads in float32, and their range."
    return f"{table(header, lines)}\n{caption}{measured_on(results)}"


def each_case(results):
    """One line for each case: its times in the first setting, then its gain in every setting."""
    found = {(row.case, row.setting): row for row in results.rows}
    settings = list(dict.fromkeys(row.setting for row in results.rows))
    first = rows_in(results, settings[0])
    columns = {
        OURS: lambda row: milliseconds(row, OURS),
        first[0].baseline: lambda row: milliseconds(row, row.baseline),
    }
    if any(row.best_peer for row in first):
        columns["best peer"] = lambda row: f"{milliseconds(row, row.best_peer)} {row.best_peer}"
    if any(row.over_floor for row in first):
        columns[FLOOR] = lambda row: milliseconds(row, FLOOR)
    lines = [
        [row.case, f"`{row.call}`", *(cell(row) for cell in columns.values())]
        + [gain(found.get((row.case, setting))) for setting in settings]
        for row in first
    ]
    means = [number(mean(rows_in(results, setting), Row.speedup), "x") for setting in settings]
    lines.append(["geometric mean", *[""] * (1 + len(columns)), *means])
    gains = [f"gain: {label(setting).replace(', default layout', '')}" for setting in settings]
    return table(["case", "call", *(f"{name}, ms" for name in columns), *gains], lines, 2) + measured_on(
        results
    )


def each_row(results):
    """One line for each row, with the time of every engine. The gain is over the row's baseline."""
    engines = list(dict.fromkeys(engine for row in results.rows for engine in row.seconds if engine != FLOOR))
    engines += [FLOOR] * any(row.over_floor for row in results.rows)
    lines = [
        [f"`{row.call}`", label(row.setting), *(milliseconds(row, engine) for engine in engines), gain(row)]
        for row in results.rows
    ]
    return table(["call", "", *(f"{engine}, ms" for engine in engines), "gain"], lines, 2) + measured_on(
        results
    )


def losses(results):
    """How a sweep went, and the calls on which PyTorch's lead is longest."""
    rows = [row for row in results.sweep if row.speedup()]
    lost = sorted((row for row in rows if row.lost), key=Row.speedup)
    long = [row for row in rows if is_long(row)]
    clear = [row for row in long if row.speedup() < 1 / 1.05]
    text = (
        f"Over the {len(rows):,} random calls that PyTorch takes, the median gain is"
        f" {spread(rows, Row.speedup)}.\nPyTorch is ahead on {len(lost)}. Of the {len(long)} that take it"
        f" 100 µs or more, it is over 5% ahead on {len(clear)}.\n"
    )
    lines = [
        [f"`{row.call}`", label(row.setting), milliseconds(row, row.baseline), gain(row)]
        for row in sorted(clear, key=Row.speedup)[:LOSSES_SHOWN]
    ]
    worst = "\n" + table(["the worst of those", "", "PyTorch, ms", "gain"], lines, 2) if lines else ""
    return text + worst + measured_on(results)


def figures(results):
    """The single numbers, without their targets."""
    return table(["", "", "measured"], [cells_of(each)[:3] for each in results.figures], 2) + measured_on(
        results
    )


def verdicts(judged):
    lines = [
        [cell.replace(", float32", "").replace("MISSED", "**missed**") for cell in cells_of(each)]
        for each in judged
    ]
    return table(["", "", "measured", "target", ""], lines, 2)


def machine(results):
    return table(["", ""], (results.machine["machine"] | results.machine["versions"]).items(), 2)
