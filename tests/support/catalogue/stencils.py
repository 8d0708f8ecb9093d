"""The kernels for windows with a footprint or weights."""

import math

import torch

from support.catalogue.statistics import BACKWARD, MASK, POOL, entry, omitting
from support.catalogue.windows import last, rows, volume


def shaped(make, footprint=False, weights=False):
    def problem(size, dtype):
        plain = make(size, dtype)
        kernel = [axis.kernel for axis in plain.axes[-plain.rank :]]
        return plain._replace(
            footprint=tuple(tap % 5 != 3 for tap in range(math.prod(kernel))) if footprint else None,
            weights=tuple((1 + tap % 3) / 4 for tap in range(sum(kernel))) if weights else None,
        )

    return problem


MEAN = {"count_padding": False}
ENTRIES = [
    entry("chords", MASK, "winners", shaped(rows("min", 3, 2, 1), footprint=True)),
    entry("chords", POOL, "volume", shaped(volume("sum", 3, 1, 1), footprint=True, weights=True)),
    entry("chords", POOL, "masked", omitting(shaped(last("var", (5, 6), 3, 1, 1), footprint=True), (1,))),
    entry("chords", BACKWARD, "sum", shaped(rows("sum", 3, (1, 2), 1), footprint=True)),
    entry("chords", POOL, "maximum", shaped(rows("max", (3, 7), 1, (1, 3)), footprint=True)),
    entry("weighted", POOL, "volume", shaped(volume("sum", 3, 2, 1, 1), weights=True), torch.float16),
    entry(
        "weighted", POOL, "gaps", omitting(shaped(rows("mean", 3, 1, 1, **MEAN), weights=True), None, True)
    ),
    entry("weighted", BACKWARD, "sum", shaped(last("sum", (5, 6), 3, 2, 1), weights=True)),
    entry("weighted", POOL, "mean", shaped(rows("mean", (3, 5), 1, (1, 2), **MEAN), weights=True)),
]
