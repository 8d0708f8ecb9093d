"""The kernels for the windows of the functions that PyTorch has too."""

import torch

from flashpool._core.windows.operations import Operation
from support.catalogue.entry import Entry
from support.problems import make_problem

POOL, MASK, BACKWARD = Operation.POOL, Operation.POOL_WITH_WINNERS, Operation.BACKWARD


def rows(reduction, *window, height=5, extra=0, **options):
    return lambda size, dtype: make_problem(
        reduction, (1, 2, height, size + extra), *window, dtype=dtype, **options
    )


def last(reduction, sizes, *window, extra=3, **options):
    options["layout"] = "channels_last"
    return lambda size, dtype: make_problem(
        reduction, (2, size + extra, *sizes), *window, dtype=dtype, **options
    )


def volume(reduction, *window, **options):
    return lambda size, dtype: make_problem(
        reduction, (1, 2, 4, 3, size + 2), *window, dtype=dtype, **options
    )


def cube(reduction, *window, **options):
    return lambda size, dtype: make_problem(
        reduction, (1, 1, 11, 3, size + 130), *window, dtype=dtype, **options
    )


def stack(reduction, *window, **options):
    def problem(size, dtype):
        return make_problem(reduction, (1, 64 + size, 5, 7 + size % 7 * 3), *window, dtype=dtype, **options)

    return problem


def long_runs(reduction, scale=1, planes=17):
    return lambda size, dtype: make_problem(
        reduction, (1, planes, scale * (size + 64)), outputs=1, dtype=dtype
    )


def signal(reduction, *window, scale=8, shortest=1100, channels=1, **options):
    return lambda size, dtype: make_problem(
        reduction, (1, channels, scale * size + shortest), *window, dtype=dtype, **options
    )


def picture(reduction, *window, height=5, **options):
    return lambda size, dtype: make_problem(
        reduction, (1, 3, height, size + 50), *window, dtype=dtype, layout="channels_last", **options
    )


def colours(reduction, channels):
    return lambda size, dtype: make_problem(
        reduction, (2, channels, 3, size + 200), outputs=1, dtype=dtype, layout="channels_last"
    )


STEM, FRACTIONAL = rows("max", 3, 2, 1), rows("max", 2, outputs=(3, 2), extra=3)
LARGE_WINDOW = rows("max", 17, (1, 2), 8, height=20)
PLANAR = {"result_layout": "default"}

