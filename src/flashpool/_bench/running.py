"""Turns the names and flags of a command into measurements."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from flashpool._bench import machine, timing
from flashpool._bench.cases import NAMED, Case
from flashpool._bench.peers import COMPILE, PEERS
from flashpool._bench.results import USUAL_SETTINGS, Results, Row, Setting
from flashpool._bench.suites import Entry, Measurable, Suite, grid, on_any_device
from flashpool._bench.trial import WrongResult

# A process is replaced before `enable()` has seen so many shapes that it stops taking new ones.
ENTRIES_PER_PROCESS = 200


def choose(
    names: Sequence[str], choices: Mapping[str, Sequence[str]], device: str, known: Mapping[str, Suite]
) -> tuple[list[Suite], list[str]]:
    """The suites that a command asks for, and notes on those left out.

    `choices` maps fields of `Setting` to the values that take the place of a suite's own.
    """
    has_avx2 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    chosen, notes, seen = [], [], set()
    for name in dict.fromkeys(part for word in names for part in (known if word == "all" else [word])):
        suite = known.get(name) or on_any_device(
            name, grid([NAMED.get(name) or Case.parse(name)], *USUAL_SETTINGS)
        )
        entries = suite.entries if device == "cpu" else suite.gpu_entries
        if entries is None or (any(setting.avx2 for _, setting in entries) and not has_avx2):
            notes.append(f"The suite {name} is left out: it is not for this device.")
            continue
        fresh = []
        for case, setting in _varied(entries, choices):
            if (case.name, setting) not in seen:
                seen.add((case.name, setting))
                fresh.append((case, setting))
        chosen.append(Suite(suite.about, fresh, suite.probes, suite.environment, suite.losses_only))
    return chosen, notes


def _varied(entries: Sequence[Entry], choices: Mapping[str, Sequence[str]]) -> Iterator[Entry]:
    for case, setting in entries:
        for values in itertools.product(*choices.values()):
            new = setting._replace(**dict(zip(choices, values, strict=True)))  # type: ignore[arg-type]
            if case.takes(new):
                yield case, new


def run(
    suites: Sequence[Suite], notes: Sequence[str] = (), device: str = "cpu", peers: bool = False
) -> Results:
    steps = sum(len(suite.entries) + len(suite.probes) for suite in suites)
    if not steps:
        rules = "Training needs a float dtype, and indices need max or min pooling."
        raise ValueError(f"nothing to measure. {' '.join(notes) or rules}")
    results = Results(device, machine.describe(), list(notes))
    rivals = [COMPILE] if device != "cpu" else _installed_peers(results) if peers else []

    # A thread that redraws the bar would take time from the calls being measured.
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
    task = bar.add_task("", total=steps)

    @contextmanager
    def step(description: str) -> Iterator[None]:
        bar.update(task, description=escape(description), refresh=True)
        try:
            yield
        except (WrongResult, torch.OutOfMemoryError) as error:  # One failure should not lose a long run.
            results.failures.append(f"{description}: {error}")
        bar.advance(task)

    with bar:
        for suite in suites:
            rows = results.sweep if suite.losses_only else results.rows
            for first in range(0, len(suite.entries), ENTRIES_PER_PROCESS):
                apart = (
                    nullcontext() if suite.environment is None else timing.fresh_process(**suite.environment)
                )
                with apart as process:
                    for case, setting in suite.entries[first : first + ENTRIES_PER_PROCESS]:
                        with step(f"{case.name}: {setting}"):
                            job = case, setting, device, rivals
                            rows.append(
                                process.submit(_measure, *job).result() if process else _measure(*job)
                            )
            for probe in suite.probes:
                with step(suite.about):
                    results.figures += probe()

    if device != "cpu":
        rate = timing.copy_rate(device) / 1e9
        results.notes.append(f"The floor is the bytes moved at a measured copy rate of {rate:.0f} GB/s.")
    return results


def _measure(case: Measurable, setting: Setting, device: str, peers: Sequence[str]) -> Row:
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if setting.one_thread else threads)
    try:
        return case.measure(setting, device, peers)
    finally:
        torch.set_num_threads(threads)


def _installed_peers(results: Results) -> list[str]:
    missing = {name: " and ".join(peer.missing) for name, peer in PEERS.items()}
    results.notes += [
        f"{name} is left out: install {modules}." for name, modules in missing.items() if modules
    ]
    return [name for name, modules in missing.items() if not modules]
