"""The kernels for quantiles and modes."""

import torch

from support.catalogue.statistics import MASK, POOL, entry, omitting
from support.catalogue.windows import rows
from support.problems import make_problem


def whole_planes(size, dtype):
    return make_problem("median", (1, 3, 90, size + 80), (90, size + 80), dtype=dtype)


ENTRIES = [
    entry("rank_network", MASK, "filter", rows("median", 3, 1, 1, extra=40)),
    entry("rank_interpreter", POOL, "filter", rows("median", 11, 1, 5, height=20, extra=40), torch.float16),
    entry("rank_histograms", MASK, "planes", omitting(whole_planes, (), skip_nan=True)),
]
