"""What a run of the benchmark measured, and the JSON file that holds it."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FORMAT = 1
"""Fields that are added to the file take a default, so that older files still open."""

OURS, PYTORCH, FLOOR = "flashpool", "PyTorch", "floor"
LAYOUTS = ("default", "channels_last")


class Setting(NamedTuple):
    dtype: str = "float32"
    layout: str = "default"
    mode: str = "inference"  # or "training", or "indices"
    avx2: bool = False  # whether flashpool and PyTorch are both capped at AVX2
    one_thread: bool = False

    def __str__(self) -> str:
        layout = "default layout" if self.layout == "default" else "channels-last"
        return ", ".join(
            [self.mode, self.dtype, layout] + ["AVX2"] * self.avx2 + ["1 thread"] * self.one_thread
        )


USUAL_SETTINGS = [
    Setting("float32", layout, mode) for mode in ("inference", "training") for layout in LAYOUTS
]


@dataclass
class Row:
    """One case in one setting, timed on several engines."""

    case: str
    call: str
    setting: Setting
    kernel: str = ""
    outputs: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    bytes_kept: dict[str, int] = field(default_factory=dict)
    excused: dict[str, str] = field(default_factory=dict)  # why an engine has no time
    baseline: str = PYTORCH  # the engine that a user would run without flashpool

    def speedup(self, engine: str | None = None) -> float | None:
        """How many times as fast flashpool is as an engine, or as the baseline."""
        seconds = self.seconds.get(self.baseline if engine is None else engine)
        return None if seconds is None else seconds / self.seconds[OURS]

    @property
    def lost(self) -> bool:
        return (self.speedup() or 1) < 1

    @property
    def over_floor(self) -> float | None:
        return self.seconds[OURS] / self.seconds[FLOOR] if FLOOR in self.seconds else None

    @property
    def best_peer(self) -> str:
        """The fastest of the other engines, the baseline among them. Empty if no peer was asked."""
        if (self.seconds | self.excused).keys() <= {OURS, self.baseline, FLOOR}:
            return ""
        return min(self.seconds.keys() - {OURS, FLOOR}, key=self.seconds.__getitem__, default="")


class Bound(NamedTuple):
    relation: Literal["at least", "at most"]
    limit: float


@dataclass
class Figure:
    """A single number, such as a mean over rows or the time of an import."""

    subject: str
    quantity: str
    value: float
    target: Bound | None = None  # The package sets none. The repository's benchmarks/ does.
    unit: str = "x"
    worst: str = ""  # the case that decides the value

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        relation, limit = self.target
        return self.value >= limit if relation == "at least" else self.value <= limit


@dataclass
class Results:
    device: str
    machine: dict[str, dict[str, str]]
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    sweep: list[Row] = field(default_factory=list)  # rows too many to show, of which only losses are printed
    figures: list[Figure] = field(default_factory=list)

    def to_json(self) -> str:
        """Each row and figure takes one line, so that committed results diff well."""

        def record(item: Row | Figure) -> dict[str, Any]:
            if isinstance(item, Figure):
                return vars(item) | {"target": item.target and item.target._asdict(), "met": item.met}
            return vars(item) | {"setting": item.setting._asdict()}

        def section(value: Any) -> str:
            lines = [json.dumps(item, default=record) for item in value] if isinstance(value, list) else []
            return "[\n" + ",\n".join(lines) + "\n]" if lines else json.dumps(value)

        sections = {"format": FORMAT, **vars(self)}
        return "{\n" + ",\n".join(f'"{key}": {section(value)}' for key, value in sections.items()) + "\n}\n"
