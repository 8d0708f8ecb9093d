"""The project's targets, and the figures that a set of rows gives for them."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from flashpool._bench.cases import FAMILY, MODELS, TINY, WORKLOADS, Case
from flashpool._bench.peers import COMPILE
from flashpool._bench.rows import OURS, Row
from flashpool._bench.trial import LAYOUTS, Setting


class Bound(NamedTuple):
    relation: Literal["at least", "at most"]
    limit: float


def at_least(limit: float) -> Bound:
    return Bound("at least", limit)


def at_most(limit: float) -> Bound:
    return Bound("at most", limit)


@dataclass
class Figure:
    subject: str
    quantity: str
    value: float
    target: Bound
    unit: str = "x"
    worst: str = ""  # the case that decides the value

    @property
    def met(self) -> bool:
        relation, limit = self.target
        return self.value >= limit if relation == "at least" else self.value <= limit


class Quantity(NamedTuple):
    name: str
    of: Callable[[Row], float | None]
    unit: str = "x"


SPEEDUP = Quantity("against PyTorch", Row.speedup)
OVER_PEER = Quantity("against the best peer", lambda row: row.speedup(row.best_peer))
OVER_COMPILED = Quantity("against torch.compile", lambda row: row.speedup(COMPILE))
OVER_FLOOR = Quantity("time over the floor", lambda row: row.over_floor)
COPY_SHARE = Quantity("share of the copy rate", lambda row: 100 / row.over_floor, "%")
OVER_PYTORCH = Quantity("time over PyTorch's", lambda row: 1 / (row.speedup() or 1))
KEPT = Quantity("kept for each output", lambda row: row.bytes_kept[OURS] / row.outputs, " B")


class Target(NamedTuple):
    """Bounds on the geometric mean of some rows, and bounds that each of them must keep."""

    group: str
    cases: Sequence[Case]
    setting: Setting
    mean: Mapping[Quantity, Bound] = {}
    each: Mapping[Quantity, Bound] = {}

    def figures(self, measured: Mapping[tuple[str, Setting], Row]) -> Iterator[Figure]:
        """Nothing is said of a quantity unless it was measured for every case."""
        subject = f"{self.group}: {self.setting}"
        for bounds in (self.mean, self.each):
            for quantity, bound in bounds.items():
                rows = [measured.get((case.name, self.setting)) for case in self.cases]
                values = {row.case: value for row in rows if row and (value := quantity.of(row)) is not None}
                if len(values) < len(self.cases):
                    continue
                worst = (min if bound.relation == "at least" else max)(values, key=values.__getitem__)
                if len(values) == 1:
                    yield Figure(subject, quantity.name, values[worst], bound, quantity.unit)
                elif bounds is self.mean:
                    mean = statistics.geometric_mean(values.values())
                    yield Figure(subject, f"{quantity.name}, mean", mean, bound, quantity.unit)
                else:
                    yield Figure(
                        subject, f"{quantity.name}, worst", values[worst], bound, quantity.unit, worst
                    )


def workloads(setting: Setting, mean: Mapping[Quantity, Bound], each: Mapping[Quantity, Bound]) -> Target:
    return Target("workloads", list(WORKLOADS.values()), setting, mean, each)


def alone(case: Case, setting: Setting, each: Mapping[Quantity, Bound]) -> Target:
    return Target(case.name, [case], setting, each=each)


def stem(avx2: bool) -> list[Target]:
    case = WORKLOADS["resnet-stem"]
    return [
        alone(case, Setting(avx2=avx2), {SPEEDUP: at_least(12)}),
        alone(case, Setting(mode="training", avx2=avx2), {SPEEDUP: at_least(6), KEPT: at_most(1)}),
        alone(case, Setting(layout="channels_last", avx2=avx2), {SPEEDUP: at_least(1.5)}),
    ]


NEVER_BEHIND = {SPEEDUP: at_least(1)}
NEVER_BEHIND_A_PEER = {SPEEDUP: at_least(1), OVER_PEER: at_least(1)}
WITHIN_A_TENTH = {OVER_PYTORCH: at_most(1.1)}
MAXIMA = [case for case in WORKLOADS.values() if case.selects]
MEANS = [case for case in WORKLOADS.values() if not case.selects]
TRAINING = Setting(mode="training")

# By suite. A suite measures the rows that its targets need.
CPU_TARGETS = {
    "workloads": [
        workloads(
            Setting(),
            {SPEEDUP: at_least(15), OVER_PEER: at_least(2), OVER_FLOOR: at_most(1.5)},
            NEVER_BEHIND_A_PEER,
        ),
        workloads(
            Setting(layout="channels_last"), {SPEEDUP: at_least(3), OVER_FLOOR: at_most(1.5)}, WITHIN_A_TENTH
        ),
        workloads(TRAINING, {SPEEDUP: at_least(7), OVER_FLOOR: at_most(1.8)}, NEVER_BEHIND),
        workloads(
            Setting(layout="channels_last", mode="training"),
            {SPEEDUP: at_least(2.5), OVER_FLOOR: at_most(1.8)},
            WITHIN_A_TENTH,
        ),
        *stem(avx2=False),
        Target("average workloads", MEANS, TRAINING, each={KEPT: at_most(0)}),
    ],
    "dtypes": [
        workloads(Setting(dtype, layout, mode), mean, NEVER_BEHIND)
        for dtype, mode, mean in [
            ("bfloat16", "inference", {OVER_FLOOR: at_most(2.5)}),
            ("float16", "inference", {OVER_FLOOR: at_most(2.5)}),
            ("bfloat16", "training", {}),
            ("float64", "inference", {}),
            ("float64", "training", {}),
        ]
        for layout in LAYOUTS
    ],
    "avx2": [workloads(Setting(avx2=True), {SPEEDUP: at_least(10)}, NEVER_BEHIND), *stem(avx2=True)],
    "indices": [Target("max workloads", MAXIMA, Setting(mode="indices"), {SPEEDUP: at_least(4)})],
    "models": [
        Target(
            "models",
            list(MODELS.values()),
            Setting(),
            {SPEEDUP: at_least(8), OVER_PEER: at_least(1.7), OVER_FLOOR: at_most(2.5)},
            NEVER_BEHIND_A_PEER,
        ),
        Target("models", list(MODELS.values()), TRAINING, {SPEEDUP: at_least(4)}, NEVER_BEHIND),
    ],
    "family": [
        alone(FAMILY["lp-stem"], Setting(), {SPEEDUP: at_least(5)}),
        *(
            Target(
                "Lp, fractional, unpool",
                list(FAMILY.values()),
                Setting("float32", layout, mode),
                {},
                NEVER_BEHIND,
            )
            for mode in ("inference", "training")
            for layout in LAYOUTS
        ),
    ],
    "calls": [Target("1x2x4x4", list(TINY.values()), Setting(), each={OVER_PYTORCH: at_most(3)})],
}

GPU_TARGETS = {
    "workloads": [
        workloads(Setting(dtype, layout, mode), mean | {OVER_COMPILED: at_least(1)}, {})
        for mode, mean in [("inference", {COPY_SHARE: at_least(80)}), ("training", {SPEEDUP: at_least(2)})]
        for dtype in ("float32", "bfloat16")
        for layout in LAYOUTS
    ]
}


def judge(rows: Iterable[Row], targets: Mapping[str, Sequence[Target]]) -> list[Figure]:
    measured = {(row.case, row.setting): row for row in rows}
    return [figure for suite in targets.values() for target in suite for figure in target.figures(measured)]
