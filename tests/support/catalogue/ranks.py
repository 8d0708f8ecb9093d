"""The kernels for quantiles and modes."""

import torch

from support.catalogue.statistics import MASK, POOL, Composed, entry, omitting
from support.catalogue.windows import last, rows, volume
from support.problems import make_problem

FEW = 1, 17, 70


def whole_planes(size, dtype):
    return make_problem("median", (1, 3, 9, size + 8), (9, size + 8), dtype=dtype)


class OfIntegers(Composed):
    def _draw(self, slot):
        return torch.randint(-128, 128, slot.shape, generator=self.generator).double()


def scalar(kernel, *arguments):
    """A sorted box is walked one element at a time."""
    return entry(kernel, *arguments, sizes=FEW, scalar_steps=(kernel,))


ENTRIES = [
    entry("rank_network", POOL, "strided", volume("mode", 2, (1, 1, 2), 1), torch.float16, sizes=(3, 131)),
    entry("rank_network", MASK, "masked", omitting(last("median", (5, 7), 3, 2, 1), (1,)), torch.float64),
    entry("rank_network", MASK, "long", rows("median", (7, 4), 1, (3, 1), 2, height=14, extra=70), sizes=FEW),
    entry("rank_network", MASK, "filter", rows("median", 3, 1, 1, extra=70)),
    entry("rank_interpreter", POOL, "pixels", last("quantile", (9, 8), 4, 1, 2, extra=40, q=0.25), sizes=FEW),
    entry("rank_interpreter", MASK, "filter", omitting(rows("median", 5, 1, 2, extra=4), (1,)), sizes=FEW),
    entry("rank_bisection", MASK, "blocks", omitting(rows("median", 9, 9, 4, height=30, extra=8), (2,))),
    entry("rank_columns", POOL, "filter", rows("median", 5, 1, 2, extra=4), torch.int8, sizes=FEW)._replace(
        oracle=OfIntegers
    ),
    scalar("rank_pivots", MASK, "filter", omitting(rows("median", 7, 1, 3, height=12, extra=6), (1,), True)),
    scalar("rank_tallies", MASK, "dilated", rows("mode", (1, 20), 1, (0, 9), (1, 2), height=2, extra=60)),
    entry("rank_histograms", MASK, "planes", omitting(whole_planes, (), skip_nan=True)),
]
