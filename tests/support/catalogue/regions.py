"""The kernels for regions. The size is the number of channels, and the width of the map follows it."""

import torch

from flashpool._core.regions import RegionOperation
from support.catalogue.entry import Entry
from support.regions import RegionOracle, make_problem

KERNELS = {RegionOperation.BACKWARD: "regions_backward", RegionOperation.TAKE: "take_winners"}


def entry(operation, name, reduce, depth, bins, dtype=torch.float32, sizes=(3, 17, 69), **options):
    def problem(channels, dtype):
        shape = (2, channels, *depth, 2 + channels % 23)
        return make_problem(reduce, shape, 6, bins, dtype, **options)

    kernel = KERNELS.get(operation, "regions")
    scalar = ("sort_boxes", "take_winners")
    return Entry(f"sort_boxes+{kernel}", operation, name, problem, dtype, RegionOracle, sizes, scalar)


POOL, BACKWARD = RegionOperation.POOL, RegionOperation.BACKWARD
ENTRIES = [
    entry(POOL, "mean", "mean", (7,), (3, 6)),
    entry(POOL, "mean-channels-last", "mean", (7,), (2, 3), ratio=0, channels_last=True),
    entry(POOL, "mean-volume", "mean", (3, 4), (2, 1, 3), torch.bfloat16, sizes=(5, 33), ratio=0),
    entry(BACKWARD, "mean", "mean", (7,), (3, 6)),
    entry(BACKWARD, "mean-channels-last", "mean", (7,), (1, 3), ratio=0, channels_last=True),
    entry(BACKWARD, "mean-signal", "mean", (), (70,), torch.float16, sizes=(5, 33)),
    entry(RegionOperation.POOL_WITH_WINNERS, "max", "max", (7,), (3, 6), sizes=(3, 69)),
    entry(BACKWARD, "max", "max", (7,), (3, 2), sizes=(3, 69)),
    entry(RegionOperation.TAKE, "max", "max", (7,), (3, 2), sizes=(5,), channels_last=True),
]
