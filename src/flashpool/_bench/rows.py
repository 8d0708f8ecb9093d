"""One row of the benchmark: a trial, checked and then timed on every engine."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import partial

from flashpool._bench import timing
from flashpool._bench.results import FLOOR, OURS, PYTORCH, Row
from flashpool._bench.trial import Engine, Trial, seeded
from flashpool._torch.models.reporting.steps import bytes_kept

PAUSE_BETWEEN_ENGINES = 0.04


def measure(
    name: str,
    trial: Trial,
    peers: Mapping[str, Iterable[Engine]],
    device: str = "cpu",
    baseline: str = PYTORCH,
    unchecked: Collection[str] = (),
) -> Row:
    """A peer may have several ways to do the trial. It is credited with the fastest that is right."""
    row = start_row(name, trial, baseline)
    expected = trial.expected()
    trial.check(seeded(trial.step(trial.ours)), expected, OURS)
    engines = {OURS: trial.ours} | ({baseline: trial.baseline} if trial.baseline else {})
    if trial.training:
        row.bytes_kept = {
            who: bytes_kept(partial(engine, *trial.operands)) for who, engine in engines.items()
        }
    candidates: dict[tuple[str, int], timing.Work] = {
        (who, 0): trial.step(engine) for who, engine in engines.items()
    }
    for peer, ways in peers.items():
        try:
            for way, engine in enumerate(ways):
                if peer not in unchecked:
                    trial.check(seeded(trial.step(engine)), expected, peer)
                candidates[peer, way] = trial.step(engine)
        except Exception as error:  # Each engine refuses with exceptions of its own.
            row.excused[peer] = str(error).strip().partition("\n")[0] or type(error).__name__
    del expected

    if device == "cpu":
        candidates[FLOOR, 0] = timing.host_floor(trial)
    else:
        row.seconds[FLOOR] = timing.gpu_floor(trial, device)
    pause = PAUSE_BETWEEN_ENGINES if peers and device == "cpu" else 0
    for (who, _), seconds in timing.race(candidates, device, pause).items():
        row.seconds[who] = min(seconds, row.seconds.get(who, math.inf))
    return row


def start_row(name: str, trial: Trial, baseline: str = PYTORCH) -> Row:
    """A row that has all but its times."""
    excused = {} if trial.baseline else {baseline: "it refuses the call"}
    outputs = trial.forward_results[0].numel()
    return Row(name, trial.call, trial.setting, trial.kernels(), outputs, excused=excused, baseline=baseline)
