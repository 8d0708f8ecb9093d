"""The sweep: seeded random calls, which look for shapes on which PyTorch is faster."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from flashpool._bench import timing
from flashpool._bench.cases import Case
from flashpool._bench.results import LAYOUTS, OURS, PYTORCH, Row, Setting
from flashpool._bench.rows import start_row
from flashpool._bench.trial import WindowTrial, seeded

CALLS = 1000
MOST_ELEMENTS, MOST_TAPS = 4e6, 3e7
FLOATS = ("float32", "float32", "float32", "float64", "float16", "bfloat16")
# The dtypes without a gradient that each family takes.
INTEGERS = {"max": ("bool", "uint8", "int8", "int16", "int32", "int64"), "avg": ("int64",)}
GLANCE_SECONDS = 0.002
CLEAR_WIN = 1.3

Drawn: TypeAlias = tuple[str, list[int], list[Any], float]
"""A family, the input's shape, the arguments, and how many windows read each element."""


class SweptCase(Case):
    """Timed beside PyTorch alone, and only briefly if it wins clearly, so that a thousand take minutes."""

    def measure(self, setting: Setting, device: str, peers: Sequence[str]) -> Row:
        if device != "cpu":
            return super().measure(setting, device, ())
        trial = WindowTrial(self, setting)
        trial.check(seeded(trial.step(trial.ours)), trial.expected(), OURS)
        row = start_row(self.name, trial)
        engines = {OURS: trial.ours, PYTORCH: trial.baseline}
        row.seconds = settle({who: trial.step(engine) for who, engine in engines.items() if engine})
        return row


def settle(steps: Mapping[str, timing.Work], before: Mapping[str, timing.Work] = {}) -> dict[str, float]:
    """Takes a glance, and unless flashpool is far ahead, throws it away and times the steps at length."""
    seconds = timing.race(steps, turn_seconds=GLANCE_SECONDS, before=before)
    if seconds.get(PYTORCH, math.inf) > CLEAR_WIN * seconds[OURS]:
        return seconds
    return timing.race(steps, laps=4, turn_seconds=2 * GLANCE_SECONDS, before=before)


def _planes(rng: random.Random, rank: int, largest: Sequence[int] = (14, 9, 6)) -> list[int]:
    """A batch, its channels, and sizes of up to two to the power that `largest` gives for the rank."""
    batch, channels = rng.choice((1, 2, 3, 8, 32)), rng.choice((1, 2, 3, 4, 8, 17, 32, 64, 100, 256))
    return [batch, channels, *(round(2 ** rng.uniform(2, largest[rank - 1])) for _ in range(rank))]


def _sliding(rng: random.Random, shape: list[int]) -> Drawn:
    sizes, family = shape[2:], rng.choices(("max", "avg", "lp"), (5, 5, 1))[0]
    kernel = [min(size, rng.choice((1, 2, 2, 3, 3, 3, 4, 5, 7, 11))) for size in sizes]
    stride = [rng.choice((1, 2, 3, taps)) for taps in kernel]
    arguments: list[Any] = [kernel, stride, [rng.choice((0, taps // 2)) for taps in kernel]]
    if family == "lp":
        arguments = [2, kernel, stride]
    if family == "max" and 2 * max(kernel) < min(sizes) and rng.random() < 0.15:
        arguments.append([2] * len(sizes))
    return family, shape, arguments, math.prod(kernel) / math.prod(stride)


def _adaptive(rng: random.Random, shape: list[int]) -> Drawn:
    outputs = [rng.choice((1, min(7, size), rng.randint(1, size))) for size in shape[2:]]
    return rng.choice(("adaptive_max", "adaptive_avg")), shape, [outputs], 1


def _either(rng: random.Random, shape: list[int]) -> Drawn:
    return _adaptive(rng, shape) if rng.random() < 0.3 else _sliding(rng, shape)


def _ordinary(rng: random.Random, rank: int) -> Drawn:
    return _either(rng, _planes(rng, rank))


def _small(rng: random.Random, rank: int) -> Drawn:
    """Calls whose time is mostly Python's."""
    return _either(rng, [rng.choice((1, 2)), rng.choice((1, 3, 16)), *_planes(rng, rank, (9, 5, 3))[2:]])


def _whole_planes(rng: random.Random, rank: int) -> Drawn:
    shape, family = _planes(rng, rank), rng.choices(("adaptive_avg", "adaptive_max", "lp"), (4, 2, 1))[0]
    return family, shape, [rng.choice((2, 4, 10)), shape[2:]] if family == "lp" else [[1] * rank], 1


def _tiny_planes(rng: random.Random, rank: int) -> Drawn:
    """The last layers of a network: planes of a few elements, and many of them."""
    planes = [rng.choice((1, 8, 64, 256)), rng.choice((256, 1000, 2048, 8192))]
    return _either(rng, planes + [rng.choice((1, 1, 2, 3)) for _ in range(rank)])


def _long_signal(rng: random.Random, rank: int) -> Drawn:
    """Audio and the like: one or two rows, with windows that overlap, touch or leave gaps."""
    kernel = rng.choice((1, 2, 3, 8, 10, 25, 64, 400, 1024))
    stride = rng.choice((kernel, kernel, max(1, 2 * kernel // 5), 1, 16))
    shape = [1, rng.choice((1, 1, 2)), round(2 ** rng.uniform(14, 21))]
    return rng.choice(("max", "avg")), shape, [[kernel], [stride]], kernel / stride


KINDS = {_ordinary: 55, _small: 10, _whole_planes: 17, _tiny_planes: 8, _long_signal: 10}


def _as_view(rng: random.Random, shape: list[int]) -> tuple[list[int], str]:
    """The shape of another tensor, and a view of it that has this shape."""
    batch, channels, *sizes = shape
    views = [
        ([batch, 2 * channels, *sizes], f"[:, :{channels}]"),
        ([batch, 2 * channels, *sizes], "[:, ::2]"),
        ([2 * batch, channels, *sizes], "[::2]"),
        ([*shape[:-1], shape[-1] + 2], "[..., 1:-1]"),
        ([*shape[:-2], shape[-1], shape[-2]], ".transpose(-2, -1)"),
        ([channels, batch, *sizes], ".transpose(0, 1)"),
        ([1, channels, *sizes], f".expand({', '.join(map(str, shape))})"),
    ]
    return rng.choice(views)


def _draw(rng: random.Random) -> tuple[SweptCase, Setting]:
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    while True:
        family, shape, arguments, overlap = kind(rng, rng.choice((1, 2, 2, 2, 3)))
        elements, least = math.prod(shape), 1 if kind is _small else 5e3
        if least <= elements <= MOST_ELEMENTS and elements * overlap <= MOST_TAPS:
            break
    operator = f"{family}_pool{len(shape) - 2}d"
    shape, view = _as_view(rng, shape) if rng.random() < 0.2 else (shape, "")
    written = tuple(tuple(each) if isinstance(each, list) else each for each in arguments)
    case = SweptCase("", operator, tuple(shape), written, view=view)
    if family in INTEGERS and rng.random() < (0.2 if family == "max" else 0.08):
        setting = Setting(rng.choice(INTEGERS[family]), rng.choice(LAYOUTS))
    else:
        setting = Setting(rng.choice(FLOATS), rng.choice(LAYOUTS), rng.choice(("inference", "training")))
    return case._replace(name=case.call), setting


def entries() -> list[tuple[SweptCase, Setting]]:
    rng = random.Random(0)
    distinct: dict[tuple[SweptCase, Setting], None] = {}
    while len(distinct) < CALLS:
        distinct[_draw(rng)] = None
    return list(distinct)
