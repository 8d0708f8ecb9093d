"""The chart of the workloads' times over the memory floor."""

from matplotlib import rcParams
from matplotlib.figure import Figure

from benchmarks.tables import label, rows_in
from flashpool._bench.machine import summary
from flashpool._bench.results import FLOOR, OURS, PYTORCH, USUAL_SETTINGS

COLOURS = {PYTORCH: "#d55e00", "best peer": "#8c8c8c", OURS: "#0072b2"}


def draw(results, path):
    rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "flashpool"})
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    panels = figure.subplots(1, len(USUAL_SETTINGS), sharex=True, sharey=True)
    for panel, setting in zip(panels, USUAL_SETTINGS, strict=True):
        rows = rows_in(results, setting)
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
        f"Time over the memory floor in float32; left is faster. {summary(results.machine)}.", fontsize=9
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
