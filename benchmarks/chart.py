"""The chart of flashpool's gains on pooling layers and on jobs with arrays."""

from matplotlib import rcParams
from matplotlib.figure import Figure

from benchmarks.tables import over_fastest, rows_in
from flashpool._bench.results import Row

SERIES = {
    "over the usual tool: PyTorch, SciPy, xarray and others": (Row.speedup, "#0072b2", "o"),
    "over the fastest peer": (over_fastest, "#d55e00", "d"),
}


def draw(recorded, path):
    rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "flashpool"})
    figure = Figure(figsize=(10, 5), layout="constrained")
    panels = {
        "PyTorch: pooling layers, in inference": rows_in(
            recorded["workloads"], mode="inference", layout="default"
        ),
        "NumPy: filters and statistics, on one thread": rows_in(recorded["arrays"], one_thread=True),
    }
    for panel, (title, rows) in zip(figure.subplots(1, 2, sharex=True), panels.items(), strict=True):
        rows.sort(key=Row.speedup)
        panel.hlines([row.case for row in rows], 1, list(map(Row.speedup, rows)), color="#dddddd", zorder=1)
        for label, (gain, colour, marker) in SERIES.items():
            shown = list(filter(gain, rows))
            points = list(map(gain, shown)), [row.case for row in shown]
            panel.scatter(*points, s=20, color=colour, marker=marker, label=label, zorder=2)
        panel.axvline(1, color="black", linewidth=0.8, zorder=0)
        panel.set(xscale="log", title=title, ymargin=0.02)
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.tick_params(axis="y", length=0)
        panel.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    processor = recorded["workloads"].machine["machine"]["processor"]
    figure.supxlabel(f"How many times as fast flashpool is, on an {processor}", fontsize=9)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
