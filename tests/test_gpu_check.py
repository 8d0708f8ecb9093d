"""scripts/gpu_check keeps every result when a kernel faults."""

import json
import os
import sys
import time
from unittest import SkipTest

import pytest
from support import workers
from support.isolation import ROOT, run_python

is_ruined = False


def job(kind):
    """As with CUDA, a fault makes every later job in its process fail."""
    global is_ruined
    is_ruined |= kind == "faults"
    if is_ruined:
        raise RuntimeError("an illegal memory access")
    if kind == "skips":
        raise SkipTest("no room")
    if kind == "crashes":
        os._exit(1)
    time.sleep(60 if kind == "hangs" else 0)
    return kind


@pytest.mark.slow
def test_a_fault_a_crash_or_a_hang_costs_only_its_own_job(monkeypatch):
    monkeypatch.setattr(job, "__module__", "test_gpu_check")
    monkeypatch.setitem(sys.modules, "test_gpu_check", sys.modules[__name__])
    kinds = ["works", "faults", "works", "skips", "crashes", "works", "hangs", "works"]
    found = [outcome for _, outcome, _ in workers.outcomes(job, kinds, 1, seconds=1)]
    assert found == [{"works": "passed", "skips": "skipped"}.get(kind, "failed") for kind in kinds]


@pytest.mark.slow
def test_the_benchmark_keeps_the_cases_around_one_that_fails(tmp_path):
    names = ["max_pool2d(1x2x16x16, 2)", "max_pool2d(1x2x16x16, 99)", "avg_pool2d(1x2x16x16, 2)"]
    script = f"import gpu_check, pathlib; gpu_check.benchmark({names}, pathlib.Path('bench.json'), 'cpu')"
    (tmp_path / "gpu_check.py").symlink_to(ROOT / "scripts" / "gpu_check")
    run_python("-c", script, folder=tmp_path)
    results = json.loads((tmp_path / "bench.json").read_text())
    assert {row["call"][:3] for row in results["rows"]} == {"max", "avg"}
    assert len(results["failures"]) == 1 and "99" in results["failures"][0]
