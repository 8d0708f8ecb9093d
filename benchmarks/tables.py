"""Markdown tables of recorded results, for the docs."""

from flashpool._bench.display import cells_of, mean, number
from flashpool._bench.machine import summary
from flashpool._bench.results import Row, Setting

# For each line of the overview: its name, its suite, and what its rows have in their setting.
OVERVIEW = [
    ("pooling layers, inference", "workloads", {"mode": "inference", "layout": "default"}),
    ("the same, channels-last", "workloads", {"mode": "inference", "layout": "channels_last"}),
    ("pooling layers, training", "workloads", {"mode": "training", "layout": "default"}),
    ("the same, channels-last", "workloads", {"mode": "training", "layout": "channels_last"}),
    ("segments, inference", "segments", {"mode": "inference"}),
    ("segments, training", "segments", {"mode": "training"}),
    ("regions, inference", "regions", {"mode": "inference"}),
    ("regions, training", "regions", {"mode": "training"}),
    ("arrays, one thread", "arrays", {"one_thread": True}),
    ("arrays, all threads", "arrays", {"one_thread": False}),
]


def table(header, lines, left=1):
    """The first `left` columns hold text, and the rest numbers."""
    rule = ["---"] * left + ["---:"] * (len(header) - left)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *lines))


def rows_in(results, **setting):
    return [row for row in results.rows if row.setting == Setting(**row.setting._asdict() | setting)]


def over_fastest(row):
    """The gain over the fastest other engine, the usual one among them."""
    return row.speedup(row.best_peer) if row.best_peer else None


def spread(rows, quantity):
    """The geometric mean, with the least and the greatest."""
    values = [value for value in map(quantity, rows) if value is not None]
    if not values:
        return "-"
    return f"**{number(mean(rows, quantity), 'x')}** ({number(min(values))} to {number(max(values))})"


def overview(recorded):
    quantities = Row.speedup, over_fastest, lambda row: row.over_floor
    lines = [
        [name, str(len(rows)), *(spread(rows, quantity) for quantity in quantities)]
        for name, suite, setting in OVERVIEW
        if suite in recorded and (rows := rows_in(recorded[suite], **setting))
    ]
    header = ["", "cases", "gain over the usual tool", "gain over the fastest peer", "time over the floor"]
    return table(header, lines)


def figures(results):
    """The single numbers, without their targets."""
    return table(["", "", "measured"], [cells_of(each)[:3] for each in results.figures], 2)


def misses(recorded):
    judged = [(suite, each) for suite, results in recorded.items() for each in results.figures if each.target]
    lines = [
        [
            suite,
            *(cell.replace(", float32", "").replace(", default layout", "") for cell in cells_of(each)[:4]),
        ]
        for suite, each in judged
        if not each.met
    ]
    count = f"The recorded suites meet {len(judged) - len(lines)} of their {len(judged)} targets.\n\n"
    return count + table(["suite", "", "", "measured", "target"], lines, 3)


def origin(recorded):
    """Where the figures come from. That should be one commit, and one machine."""
    origins = {}
    for suite, results in recorded.items():
        commit = results.machine["versions"].get("commit", "unknown")
        origins.setdefault(f"commit {commit} on {summary(results.machine)}", []).append(f"`{suite}`")
    return "".join(f"- {', '.join(suites)}: {text}.\n" for text, suites in origins.items())
