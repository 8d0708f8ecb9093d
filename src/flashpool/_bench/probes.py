"""Measurements that compare flashpool with itself, or that are not about the time of a warm call."""

import random
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import flashpool
from flashpool._bench.cases import WORKLOADS, Case
from flashpool._bench.results import OURS, USUAL_SETTINGS, Figure, Setting
from flashpool._bench.timing import fresh_process, race
from flashpool._bench.trial import Engine, Step, WindowTrial

STEM = WORKLOADS["resnet-stem"]
# From this batch on, the stem's output is past the 32 MB up to which glibc reuses freed memory.
UNCACHED_BATCH = 48
NEW_SIZES = 300


def checked(case: Case, setting: Setting, reference: Engine | None = None) -> Step:
    """flashpool's step. Only its last sample is checked, since some of these batches fill gigabytes."""
    trial, last = WindowTrial(case, setting), slice(-1, None)
    step = trial.step(trial.ours)
    trial.check([result[last] for result in step()], trial.expected(reference, last), OURS)
    return step


def time_over(step: Callable[[], object], baseline: Callable[[], object]) -> float:
    seconds = race({"step": step, "baseline": baseline}, laps=4)
    return seconds["step"] / seconds["baseline"]


def window_size() -> Iterator[Figure]:
    def square(operator: str, side: int, setting: Setting) -> Step:
        def one_axis_at_a_time(input: torch.Tensor) -> torch.Tensor:
            pool = getattr(F, operator)
            return pool(pool(input, (1, side), 1, (0, side // 2)), (side, 1), 1, (side // 2, 0))  # type: ignore[no-any-return]

        case = Case.parse(f"{operator}(1x1x1024x1024, {side}, 1, {side // 2})")
        return checked(case, setting, one_axis_at_a_time)

    for operator in ("max_pool2d", "avg_pool2d"):
        for setting in (Setting(), Setting(mode="training")):
            ratio = time_over(square(operator, 101, setting), square(operator, 11, setting))
            yield Figure(f"{operator} of 1024x1024: {setting.mode}", "101x101 over 11x11", ratio)


def scaling() -> Iterator[Figure]:
    batches = UNCACHED_BATCH, 10 * UNCACHED_BATCH
    small, large = (checked(STEM._replace(shape=(batch, *STEM.shape[1:])), Setting()) for batch in batches)
    subject = f"resnet-stem: batch {batches[1]} and batch {batches[0]}"
    yield Figure(subject, "time over the smaller's", time_over(large, small))
    if sys.platform == "linux":
        growth = max(scratch_bytes(large) - scratch_bytes(small), 0)
        yield Figure(subject, "growth in scratch memory", growth / 1e6, unit=" MB")


def scratch_bytes(step: Step) -> int:
    """How far a call raises resident memory, beyond its results."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to what is resident now
    before = peak()
    results = step()
    return max(peak() - before - sum(result.nbytes for result in results), 0)


def thread_use() -> Iterator[Figure]:
    threads = torch.get_num_threads()

    def on(count: int, step: Step) -> Callable[[], object]:
        def call() -> None:
            torch.set_num_threads(count)
            step()
            torch.set_num_threads(threads)

        return call

    # These windows are bound by arithmetic. One thread can use most of a small machine's memory bandwidth.
    calls = "max_pool2d(1x1x1024x1024, 7, 1, 3)", "max_pool2d(2048x8x8x8, 3, 1, 1)"
    for call in calls if threads > 1 else ():
        for setting in (Setting(), Setting(mode="training")):
            step = checked(Case.parse(call), setting)
            speedup = time_over(on(1, step), on(threads, step))
            yield Figure(f"{call}: {setting.mode}", f"{threads} threads against one", speedup)


def first_calls() -> Iterator[Figure]:
    script = "import time, torch; t = time.perf_counter(); import flashpool; print(time.perf_counter() - t)"
    seconds = min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(2))
    yield Figure("import flashpool", "time after torch", seconds, unit=" s")
    with fresh_process(FLASHPOOL_CACHE="off") as process:
        times = process.submit(time_first_calls).result()
        compiles = process.submit(count_compiles).result()
    worst = max(times, key=times.__getitem__)
    yield Figure("resnet-stem: first call of a process", "time", times[STEM.name], unit=" s")
    yield Figure("workloads: first call", "time, worst", times[worst], unit=" s", worst=worst)
    yield Figure(f"one window on {NEW_SIZES} new sizes", "compiles", compiles, unit="")


def time_first_calls() -> dict[str, float]:
    times = {}
    for case in WORKLOADS.values():
        input, start = torch.randn(case.shape), time.perf_counter()
        getattr(flashpool, case.operator)(input, *case.arguments)
        times[case.name] = time.perf_counter() - start
    return times


def count_compiles() -> int:
    from flashpool._jit import launch

    rng = random.Random(0)
    with mock.patch.object(launch, "Code", wraps=launch.Code) as compiled:  # type: ignore[attr-defined]
        for _ in range(NEW_SIZES):
            input = torch.zeros(rng.randint(1, 4), 16, rng.randint(4, 300), rng.randint(4, 300))
            flashpool.max_pool2d(input, 5, 2, 2)
    return compiled.call_count


def added_features() -> Iterator[Figure]:
    variants = {
        'padding="same"': STEM._replace(arguments=(3, 2, "same")),
        "min_pool2d": STEM._replace(operator="min_pool2d"),
    }
    for setting in USUAL_SETTINGS:
        plain, subject = checked(STEM, setting), f"resnet-stem: {setting}"
        for name, case in variants.items():
            yield Figure(subject, f"{name} over plain", time_over(checked(case, setting), plain))
        if setting.mode == "inference":
            narrow = checked(STEM, setting._replace(dtype="uint8"))
            yield Figure(subject, "uint8 over float32", time_over(narrow, plain))
