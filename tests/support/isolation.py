"""Runs a test in a new interpreter, for what a process can do only once or may not survive."""

import functools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HANG_SECONDS = 300


def run_python(*arguments, folder=ROOT, **environment):
    """Returns what the interpreter printed, and fails the test unless it exits cleanly."""
    paths = os.pathsep.join(str(ROOT / name) for name in ("src", "tests", "."))
    finished = subprocess.run(
        [sys.executable, "-X", "faulthandler", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths, "OMP_WAIT_POLICY": "passive"} | environment,
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert finished.returncode == 0, f"exit {finished.returncode}\n{finished.stdout}\n{finished.stderr}"
    return finished.stdout


def isolated(**environment):
    """Decorates a test whose parameters are literals. It counts as slow, as it imports torch anew."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**parameters):
            found = f"runpy.run_path({test.__code__.co_filename!r})[{test.__name__!r}].__wrapped__"
            run_python("-c", f"import runpy; {found}(**{parameters!r})", **environment)

        launch.is_slow = True
        return launch

    return decorate
