"""The kernels for segments. The size is the width of a row."""

import torch

from flashpool._core.dtypes import DType
from flashpool._core.reductions import BY_NAME
from flashpool._core.segments.operations import SegmentOperation
from flashpool._core.segments.problem import SegmentProblem
from flashpool._torch.tensors import DTYPES
from support.catalogue.entry import Entry
from support.segments import SegmentOracle

POOL, SELECT, BACKWARD, DOT, SORT, _ = SegmentOperation
SORTED = "tally+scan+place+lists+finish"
SCALAR_STEPS = "check_offsets", "expand", "tally", "scan", "place", "tables", "merge"
GATHER, OFFSETS = {"gather_dtype": DType.int64}, {"index_dtype": None, "offsets_dtype": DType.int32}


def entry(kernel, operation, reduce, sizes, dtype=torch.float32, **options):
    def problem(width, dtype):
        # The counts are round, so that the temporaries have no slack to hide a stray access in.
        rows = 40 if "gather_dtype" in options else 448
        return SegmentProblem(
            BY_NAME[reduce](empty=0.0), rows, 448, 14, (width,), DTYPES[dtype], torch.device("cpu"), **options
        )

    return Entry(kernel, operation, f"segment-{reduce}", problem, dtype, SegmentOracle, sizes, SCALAR_STEPS)


ENTRIES = [
    entry(SORTED, POOL, "mean", (19, 150), **GATHER),
    entry(SORTED, SELECT, "max", (19,), **GATHER),
    entry(SORTED, BACKWARD, "max", (19,), **GATHER),
    entry("check_offsets+lists+finish", POOL, "sum", (3, 19), torch.bfloat16, **OFFSETS),
    entry("tally+scan+place", SORT, "sum", (1,), **GATHER),
    entry("tables+merge", SELECT, "min", (3,)),
    entry("tally+scan+tables+merge", BACKWARD, "mean", (1,), **GATHER),
    entry(f"{SORTED}+singles", BACKWARD, "std", (19,)),
    entry("check_offsets+expand+dot", DOT, "mean", (3, 19), weighted=True, **GATHER, **OFFSETS),
]
