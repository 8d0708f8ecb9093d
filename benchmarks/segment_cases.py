"""Cases of segment pooling, and the ways in which PyTorch can compute them. Each pays for its own sort."""

import warnings
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import flashpool
from benchmarks.judging import OVER_FLOOR, Target, against, at_least, at_most
from benchmarks.kit import Lineup, contest
from benchmarks.targets import INFERENCE, TRAINING
from flashpool._bench.results import OURS
from flashpool._bench.suites import grid

SCATTER = "scatter"
FUSED = "embedding_bag", "sparse.mm", "segment_reduce"
OVER_SCATTER, OVER_FUSED = against(SCATTER), against(*FUSED)


def ours(case, reduce, input, index, gather=None):
    return flashpool.segment_pool(input, index, reduce, size=case.segments, gather=gather)


def scatter(case, reduce, input, index, gather=None):
    items, zeros = (
        input if gather is None else input.index_select(0, gather),
        input.new_zeros(case.segments, case.width),
    )
    name = {"mean": "mean", "max": "amax"}[reduce]
    return zeros.scatter_reduce_(0, index[:, None].expand_as(items), items, name, include_self=False)


def _sorted(case, index, gather):
    """Where each segment starts, and the rows in order. Rows that are in order already are not sorted."""
    offsets = F.pad(index.bincount(minlength=case.segments).cumsum(0), (1, 0))
    order = torch.arange(len(index)) if case.in_order else index.argsort()
    return offsets, order if gather is None else gather[order]


def embedding_bag(case, reduce, input, index, gather=None):
    offsets, rows = _sorted(case, index, gather)
    return F.embedding_bag(rows, input, offsets, mode=reduce, include_last_offset=True)


def sparse_product(case, reduce, input, index, gather=None):
    ones, shape = input.new_ones(len(index)), (case.segments, case.rows)
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls its sparse tensors a beta.
        matrix = torch.sparse_csr_tensor(*_sorted(case, index, gather), ones, shape, check_invariants=False)
    return torch.sparse.mm(matrix, input, reduce)


def segment_reduce(case, reduce, input, index, gather=None):
    offsets, rows = _sorted(case, index, gather)
    items = input if case.in_order else input.index_select(0, rows)
    return torch.segment_reduce(items, reduce, offsets=offsets, unsafe=True)


def _draw_numbers(count, limit, spread):
    if spread == "skewed":
        # A power law: the busiest hundredth of the numbers comes up a fifth of the time.
        return torch.randperm(limit)[(torch.rand(count, dtype=torch.float64) ** 3 * limit).long()]
    numbers = torch.randint(limit, (count,))
    return numbers.masked_fill(torch.rand(count) < 0.5, limit // 2) if spread == "hub" else numbers


class Workload(NamedTuple):
    name: str
    rows: int
    width: int
    segments: int
    edges: int | None = None  # None is no gather
    spread: str = "even"  # or "skewed", or "hub" for half of the items in one segment
    in_order: bool = False

    def draw(self, dtype=torch.float32):
        """The input, the index and any gather. No two values tie, since engines settle ties differently."""
        count = self.rows * self.width
        input = ((torch.randperm(count) - count // 2 + 0.5) / 2**20).to(dtype).view(self.rows, self.width)
        index = _draw_numbers(self.edges or self.rows, self.segments, self.spread)
        index = index.sort().values if self.in_order else index
        return [input, index, *([_draw_numbers(self.edges, self.rows, self.spread)] if self.edges else [])]

    def case(self, reduce):
        def lineup(setting):
            ways = ours, scatter, embedding_bag, sparse_product, segment_reduce
            engines = {
                name: partial(way, self, reduce)
                for name, way in zip((OURS, SCATTER, *FUSED), ways, strict=True)
            }
            # segment_reduce leaves NaN or an infinity in an empty segment, and is not made to mend that.
            return Lineup(self.draw(getattr(torch, setting.dtype)), engines, unchecked=["segment_reduce"])

        edges = f" by {self.edges:,} edges" if self.edges else ""
        spread = "" if self.spread == "even" else f", {self.spread}"
        order = ", in order" * self.in_order
        call = f"{reduce} of {self.rows:,} x {self.width}{edges} into {self.segments:,}{spread}{order}"
        return contest(f"{self.name}-{reduce}", call, lineup)


def cases(*workloads):
    return [workload.case(reduce) for workload in workloads for reduce in ("mean", "max")]


def targets(title, graphs, batches):
    """The same bounds hold for any workloads with a gather, and any without."""
    gathered, plain = cases(*graphs), cases(*batches)
    for setting, gain in ((INFERENCE, 8), (TRAINING, 15)):
        yield Target(f"{title} with a gather", grid(gathered, setting), {OVER_SCATTER: at_least(gain)})
        yield Target(f"{title} without a gather", grid(plain, setting), {OVER_FLOOR: at_most(1.5)})
        yield Target(
            title, grid(gathered + plain, setting), {OVER_FUSED: at_least(2)}, {OVER_FUSED: at_least(1)}
        )
