"""The targets for the suites that the package ships. Each file in suites/ holds its own."""

from benchmarks.judging import (
    KEPT,
    OVER_FLOOR,
    OVER_PEER,
    OVER_PYTORCH,
    SPEEDUP,
    Quantity,
    Target,
    against,
    at_least,
    at_most,
)
from flashpool._bench.cases import FAMILY, MODELS, TINY, WORKLOADS
from flashpool._bench.peers import COMPILE
from flashpool._bench.results import PYTORCH, USUAL_SETTINGS, Setting
from flashpool._bench.suites import ON_A_GPU, OTHER_DTYPES, SUITES, grid

COPY_SHARE = Quantity("share of the copy rate", lambda row: 100 / row.over_floor, "%")

NEVER_BEHIND = {SPEEDUP: at_least(1)}
NEVER_BEHIND_A_PEER = {SPEEDUP: at_least(1), OVER_PEER: at_least(1)}
WITHIN_A_TENTH = {OVER_PYTORCH: at_most(1.1)}
WITHIN_A_TWENTIETH = {OVER_PYTORCH: at_most(1.05)}
INFERENCE, CHANNELS_LAST, TRAINING, TRAINING_CHANNELS_LAST = USUAL_SETTINGS
MEANS = [case for case in WORKLOADS.values() if not case.selects]


def workloads(setting, mean, each):
    return Target("workloads", grid(WORKLOADS.values(), setting), mean, each)


def alone(case, setting, each):
    return Target(case.name, [(case, setting)], each=each)


def stem(avx2):
    case = WORKLOADS["resnet-stem"]
    return [
        alone(case, Setting(avx2=avx2), {SPEEDUP: at_least(12)}),
        alone(case, Setting(mode="training", avx2=avx2), {SPEEDUP: at_least(6), KEPT: at_most(1)}),
        alone(case, Setting(layout="channels_last", avx2=avx2), {SPEEDUP: at_least(1.5)}),
    ]


def is_long(row):
    """Whether PyTorch takes 100 µs or more, from where the kernel matters more than the call to it."""
    return row.seconds.get(PYTORCH, 0) >= 100e-6


CPU_TARGETS = [
    workloads(
        INFERENCE,
        {SPEEDUP: at_least(15), OVER_PEER: at_least(2), OVER_FLOOR: at_most(1.5)},
        NEVER_BEHIND_A_PEER,
    ),
    workloads(CHANNELS_LAST, {SPEEDUP: at_least(3), OVER_FLOOR: at_most(1.5)}, WITHIN_A_TENTH),
    workloads(TRAINING, {SPEEDUP: at_least(7), OVER_FLOOR: at_most(1.8)}, NEVER_BEHIND),
    workloads(TRAINING_CHANNELS_LAST, {SPEEDUP: at_least(2.5), OVER_FLOOR: at_most(1.8)}, WITHIN_A_TENTH),
    *stem(avx2=False),
    Target("average workloads", grid(MEANS, TRAINING), each={KEPT: at_most(0)}),
    *(
        workloads(
            setting,
            {OVER_FLOOR: at_most(2.5)} if setting.mode == "inference" and setting.dtype != "float64" else {},
            NEVER_BEHIND,
        )
        for setting in OTHER_DTYPES
    ),
    workloads(Setting(avx2=True), {SPEEDUP: at_least(10)}, NEVER_BEHIND),
    *stem(avx2=True),
    Target("max workloads", SUITES["indices"].entries, {SPEEDUP: at_least(4)}),
    Target(
        "models",
        grid(MODELS.values(), INFERENCE),
        {SPEEDUP: at_least(8), OVER_PEER: at_least(1.7), OVER_FLOOR: at_most(2.5)},
        NEVER_BEHIND_A_PEER,
    ),
    Target("models", grid(MODELS.values(), TRAINING), {SPEEDUP: at_least(4)}, NEVER_BEHIND),
    Target("sweep: calls of 100 µs or more", SUITES["sweep"].entries, each=WITHIN_A_TWENTIETH, where=is_long),
    alone(FAMILY["lp-stem"], INFERENCE, {SPEEDUP: at_least(5)}),
    *(
        Target("Lp, fractional, unpool", grid(FAMILY.values(), setting), each=NEVER_BEHIND)
        for setting in USUAL_SETTINGS
    ),
    Target("1x2x4x4", grid(TINY.values(), INFERENCE), each={OVER_PYTORCH: at_most(3)}),
]

# For the figures of the probes, by a pattern of their subject and quantity.
LIMITS = {
    "*, * over plain": at_most(1.1),
    "*, uint8 over float32": at_most(1),
    "*, 101x101 over 11x11": at_most(2),
    "*, time over the smaller's": at_most(12),
    "*, growth in scratch memory": at_most(4),  # This allows for rounding to huge pages.
    "*, * threads against one": at_least(1.5),
    "import flashpool, *": at_most(0.3),
    "resnet-stem: first call of a process, *": at_most(0.6),
    "workloads: first call, *": at_most(0.6),
    "* new sizes, compiles": at_most(8),
}

GPU_TARGETS = [
    workloads(
        setting,
        ({COPY_SHARE: at_least(80)} if setting.mode == "inference" else {SPEEDUP: at_least(2)})
        | {against(COMPILE): at_least(1)},
        {},
    )
    for setting in ON_A_GPU
]
