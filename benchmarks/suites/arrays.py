"""Jobs on NumPy arrays through the fronts, beside the usual tool and its faster peers."""

import math
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np

import flashpool
from benchmarks import array_jobs
from benchmarks.array_jobs import JOBS, Library, bottleneck, cv2, dip, numbagg, pandas, polars, scipy
from benchmarks.judging import Quantity, Target, at_least, at_most
from benchmarks.kit import Benchmark, Custom
from benchmarks.tables import table
from flashpool import moving, ndimage
from flashpool._bench import timing
from flashpool._bench.display import milliseconds
from flashpool._bench.results import OURS, Figure, Row, Setting
from flashpool._bench.trial import WrongResult
from flashpool._engine import dispatch

PEERS = {"OpenCV", "DIPlib", "bottleneck", "numbagg", "flox", "polars"}
COMPILED_ON_FIRST_CALL = {OURS, "numbagg", "flox"}
TIMED_ONCE_FROM_SECONDS = 0.5
SCRATCH_MEGABYTES = 32


@contextmanager
def threads(one):
    """polars cannot be told, but it runs its one job here on one thread."""
    numba = Library("numba")
    ways = [
        (flashpool.get_num_threads, flashpool.set_num_threads),
        (cv2.getNumThreads, cv2.setNumThreads),
        (dip.GetNumberOfThreads, dip.SetNumberOfThreads),
        (numba.get_num_threads, numba.set_num_threads),
    ]
    before = [(set_count, get_count()) for get_count, set_count in ways]
    try:
        for set_count, count in before:
            set_count(1 if one else count)
        yield
    finally:
        for set_count, count in before:
            set_count(count)


def check(job, who, found, ours, margin):
    inside = (slice(margin, -margin or None),) * np.ndim(ours)
    found, ours = np.asarray(found)[inside], np.asarray(ours)[inside]
    if found.shape != ours.shape or not np.allclose(
        found, ours, job.tolerance, job.tolerance, equal_nan=True
    ):
        raise WrongResult(f"{job.name}: {who} differs from {OURS}")


def measure(job, setting):
    operands = job.operands()
    calls = {who: partial(engine, *operands) for who, engine in job.engines.items()}
    row = Row(job.name, job.call, setting, baseline=list(calls)[1])
    with threads(setting.one_thread):
        with dispatch.recording() as ran:
            ours = calls[OURS]()
        row.kernel, row.outputs = (
            ", ".join(dict.fromkeys(f"cpu: {each.kernel}" for each in ran)),
            np.size(ours),
        )
        for who, call in calls.items():
            if who in COMPILED_ON_FIRST_CALL:
                call()
            start = time.perf_counter()
            found = call()
            row.seconds[who] = time.perf_counter() - start
            if who not in job.unchecked:
                check(job, who, found, ours, 0 if who == row.baseline else job.margin)
        quick = {who: call for who, call in calls.items() if row.seconds[who] < TIMED_ONCE_FROM_SECONDS}
        row.seconds |= timing.race(quick, pause=0 if setting.one_thread else 0.04)
    return row


def entries(one_thread):
    return [
        (Custom(job.name, partial(measure, job)), Setting(job.dtype, one_thread=one_thread)) for job in JOBS
    ]


def fastest_other(row):
    return min(row.seconds.keys() - {OURS}, key=row.seconds.get)


def has_peer(row):
    return len(row.seconds) > 2 or row.baseline in PEERS


def small_calls():
    (image,) = array_jobs.micrograph((64, 64), "uint16")
    floats, labels = image.astype(np.float32), array_jobs.blocks(image.shape, 8).astype(np.int32)
    cases = {
        "maximum_filter": (image, 3),
        "maximum_filter1d": (image, 3),
        "uniform_filter": (floats, 3),
        "uniform_filter1d": (floats, 3),
        "gaussian_filter": (floats, 1),
        "gaussian_filter1d": (floats, 1),
        "median_filter": (image, 3),
        "white_tophat": (image, None, array_jobs.ball(2, 2)),
        "binary_dilation": (image > 1000,),
        "mean": (floats, labels, np.arange(1, 65)),
        "mean of one region": (floats, labels, 3),
        "maximum": (floats, labels, np.arange(1, 65)),
    }
    for name, arguments in cases.items():
        calls = {module: partial(getattr(module, name.split()[0]), *arguments) for module in (ndimage, scipy)}
        calls[ndimage]()
        seconds = timing.race(calls)
        yield Figure(f"64x64 {name}", "time over SciPy's", seconds[ndimage] / seconds[scipy], at_most(1))


