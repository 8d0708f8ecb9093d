"""The suites that `flashpool bench` knows by name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from flashpool._bench import probes, sweep
from flashpool._bench.cases import FAMILY, MODELS, TINY, WORKLOADS
from flashpool._bench.results import LAYOUTS, USUAL_SETTINGS, Figure, Row, Setting


class Measurable(Protocol):
    """What the benchmark needs of a case."""

    @property
    def name(self) -> str: ...

    def takes(self, setting: Setting) -> bool: ...

    def measure(self, setting: Setting, device: str, peers: Sequence[str]) -> Row: ...


Entry: TypeAlias = tuple[Measurable, Setting]


@dataclass(frozen=True)
class Suite:
    about: str
    entries: Sequence[Entry] = ()  # Each gives a row.
    probes: Sequence[Callable[[], Iterable[Figure]]] = ()  # These measure what is not a row.
    environment: Mapping[str, str] | None = None  # If given, the entries run in a new process that has it.
    losses_only: bool = False  # whether the rows are too many to print
    gpu_entries: Sequence[Entry] | None = None  # what takes the place of all the above on a GPU, if anything


def grid(cases: Iterable[Measurable], *settings: Setting) -> list[Entry]:
    """Each case in each setting."""
    listed = list(cases)
    return [(case, setting) for setting in settings for case in listed]


def on_any_device(about: str, entries: Sequence[Entry], losses_only: bool = False) -> Suite:
    return Suite(about, entries, losses_only=losses_only, gpu_entries=entries)


OTHER_DTYPES = [
    Setting(dtype, layout, mode)
    for dtype, mode in [
        ("bfloat16", "inference"),
        ("float16", "inference"),
        ("bfloat16", "training"),
        ("float64", "inference"),
        ("float64", "training"),
    ]
    for layout in LAYOUTS
]
ON_A_GPU = [setting._replace(dtype=dtype) for dtype in ("float32", "bfloat16") for setting in USUAL_SETTINGS]
CAPPED = Setting(avx2=True)

SUITES = {
    "workloads": Suite(
        f"{len(WORKLOADS)} cases from well-known models, in both layouts, in inference and training",
        grid(WORKLOADS.values(), *USUAL_SETTINGS),
        gpu_entries=grid(WORKLOADS.values(), *ON_A_GPU),
    ),
    "dtypes": on_any_device(
        "the workloads in bfloat16, float16 and float64", grid(WORKLOADS.values(), *OTHER_DTYPES)
    ),
    "avx2": Suite(
        "the workloads with flashpool and PyTorch both capped at AVX2",
        grid(WORKLOADS.values(), CAPPED)
        + grid([probes.STEM], CAPPED._replace(mode="training"), CAPPED._replace(layout="channels_last")),
        environment={"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "FLASHPOOL_ISA": "avx2"},
    ),
    "indices": on_any_device(
        "the max workloads with return_indices=True",
        grid((case for case in WORKLOADS.values() if case.selects), Setting(mode="indices")),
    ),
    "models": on_any_device(
        "shapes from other models", grid(MODELS.values(), Setting(), Setting(mode="training"))
    ),
    "sweep": on_any_device(
        f"{sweep.CALLS:,} seeded random calls, of which those that PyTorch wins are shown",
        sweep.entries(),
        losses_only=True,
    ),
    "family": on_any_device(
        "Lp pooling, fractional pooling and unpooling", grid(FAMILY.values(), *USUAL_SETTINGS)
    ),
    "features": Suite(
        '"same" padding, min pooling and uint8 beside the plain max pool', probes=[probes.added_features]
    ),
    "windows": Suite("a 101x101 window beside an 11x11 one", probes=[probes.window_size]),
    "scaling": Suite("time and scratch memory at ten times the batch (needs 4 GB)", probes=[probes.scaling]),
    "threads": Suite(
        "one large plane, and many tiny ones, on one thread and on all", probes=[probes.thread_use]
    ),
    "calls": Suite(
        "the import, the first call, new sizes and tiny tensors",
        grid(TINY.values(), Setting()),
        [probes.first_calls],
    ),
}