ENTRIES = [
    Entry("direct", POOL, "stem", STEM),
    Entry("direct", POOL, "bytes", rows("min", 3, 1, 1), torch.uint8),
    Entry("direct", POOL, "keys", STEM, torch.bfloat16),
    Entry("direct", POOL, "mean", rows("mean", 3, 1, 1, count_padding=False), torch.float16),
    Entry("direct", POOL, "norm", rows("norm", 2, 3, 0, 1, True, extra=2)),
    Entry("direct", MASK, "stem", STEM),
    Entry("direct", MASK, "volume", volume("min", 2, (2, 1, 1), 1, (1, 1, 2)), torch.float64),
    Entry("direct_backward", BACKWARD, "stem", STEM),
    Entry("direct_backward", BACKWARD, "volume", volume("max", 2, (1, 2, 3), 1), torch.bfloat16),
    Entry("direct_backward", BACKWARD, "mean", rows("mean", 3, 1, 1, count_padding=False)),
    Entry("direct+direct_backward", BACKWARD, "norm", rows("norm", 2, 2, extra=3), torch.float64),
    Entry("separable", POOL, "adaptive", rows("mean", outputs=(9, 7), height=11, extra=7)),
    Entry("separable", POOL, "bytes", LARGE_WINDOW, torch.int8),
    Entry("separable", MASK, "scanned", LARGE_WINDOW),
    Entry(
        "separable",
        MASK,
        "colours",
        lambda size, dtype: make_problem("max", (1, 3, 32, size), 3, 2, 1, layout="channels_last"),
    ),
    Entry("separable", BACKWARD, "scanned", rows("mean", 9, (1, 2), 4, height=12), torch.bfloat16),
    Entry("separable", POOL, "blocked", rows("mean", (3, 71), (1, 2), (1, 35), height=9, extra=110)),
    Entry("separable", BACKWARD, "adaptive", rows("mean", outputs=(2, 3), height=11, extra=3)),
    Entry("channels", POOL, "stem", last("max", (5, 7), 3, 2, 1)),
    Entry("channels", POOL, "planar", last("mean", (3, 4, 37), 2, 2, **PLANAR), torch.float16),
    Entry("channels", MASK, "adaptive", last("max", (5, 7), outputs=(2, 3))),
    Entry("channels", BACKWARD, "stem", last("max", (5, 9), 3, 2, 1)),
    Entry("channels", BACKWARD, "dilated", last("mean", (7, 9), 2, 2, 1, 3)),
    Entry("channels", POOL, "rolling", last("max", (4, 9), 3, 1, 1)),
    Entry("channels", BACKWARD, "level", last("mean", (5, 23), outputs=(2, 4))),
    Entry("channels+channels", POOL, "one_image", last("mean", (40, 41), outputs=1, extra=100), sizes=(1,)),
    Entry("separable_channels", POOL, "planar", last("mean", (9, 6), 5, 1, 2, **PLANAR)),
    Entry("separable_channels", MASK, "scanned", last("max", (7, 9), (5, 9), 1, (2, 4))),
    Entry("separable_channels", BACKWARD, "scanned", last("mean", (7, 8), 5, 1, 2)),
    Entry("planes", POOL, "adaptive", stack("mean", outputs=(2, 3))),
    Entry("planes", MASK, "scanned", stack("max", 9, (1, 2), 4), torch.bfloat16),
    Entry("planes", BACKWARD, "adaptive", stack("mean", outputs=(2, 3))),
    Entry("contiguous_reduce", POOL, "mean", long_runs("mean")),
    Entry("contiguous_reduce", POOL, "bytes", long_runs("max", 3), torch.uint8),
    Entry("contiguous_reduce", MASK, "long", long_runs("max", 5)),
    Entry(
        "contiguous_reduce+contiguous_reduce",
        MASK,
        "one_plane",
        lambda size, dtype: make_problem("max", (1, 1, 2**21 + size), outputs=1),
        sizes=(1,),
    ),
    Entry("broadcast", BACKWARD, "mean", rows("mean", outputs=1, extra=2)),
    Entry("fractional", POOL, "default", FRACTIONAL, torch.float16),
    Entry("fractional", MASK, "planar", last("max", (5, 6), 2, outputs=(3, 4), **PLANAR)),
    Entry("doubling", POOL, "bytes", rows("min", 9, 1, 4, height=20), torch.int8),
    Entry("doubling", POOL, "rows", rows("mean", (1, 9), 1, (0, 3), extra=3, count_padding=False)),
    Entry("doubling", MASK, "tall", rows("max", (37, 8), 1, (18, 3), height=45, extra=2), torch.float16),
    Entry("doubling", BACKWARD, "mean", rows("mean", 9, 1, 4, height=12), torch.bfloat16),
    Entry("cascade", POOL, "colours", picture("mean", (3, 31), 1, (1, 15), count_padding=False)),
    Entry("cascade", MASK, "colours", picture("max", 17, 1, 8, height=20), torch.float16),
    Entry("cascade", MASK, "channels", last("max", (7, 8), 5, 1, 2, extra=16)),
    Entry("cascade", BACKWARD, "colours", picture("mean", (1, 13), 1, (0, 2), count_padding=False)),
    Entry("depth_scan", POOL, "mean", cube("mean", (5, 1, 3), 1, (2, 0, 1), count_padding=False)),
    Entry("depth_scan", BACKWARD, "mean", cube("mean", (6, 2, 2), (1, 1, 2), (3, 0, 0)), torch.bfloat16),
    Entry("hops", POOL, "mean", rows("mean", (2, 3), (1, 25), (1, 0), extra=420, count_padding=False)),
    Entry("hops", MASK, "gaps", signal("max", 2, 16, 0, 3)),
    Entry("channels", MASK, "stretches", last("max", (9, 11), outputs=1, extra=150)),
    Entry("streaks", BACKWARD, "colours", picture("max", 2, 2)),
    Entry("signals", POOL, "mean", signal("mean", 11, 5, 3, ceil_mode=True)),
    Entry("signals", MASK, "stereo", signal("max", 9, 2, 4, channels=2, layout="channels_last")),
    Entry("signals", BACKWARD, "mean", signal("mean", 25, 6, 3, count_padding=False), torch.float16),
    Entry("scans", POOL, "mean", signal("mean", 300, 1, 100, channels=2, count_padding=False)),
    Entry("rolling", POOL, "mean", signal("mean", 40, 1, 17, channels=20, count_padding=False)),
    Entry("scans", MASK, "long", signal("max", 129, 1, 64)),
    Entry("scans", BACKWARD, "mean", signal("mean", 300, 1, 7), torch.float64),
    Entry("gather", MASK, "gaps", signal("max", 2, 16, 1)),
    Entry("gather", BACKWARD, "adaptive", signal("mean", outputs=701, scale=1, shortest=1403)),
    Entry("plateaus", BACKWARD, "mean", signal("mean", 100, 41, 9)),
    Entry("contiguous_reduce", POOL, "colours", colours("mean", 3)),
    Entry("contiguous_reduce", MASK, "pairs", colours("max", 2), torch.float16),
    Entry("channels", POOL, "long", last("mean", (9, 31), outputs=1, extra=8)),
    Entry("channels", MASK, "single", last("max", (1, 1), 1)),
    Entry("scatter", BACKWARD, "crowded", rows("max", (1, 17), 1, (0, 8))),
    Entry("streaks", BACKWARD, "taps", rows("max", 5, 1, 2, height=9, extra=8)),
    Entry("streaks", BACKWARD, "indices", rows("max", 17, 1, 8, height=20, extra=8), torch.bfloat16),
    Entry("scatter", BACKWARD, "staged", rows("max", outputs=(2, 3), extra=3), torch.bfloat16),
    Entry("scatter", BACKWARD, "fractional", FRACTIONAL),
    Entry("unpool", Operation.UNPOOL, "default", STEM),
    Entry("unpool", Operation.UNPOOL, "planar", last("max", (4, 5), 2, **PLANAR), torch.int16),
    Entry("locate", Operation.LOCATE, "stem", STEM),
    Entry("locate", Operation.LOCATE, "planar", last("max", (5, 7), outputs=(2, 3), **PLANAR)),
    Entry("check_mask", Operation.CHECK_WINNERS, "stem", STEM),
    Entry("encode", Operation.ENCODE, "stem", STEM),
    Entry("take", Operation.TAKE, "planar", last("max", (4, 5), 2, **PLANAR)),
    Entry("take", Operation.TAKE, "stem", STEM, torch.float64),
]
