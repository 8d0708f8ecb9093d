"""How the examples time things."""

import time


def milliseconds(*candidates, rounds=7):
    """The best time of each candidate, after a warm-up. They take turns, since a machine's speed drifts."""
    times = [[] for _ in candidates]
    for _ in range(1 + rounds):
        for candidate, taken in zip(candidates, times, strict=True):
            start = time.perf_counter()
            candidate()
            taken.append(1000 * (time.perf_counter() - start))
    return [min(taken[1:]) for taken in times]
