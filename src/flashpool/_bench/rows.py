"""One row of the benchmark: a trial, checked and then timed on every engine."""

import math
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch

from flashpool._bench import timing
from flashpool._bench.cases import Case
from flashpool._bench.peers import PEERS
from flashpool._bench.trial import Setting, Trial, seeded

OURS, PYTORCH, FLOOR = "flashpool", "PyTorch", "floor"
PAUSE_BETWEEN_ENGINES = 0.04


@dataclass
class Row:
    case: str
    call: str
    setting: Setting
    kernel: str
    outputs: int
    seconds: dict[str, float] = field(default_factory=dict)
    bytes_kept: dict[str, int] = field(default_factory=dict)
    excused: dict[str, str] = field(default_factory=dict)  # why an engine has no time

    def speedup(self, engine: str = PYTORCH) -> float | None:
        return self.seconds[engine] / self.seconds[OURS] if engine in self.seconds else None

    @property
    def over_floor(self) -> float:
        return self.seconds[OURS] / self.seconds[FLOOR]

    @property
    def best_peer(self) -> str:
        """The fastest of the other engines, PyTorch among them. Empty if no peer was asked."""
        if PEERS.keys().isdisjoint(self.seconds | self.excused):
            return ""
        return min(self.seconds.keys() - {OURS, FLOOR}, key=self.seconds.__getitem__, default="")


def measure(case: Case, setting: Setting, device: str = "cpu", peers: Sequence[str] = ()) -> Row:
    if device != "cpu":
        sample_bytes = math.prod(case.shape[1:]) * getattr(torch, setting.dtype).itemsize
        batch = max(case.shape[0], math.ceil(timing.bytes_beyond_cache(device) / sample_bytes))
        case = case._replace(shape=(batch, *case.shape[1:]))
    trial = Trial(case, setting, device)
    row = Row(case.name, case.call, setting, trial.kernels(), trial.forward_results[0].numel())
    pools = {OURS: trial.ours}
    if trial.pytorch:
        pools[PYTORCH] = trial.pytorch
    else:
        row.excused[PYTORCH] = "it refuses the call"
    if trial.training:
        row.bytes_kept = {engine: trial.bytes_kept(pool) for engine, pool in pools.items()}

    expected = trial.expected()
    candidates: dict[tuple[str, int], timing.Call] = {
        (name, 0): trial.step(pool) for name, pool in pools.items()
    }
    trial.check(seeded(trial.step(trial.ours)), expected, OURS)
    for name in peers:
        try:
            for way, pool in enumerate(PEERS[name].ways(trial)):
                trial.check(seeded(trial.step(pool)), expected, name)
                candidates[name, way] = trial.step(pool)
        except Exception as error:  # Each engine refuses with exceptions of its own.
            row.excused[name] = str(error).strip().partition("\n")[0] or type(error).__name__
    del expected

    if device == "cpu":
        candidates[FLOOR, 0] = timing.host_floor(trial)
    else:
        row.seconds[FLOOR] = timing.gpu_floor(trial, device)
    pause = PAUSE_BETWEEN_ENGINES if peers and device == "cpu" else 0
    for (name, _), seconds in timing.race(candidates, device, pause).items():
        row.seconds[name] = min(seconds, row.seconds.get(name, math.inf))
    return row


@contextmanager
def fresh_process(**environment: str) -> Iterator[Executor]:
    """A process for what this one has already settled, such as PyTorch's instruction set."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, environment):
            process.submit(torch.set_num_threads, torch.get_num_threads()).result()
        yield process
