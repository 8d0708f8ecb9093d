"""Draws the chart, and rewrites the marked blocks of the README and docs, from docs/results/*.json.

A block is whatever lies between `<!-- figures: NAME -->` and `<!-- /figures -->`.
"""

import re
from pathlib import Path

from flashpool._bench.display import mean, milliseconds, number
from flashpool._bench.machine import summary
from flashpool._bench.rows import FLOOR, OURS, PYTORCH, Row
from flashpool._bench.suites import SUITES, Report
from flashpool._bench.trial import LAYOUTS, Setting

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "docs" / "results"
BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- /figures -->)", re.DOTALL)
SETTINGS = [Setting("float32", layout, mode) for mode in ("inference", "training") for layout in LAYOUTS]
COLOURS = {PYTORCH: "#d55e00", "best peer": "#8c8c8c", OURS: "#0072b2"}


def load():
    paths = (RESULTS / f"{suite}.json" for suite in SUITES)
    return {path.stem: Report.from_json(path.read_text()) for path in paths if path.exists()}


def table(header, lines, left=1):
    """The first `left` columns hold text, and the rest numbers."""
    rule = ["---"] * left + ["---:"] * (len(header) - left)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *lines))


def rows_in(report, setting):
    return [row for row in report.rows if row.setting == setting]


def label(setting):
    return str(setting).replace(", float32", "")


def gain(row):
    return number(row.speedup(), "x")


def over_peer(row):
    return row.speedup(row.best_peer)


def headline(report):
    lines = []
    for setting in SETTINGS:
        rows = rows_in(report, setting)
        stem, least = next(row for row in rows if row.case == "resnet-stem"), min(rows, key=Row.speedup)
        means = (mean(rows, quantity) for quantity in (Row.speedup, over_peer, lambda row: row.over_floor))
        cells = [number(value, "x") for value in means]
        lines.append([label(setting), *cells, gain(stem), f"{gain(least)} ({least.case})"])
    header = ["", "against PyTorch", "against the best peer", "time over the memory floor"]
    caption = f"The first three columns are geometric means over {len(rows)} workloads in float32."
    return (
        f"{table([*header, 'ResNet stem', 'smallest gain'], lines)}\n{caption}\n{summary(report.machine)}.\n"
    )


def machine(reports):
    lines = {}
    for report in reports.values():
        for name, fact in (report.machine["machine"] | report.machine["versions"]).items():
            lines.setdefault(name, set()).add(fact)
    return table(["", ""], [[name, " or ".join(sorted(facts))] for name, facts in lines.items()], left=2)


def cases(report):
    """One line for each case: its inference in full, then its gain in the other settings."""
    found = {(row.case, row.setting): row for row in report.rows}
    others = [setting for setting in SETTINGS[1:] if rows_in(report, setting)]
    first, lines = rows_in(report, Setting()), []
    peers = any(row.best_peer for row in first)
    for row in first:
        peer = [f"{milliseconds(row, row.best_peer)} {row.best_peer}"] if peers else []
        times = [milliseconds(row, OURS), milliseconds(row, PYTORCH), *peer, milliseconds(row, FLOOR)]
        gains = [gain(found[row.case, setting]) for setting in (Setting(), *others)]
        lines.append([row.case, f"`{row.call}`", *times, *gains])
    means = [number(mean(rows_in(report, setting), Row.speedup), "x") for setting in (Setting(), *others)]
    engines = [f"{name}, ms" for name in (OURS, PYTORCH, *["best peer"] * peers, FLOOR)]
    gains = [f"gain: {label(setting).replace(', default layout', '')}" for setting in (Setting(), *others)]
    return table(
        ["case", "call", *engines, *gains],
        [*lines, ["geometric mean", *[""] * (1 + len(engines)), *means]],
        2,
    )


def targets(reports, missed_only=False):
    lines = [
        [
            figure.subject.replace(", float32", ""),
            figure.quantity + (f" ({figure.worst})" if figure.worst else ""),
            number(figure.value, figure.unit),
            f"{figure.target.relation} {number(figure.target.limit, figure.unit)}",
            "met" if figure.met else "**missed**",
        ]
        for report in reports.values()
        for figure in report.figures
        if not (missed_only and figure.met)
    ]
    return table(["", "", "measured", "target", ""], lines, left=2) if lines else "Every target is met.\n"


def sweep(reports):
    rows = reports["sweep"].sweep
    lost = [[f"`{row.call}`", label(row.setting), gain(row)] for row in rows if row.speedup() < 1]
    typical, least = number(mean(rows, Row.speedup), "x"), gain(min(rows, key=Row.speedup))
    text = f"Over {len(rows)} random calls, the geometric mean gain is {typical} and the least {least}.\n"
    return text + ("\n" + table(["where PyTorch wins", "", "gain"], lost, left=2) if lost else "")


BLOCKS = {
    "headline": lambda reports: headline(reports["workloads"]),
    "skylake": lambda _: headline(Report.from_json((RESULTS / "skylake.json").read_text())),
    "machine": machine,
    "workloads": lambda reports: cases(reports["workloads"]),
    "models": lambda reports: cases(reports["models"]),
    "family": lambda reports: cases(reports["family"]),
    "sweep": sweep,
    "networks": lambda _: (RESULTS / "networks.md").read_text(),
    "targets": targets,
    "missed": lambda reports: targets(reports, missed_only=True),
}


def pages():
    return [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]


def rewritten(text, reports):
    return BLOCK.sub(lambda block: block[1] + BLOCKS[block[2]](reports) + block[3], text)


def draw_chart(report, path):
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "flashpool"})
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    panels = figure.subplots(1, len(SETTINGS), sharex=True, sharey=True)
    for panel, setting in zip(panels, SETTINGS, strict=True):
        rows = rows_in(report, setting)
        names = [row.case for row in rows]
        times = {
            series: [
                row.seconds[row.best_peer if series == "best peer" else series] / row.seconds[FLOOR]
                for row in rows
            ]
            for series in COLOURS
            if series != "best peer" or rows[0].best_peer
        }
        panel.hlines(names, times[OURS], times[PYTORCH], color="#dddddd", zorder=1)
        for series, values in times.items():
            marker = {PYTORCH: "s", OURS: "o"}.get(series, "d")
            panel.scatter(values, names, s=22, color=COLOURS[series], marker=marker, label=series, zorder=2)
        panel.axvline(1, color="black", linewidth=0.8, zorder=0)
        panel.set(xscale="log", title=label(setting))
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.tick_params(axis="y", length=0)
        panel.spines[["top", "right", "left"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(
        f"Time over the memory floor in float32; left is faster. {summary(report.machine)}.", fontsize=9
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main():
    reports = load()
    draw_chart(reports["workloads"], RESULTS / "speed.svg")
    for page in pages():
        page.write_text(rewritten(page.read_text(), reports))


if __name__ == "__main__":
    main()
