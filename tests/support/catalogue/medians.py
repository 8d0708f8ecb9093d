"""The median's four strategies."""

import torch

from support.catalogue.statistics import MASK, POOL, entry, omitting
from support.catalogue.windows import last, rows, volume
from support.problems import make_problem


def whole_planes(layout):
    return lambda size, dtype: make_problem(
        "median", (1, 3, 9, size + 8), (9, size + 8), dtype=dtype, layout=layout
    )


def ranks(operation, name, problem, dtype=torch.float32):
    """Its sort and its sliding are scalar."""
    return entry("median_ranks", operation, name, problem, dtype, scalar_steps=("median_ranks",))


ENTRIES = [
    entry("median_network", MASK, "filter", rows("median", 3, 1, 1, extra=2)),
    entry(
        "median_network",
        POOL,
        "strided",
        volume("median", 2, (1, 1, 2), 1),
        torch.float16,
        sizes=(3, 64, 131),
    ),
    entry("median_network", MASK, "masked", omitting(last("median", (5, 7), 3, 2, 1), (1,)), torch.float64),
    entry("median_network", MASK, "long", rows("median", (7, 4), 1, (3, 1), 2, height=14, extra=8)),
    ranks(MASK, "filter", omitting(rows("median", 11, 1, 5, height=20, extra=12), (1,), skip_nan=True)),
    ranks(POOL, "dilated", last("median", (200,), 90, 1, 80, 2, extra=1), torch.bfloat16)._replace(
        sizes=(1, 4)
    ),
    entry("median_bisection", MASK, "blocks", omitting(rows("median", 9, 9, 4, height=30, extra=8), (2,))),
    entry("median_histograms", MASK, "planes", omitting(whole_planes("default"), (), skip_nan=True)),
    entry("median_histograms", POOL, "pixels", omitting(whole_planes("channels_last"), (1,)), torch.float64),
]
