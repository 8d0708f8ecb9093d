"""What a target is, and the figures that measured rows give for it."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from flashpool._bench.results import OURS, Bound, Figure, Row
from flashpool._bench.suites import Entry


def at_least(limit):
    return Bound("at least", limit)


def at_most(limit):
    return Bound("at most", limit)


class Quantity(NamedTuple):
    name: str
    of: Callable[[Row], float | None]  # None if the row lacks an engine that it needs
    unit: str = "x"


def against(*engines):
    """flashpool's gain over an engine, or over the fastest of several."""

    def gain(row):
        return min((row.speedup(engine) for engine in engines if engine in row.seconds), default=None)

    return Quantity(f"against {'the best of ' * (len(engines) > 1)}{', '.join(engines)}", gain)


SPEEDUP = against("PyTorch")
OVER_PEER = Quantity("against the best peer", lambda row: row.speedup(row.best_peer))
OVER_FLOOR = Quantity("time over the floor", lambda row: row.over_floor)
OVER_PYTORCH = Quantity("time over PyTorch's", lambda row: 1 / (row.speedup() or 1))
KEPT = Quantity("kept for each output", lambda row: row.bytes_kept[OURS] / row.outputs, " B")
MEGABYTES_KEPT = Quantity("kept for backward", lambda row: row.bytes_kept[OURS] / 1e6, " MB")


class Target(NamedTuple):
    """Bounds on the geometric mean of some rows, and bounds that each of them must keep."""

    group: str
    entries: Sequence[Entry]
    mean: Mapping[Quantity, Bound] = {}
    each: Mapping[Quantity, Bound] = {}
    where: Callable[[Row], bool] = lambda row: True  # narrows the rows, once they are measured

    def figures(self, results):
        """Nothing is said of a quantity unless it was measured for every entry."""
        measured = {(row.case, row.setting): row for row in results.rows + results.sweep}
        keys = [(case.name, setting) for case, setting in self.entries]
        if not measured.keys() >= set(keys):
            return
        rows = [measured[key] for key in keys if self.where(measured[key])]
        settings = {setting for _, setting in keys}
        subject = f"{self.group}: {settings.pop()}" if len(settings) == 1 else self.group
        for bounds in (self.mean, self.each):
            for quantity, bound in bounds.items():
                values = [quantity.of(row) for row in rows]
                if not values or None in values:
                    continue
                figure = Figure(subject, quantity.name, values[0], bound, quantity.unit)
                if len(keys) == 1:
                    yield figure
                elif bounds is self.mean:
                    yield replace(
                        figure, quantity=f"{quantity.name}, mean", value=statistics.geometric_mean(values)
                    )
                else:
                    worst = (min if bound.relation == "at least" else max)(values)
                    case = rows[values.index(worst)].case
                    yield replace(figure, quantity=f"{quantity.name}, worst", value=worst, worst=case)


def judge(results, targets, limits):
    """Adds the targets' figures to the results. `limits` bounds the probes' figures, by pattern."""
    for figure in results.figures:
        for pattern, bound in limits.items():
            if fnmatchcase(f"{figure.subject}, {figure.quantity}", pattern):
                figure.target = bound
    results.figures[:0] = [figure for target in targets for figure in target.figures(results)]
