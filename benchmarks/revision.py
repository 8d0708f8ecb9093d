"""Times the working tree beside a git revision, in one process and on the same tensors."""

import atexit
import functools
import importlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from flashpool._bench import rows, timing
from flashpool._bench.cases import Case
from flashpool._bench.results import FLOOR, OURS
from flashpool._bench.trial import WindowTrial, seeded

ROOT = Path(__file__).resolve().parent.parent
FIRST_RELEASE = "295a464"
LAPS = 3


def git(*arguments):
    finished = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    if finished.returncode:
        raise ValueError(f"git {' '.join(arguments)} failed: {finished.stderr.strip()}")
    return finished.stdout


@functools.cache
def package_at(revision):
    """Imports flashpool as it was. It is renamed throughout, so its operators do not clash with ours."""
    commit = git("rev-parse", "--short", "--verify", f"{revision}^{{commit}}").strip()
    name, folder = f"flashpool_{commit}", tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    for path in git("ls-tree", "-r", "--name-only", commit, "src/flashpool").splitlines():
        copy = Path(folder.name, name, *PurePosixPath(path).parts[2:])
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(r"\bflashpool", name, git("show", f"{commit}:{path}")), encoding="utf-8")
    sys.path.append(folder.name)
    return importlib.import_module(name)


class Beside(NamedTuple):
    """A case whose baseline is flashpool at another revision."""

    case: Case
    revision: str

    @property
    def name(self):
        return f"{self.case.name} @{self.revision}"

    def takes(self, setting):
        return self.case.takes(setting)

    def measure(self, setting, device, peers):
        trial = WindowTrial(self.case, setting)
        expected = trial.expected()
        trial.baseline = trial.bind(getattr(package_at(self.revision), self.case.operator))
        steps = {OURS: trial.step(trial.ours), self.revision: trial.step(trial.baseline)}
        for who, step in steps.items():
            trial.check(seeded(step), expected, who)
        del expected
        row = rows.start_row(self.name, trial, self.revision)
        row.seconds = timing.race(
            steps | {FLOOR: timing.host_floor(trial)}, laps=LAPS, turn_seconds=timing.TURN_SECONDS / LAPS
        )
        return row
