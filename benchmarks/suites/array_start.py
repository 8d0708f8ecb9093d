"""What a process that holds only NumPy arrays pays to import flashpool and make its first call."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile

import flashpool
from benchmarks.judging import at_most
from benchmarks.kit import Benchmark
from benchmarks.tables import figures
from flashpool._bench.results import Figure

PROCESSES = 7
CALLS = {
    "3x3 median": "flashpool.pool(rows, 'median', (3, 3))",
    "mean of segments": "flashpool.segment_pool(rows, numpy.arange(512) % 10)",
}
# The peak that `getrusage` gives would be this process's, which a child inherits.
SCRIPT = """
import time
start = time.perf_counter()
import numpy, flashpool
rows = numpy.ones((512, 512), numpy.float32)
{call}
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def import_and_first_call():
    # pip compiles the bytecode of what it installs. A checkout may have none, and would compile it each time.
    compileall.compile_dir(flashpool.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as cache:
        for name, call in CALLS.items():
            command, environment = (
                [sys.executable, "-c", SCRIPT.format(call=call)],
                {"FLASHPOOL_CACHE": cache},
            )
            _, *warm = (
                map(float, subprocess.check_output(command, env=os.environ | environment).split())
                for _ in range(1 + PROCESSES)
            )
            seconds, kilobytes = map(statistics.median, zip(*warm, strict=True))
            yield Figure(name, "import, with NumPy's, and first call", seconds, at_most(0.6), " s")
            yield Figure(name, "peak memory", kilobytes * 1024 / 1e6, at_most(150), " MB")


BENCHMARK = Benchmark(
    "the import and the first call on a NumPy array, with the kernel on disk",
    probes=[import_and_first_call],
    tables={"array-start": figures},
)