def scratch():
    """The most that a job holds beyond its result. SSIM is left out: most of it is NumPy's arithmetic."""
    for times in 1, 10:
        most = {}
        for job in [job for job in JOBS if job.name != "ssim"]:
            operands = [each.repeat(times, 0) if each.shape == job.shape else each for each in job.operands()]
            job.engines[OURS](*operands)
            most[job.name] = beyond_result(partial(job.engines[OURS], *operands))
        worst = max(most, key=most.get)
        subject = f"{times} times the size" if times > 1 else "the jobs"
        yield Figure(
            subject, "memory beyond the result, worst", most[worst], at_most(SCRATCH_MEGABYTES), " MB", worst
        )


def beyond_result(call):
    """`tracemalloc` sees arrays and the kernels' scratch memory, of which a new thread has none yet."""
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(call).result()
        return (tracemalloc.get_traced_memory()[1] - result.nbytes) / 1e6
    finally:
        tracemalloc.stop()


def accuracy():
    """Each window is worked out by itself in float64, and that is taken as exact."""
    signal = (1e4 + np.random.default_rng(0).standard_normal(1_000_000)).astype(np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(signal.astype(float), 31)
    for reduce in "sum", "mean", "var", "std", "max", "median":
        exact = np.concatenate([getattr(np, reduce)(part, -1) for part in np.array_split(windows, 20)])
        for who, found in rolled(signal, reduce).items():
            error = np.nan_to_num(abs(np.asarray(found, float)[30:] / exact - 1), nan=math.inf).max()
            yield Figure(f"rolling {reduce}", f"largest relative error of {who}", float(error), unit="")


def rolled(signal, reduce):
    name, spread = f"move_{reduce}", {"ddof": 0} if reduce in ("var", "std") else {}
    found = {
        OURS: getattr(moving, name)(signal, 31),
        "bottleneck": getattr(bottleneck, name)(signal, 31),
        "pandas": getattr(pandas.Series(signal).rolling(31), reduce)(**spread),
        "polars": getattr(polars.Series(signal), f"rolling_{reduce}")(31, **spread).to_numpy(),
    }
    if hasattr(numbagg, name):  # Its variance is always that of a sample.
        found["numbagg"] = getattr(numbagg, name)(signal, window=31) * (30 / 31) ** {
            "var": 1,
            "std": 0.5,
        }.get(reduce, 0)
    return found


def times(results):
    def cell(row, who):
        return f"{who} {milliseconds(row, who)}" if who else ""

    def peer(row):
        return min(row.seconds.keys() - {OURS, row.baseline}, key=row.seconds.get, default=None)

    lines = [
        [row.call, cell(row, row.baseline), cell(row, peer(row)), milliseconds(row, OURS)]
        for row in results.rows
        if row.setting.one_thread
    ]
    return table(["job", "usual tool", "fastest peer", OURS], lines)


def errors(results):
    found = {}
    for figure in results.figures:
        if figure.quantity.startswith("largest relative error"):
            found.setdefault(figure.subject, {})[figure.quantity.rpartition(" ")[2]] = f"{figure.value:.2g}"
    engines = list(dict.fromkeys(who for each in found.values() for who in each))
    lines = [[subject, *(each.get(who, "-") for who in engines)] for subject, each in found.items()]
    caption = "The largest relative error, in windows of 31 along a million float32 values of 10,000 ± 1."
    return f"{table(['', *engines], lines)}\n{caption}\n"


OVER_USUAL = Quantity("against the usual tool", Row.speedup)
OVER_FASTEST = Quantity("against the fastest other", lambda row: row.speedup(fastest_other(row)))

BENCHMARK = Benchmark(
    "jobs on NumPy arrays, beside SciPy, xarray, OpenCV, DIPlib, bottleneck, numbagg, flox and polars",
    entries=[*entries(True), *entries(False)],
    probes=[small_calls, scratch, accuracy],
    targets=[
        Target("arrays, 1 thread", entries(True), {OVER_USUAL: at_least(40)}, {OVER_FASTEST: at_least(1)}),
        Target(
            "arrays that have a peer, 1 thread", entries(True), {OVER_FASTEST: at_least(6)}, where=has_peer
        ),
    ],
    tables={"arrays": times, "accuracy": errors},
)
