"""How calls are timed on a shared processor and on a GPU, and the floor that memory sets for each."""

import functools
import itertools
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import TypeAlias, TypeVar
from unittest import mock

import torch

from flashpool._bench.trial import Trial

Work: TypeAlias = Callable[[], object]
Key = TypeVar("Key")

ROUNDS = 5
TURN_SECONDS = 0.015
# A call this slow is timed in fewer rounds: its length already averages out the machine's drift.
SLOW_SECONDS, SLOW_ROUNDS = 0.05, 3
GPU_CALLS_PER_TURN = 10
GPU_CACHE_MULTIPLE = 8
GPU_LEAST_BYTES = 2**27  # keeps a kernel longer than its launch on a card with a small cache


def race(
    candidates: Mapping[Key, Work],
    device: str = "cpu",
    pause: float = 0,
    laps: int = 1,
    turn_seconds: float | None = None,
    before: Mapping[Key, Work] = {},
) -> dict[Key, float]:
    """Each candidate's best median, in seconds. They take turns, since a machine's speed drifts.

    An engine's threads spin for a while after a call, so `pause` separates one turn from the next.
    More `laps` of the rounds tell close times apart. `before` holds what to run, untimed, ahead of a
    candidate's turns.
    """
    length = TURN_SECONDS if turn_seconds is None else turn_seconds
    best = dict.fromkeys(candidates, math.inf)
    for round in range(laps * ROUNDS):
        for name, call in candidates.items():
            if round < SLOW_ROUNDS or best[name] < SLOW_SECONDS:
                time.sleep(pause)
                if name in before:
                    before[name]()
                times = _host_turn(call, length) if device == "cpu" else _cuda_turn(call)
                best[name] = min(best[name], statistics.median(times))
    return best


def _host_turn(call: Work, length: float) -> list[float]:
    times: list[float] = []
    total = 0.0
    while total < length or (len(times) < 3 and total < SLOW_SECONDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return times


def _cuda_turn(call: Work) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(GPU_CALLS_PER_TURN + 1)]
    # An untimed call fills the queue, so that launches overlap kernels as they do in a model.
    for event in events:
        call()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]


def host_floor(trial: Trial) -> Work:
    """Reads each input once and writes each fresh output once."""
    passes = [(list(map(_as_words, reads)), writes) for reads, writes in trial.traffic()]

    def touch() -> object:
        outputs = []
        for reads, writes in passes:
            for words in reads:
                words.sum()
            outputs += [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in writes]
        return outputs

    return touch


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements as floats, which PyTorch sums without converting them. A view is packed first."""
    packed = tensor.clone() if tensor.storage_offset() else tensor
    flat = packed.permute(packed.dim_order()).contiguous().view(-1)
    if tensor.dtype == torch.float64:
        return flat
    return flat.view(torch.uint8)[: tensor.nbytes // 4 * 4].view(torch.float32)


def gpu_floor(trial: Trial, device: str) -> float:
    moved = sum(tensor.nbytes for reads, writes in trial.traffic() for tensor in reads + writes)
    return moved / copy_rate(device)


@functools.cache
def copy_rate(device: str) -> float:
    """The bytes read and written in a second by a copy that is too large for the cache."""
    source = torch.zeros(bytes_beyond_cache(device) // 4, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / race({"copy": lambda: target.copy_(source)}, device)["copy"]


def bytes_beyond_cache(device: str) -> int:
    return max(
        GPU_CACHE_MULTIPLE * int(torch.cuda.get_device_properties(device).L2_cache_size), GPU_LEAST_BYTES
    )


@contextmanager
def fresh_process(**environment: str) -> Iterator[Executor]:
    """A process for what this one has already settled, such as PyTorch's instruction set."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, environment):
            process.submit(torch.set_num_threads, torch.get_num_threads()).result()
        yield process
