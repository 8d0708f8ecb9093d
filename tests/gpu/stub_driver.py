"""Runs Triton's real compiler and launcher on CPU tensors, against a driver that computes nothing.

As a script it times whole calls on the host, beside a plain Triton launch:
`PYTHONPATH=src:tests python tests/gpu/stub_driver.py`. The times leave out the driver's own, and the switch
of device that a machine with several GPUs needs.
"""

import ctypes
import os
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from support.isolation import ROOT
from triton.backends.nvidia import driver as nvidia

import flashpool
from flashpool._bench.cases import WORKLOADS
from flashpool._bench.timing import race
from flashpool._engine import dispatch
from flashpool._torch import gpu
from flashpool._torch.gpu import launch, planner


class Record(NamedTuple):
    """How many launches there have been, and what the driver was given for the last."""

    launches: int
    programs: int
    function: int
    pointers: list[int]


@contextmanager
def stub_driver():
    """Yields a function that returns the `Record`. Triton must not be interpreting."""
    # Triton builds its own side again for each new folder, so this one is kept.
    folder, source = str(ROOT / "build" / "stub-driver"), Path(__file__).with_suffix(".c")
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        path = Path(draft, "libcuda.so.1")
        flags = ["-shared", "-fPIC", "-O2", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"]
        subprocess.run(["cc", *flags, source, "-o", path], check=True)
        library = ctypes.CDLL(str(path))
        path.replace(Path(folder, path.name))

    def record():
        numbers = (ctypes.c_uint64.in_dll(library, name).value for name in Record._fields[:3])
        return Record(*numbers, list((ctypes.c_uint64 * 2).in_dll(library, "parameters")))

    with (
        mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=folder, FLASHPOOL_BACKEND="triton"),
        mock.patch.object(gpu, "plan", planner.plan),
        mock.patch.dict(launch.LANES_FACTOR, cpu=1),
    ):
        driver = nvidia.CudaDriver()
        driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        dispatch.forget()
        yield record


@triton.jit
def add(left, right, result, count, lanes: tl.constexpr):
    offsets = tl.program_id(0) * lanes + tl.arange(0, lanes)
    live = offsets < count
    tl.store(result + offsets, tl.load(left + offsets, live) + tl.load(right + offsets, live), live)


def main():
    vector = torch.zeros(1024)
    calls = {"a plain Triton launch": lambda: add[(1,)](vector, vector, vector, 1024, lanes=1024)}
    for name, case in WORKLOADS.items():
        # Sizes do not change the host's work, and a large result would time the CPU's allocator.
        input = torch.empty(1, 2, *(min(size, 128) for size in case.shape[2:]))
        calls[name] = partial(getattr(flashpool, case.operator), input, *case.arguments)
    with stub_driver() as record:
        counts = {}
        for name, call in calls.items():
            before = record().launches
            call()
            counts[name] = record().launches - before
        seconds = race(calls, laps=10)
    for name, time in seconds.items():
        ratio = time / seconds["a plain Triton launch"]
        print(f"{name:<24}{counts[name]} launch(es) {time * 1e6:6.1f} us {ratio:5.2f}x")


if __name__ == "__main__":
    main()
