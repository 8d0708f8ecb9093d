"""Turns the names on the command line into measurements."""

import itertools
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from flashpool._bench import machine, timing
from flashpool._bench.cases import NAMED, Case, random_case
from flashpool._bench.peers import COMPILE, PEERS
from flashpool._bench.probes import PROBES
from flashpool._bench.rows import Row, fresh_process, measure
from flashpool._bench.targets import CPU_TARGETS, GPU_TARGETS, Bound, Figure, at_most, judge
from flashpool._bench.trial import LAYOUTS, Setting, WrongResult

FORMAT = 1
SWEEP_CASES = 120
AVX2_CAP = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "FLASHPOOL_ISA": "avx2"}

SUITES = {
    "workloads": "17 cases from well-known models, in both layouts, in inference and training",
    "dtypes": "the workloads in bfloat16, float16 and float64",
    "avx2": "the workloads with flashpool and PyTorch both capped at AVX2",
    "indices": "the max workloads with return_indices=True",
    "models": "shapes from other models",
    "sweep": f"{SWEEP_CASES} seeded random calls, of which those that PyTorch wins are shown",
    "family": "Lp pooling, fractional pooling and unpooling",
    "features": '"same" padding, min pooling and uint8 beside the plain max pool',
    "windows": "a 101x101 window beside an 11x11 one",
    "scaling": "time and scratch memory at ten times the batch (needs 4 GB)",
    "threads": "one large plane, and many tiny ones, on one thread and on all",
    "calls": "the import, the first call, new sizes and tiny tensors",
}


@dataclass
class Report:
    device: str
    machine: dict[str, dict[str, str]]
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    sweep: list[Row] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)

    def to_json(self) -> str:
        """Each row and figure takes one line, so that committed results diff well."""

        def record(item: Row | Figure) -> dict[str, Any]:
            if isinstance(item, Figure):
                return vars(item) | {"target": item.target._asdict(), "met": item.met}
            return vars(item) | {"setting": item.setting._asdict()}

        def section(value: Any) -> str:
            lines = [json.dumps(item, default=record) for item in value] if isinstance(value, list) else []
            return "[\n" + ",\n".join(lines) + "\n]" if lines else json.dumps(value)

        sections = {"format": FORMAT, **vars(self)}
        return "{\n" + ",\n".join(f'"{key}": {section(value)}' for key, value in sections.items()) + "\n}\n"

    @classmethod
    def from_json(cls, text: str) -> "Report":
        sections = json.loads(text)
        if sections.pop("format") != FORMAT:
            raise ValueError(f"these results are not in format {FORMAT}")
        for key in ("rows", "sweep"):
            sections[key] = [Row(**row | {"setting": Setting(**row["setting"])}) for row in sections[key]]
        for figure in sections["figures"]:
            del figure["met"]
        sections["figures"] = [
            Figure(**each | {"target": Bound(**each["target"])}) for each in sections["figures"]
        ]
        return cls(**sections)


def entries_of(name: str, device: str) -> list[tuple[Case, Setting]]:
    if name == "sweep":
        rng = random.Random(0)
        settings = [
            Setting("float32", layout, mode) for layout in LAYOUTS for mode in ("inference", "training")
        ]
        return [(random_case(rng), rng.choice(settings)) for _ in range(SWEEP_CASES)]
    if name in SUITES:
        targets = (CPU_TARGETS | (GPU_TARGETS if device != "cpu" else {})).get(name, [])
        return [(case, target.setting) for target in targets for case in target.cases]
    case = NAMED.get(name) or Case.parse(name)
    return [
        (case, Setting("float32", layout, mode)) for mode in ("inference", "training") for layout in LAYOUTS
    ]


def vary(
    entries: Sequence[tuple[Case, Setting]], choices: Mapping[str, Sequence[str]]
) -> list[tuple[Case, Setting]]:
    """Puts the user's dtypes, layouts and modes in place of a suite's own, leaving out what cannot be."""
    varied = {}
    for case, setting in entries:
        for values in itertools.product(*choices.values()):
            new = setting._replace(**dict(zip(choices, values, strict=True)))  # type: ignore[arg-type]
            differentiable = getattr(torch, new.dtype).is_floating_point
            if {"training": differentiable, "indices": case.selects}.get(new.mode, True):
                varied[case.name, new] = case, new
    return list(varied.values())


def applicable(names: Sequence[str], report: Report) -> list[str]:
    has_avx2 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    unfit = {"avx2", *PROBES} if report.device != "cpu" else set() if has_avx2 else {"avx2"}
    names = list(dict.fromkeys(part for name in names for part in (SUITES if name == "all" else [name])))
    report.notes += [
        f"The suite {name} is left out: it is not for this device." for name in names if name in unfit
    ]
    return [name for name in names if name not in unfit]


def installed_peers(report: Report) -> list[str]:
    missing = {name: " and ".join(peer.missing) for name, peer in PEERS.items()}
    report.notes += [
        f"{name} is left out: install {modules}." for name, modules in missing.items() if modules
    ]
    return [name for name, modules in missing.items() if not modules]


def run(
    names: Sequence[str], choices: Mapping[str, Sequence[str]], device: str = "cpu", peers: bool = False
) -> Report:
    """`choices` maps fields of `Setting` to the values that the user asked for."""
    report = Report(device, machine.describe())
    names = applicable(names, report)
    listed = vary([entry for name in names if name != "sweep" for entry in entries_of(name, device)], choices)
    swept = vary(entries_of("sweep", device), choices) if "sweep" in names else []
    probes = [name for name in names if name in PROBES]
    if not (listed or swept or probes):
        rules = "Training needs a float dtype, and indices need max or min pooling."
        raise ValueError(f"nothing to measure. {' '.join(report.notes) or rules}")
    rivals = [COMPILE] if device != "cpu" else installed_peers(report) if peers else []

    # A thread that redraws the bar would take time from the calls being measured.
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
    task = bar.add_task("", total=len(listed) + len(swept) + len(probes))

    @contextmanager
    def step(description: str) -> Iterator[None]:
        bar.update(task, description=description, refresh=True)
        try:
            yield
        except (WrongResult, torch.OutOfMemoryError) as error:  # One failure should not lose a long run.
            report.failures.append(f"{description}: {error}")
        bar.advance(task)

    with bar, fresh_process(**AVX2_CAP) if "avx2" in names else nullcontext() as capped:
        for case, setting in listed:
            with step(f"{case.name}: {setting}"):
                if capped and setting.avx2:
                    report.rows.append(capped.submit(measure, case, setting).result())
                else:
                    contested = device != "cpu" or setting == Setting()
                    report.rows.append(measure(case, setting, device, rivals if contested else []))
        for case, setting in swept:
            with step("sweep"):
                report.sweep.append(measure(case, setting, device))
        report.figures = judge(report.rows, CPU_TARGETS if device == "cpu" else GPU_TARGETS)
        for name in probes:
            with step(name):
                report.figures += PROBES[name]()

    if swept:
        lost = sum((row.speedup() or 1) < 1 for row in report.sweep)
        report.figures.append(Figure(f"sweep of {len(swept)} calls", "won by PyTorch", lost, at_most(0), ""))
    if device != "cpu":
        rate = timing.copy_rate(device) / 1e9
        report.notes.append(f"The floor is the bytes moved at a measured copy rate of {rate:.0f} GB/s.")
    return report
