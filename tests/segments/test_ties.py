"""The gradient that tied items share, which the rewrite of `scatter_reduce` must keep."""

import math

import pytest
import torch
from support import segments
from support.marks import quick_first

from flashpool._core.reductions import Ties
from flashpool._engine import dispatch
from flashpool._torch.fronts.segments import pool_with_ties


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    "case",
    quick_first(1, [("max", True, 19), ("min", True, 3), ("max", False, 3), ("min", False, 70)]),
    ids=str,
)
@pytest.mark.parametrize("ties", [Ties.SHARED_WITH_ZERO, pytest.param(Ties.SHARED, marks=pytest.mark.slow)])
def test_shares_are_those_of_scatter_reduce(case, ties, backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    (reduce, gathers, width), generator = case, torch.Generator().manual_seed(0)
    input = torch.randint(-2, 2, (90 if gathers else 700, width), generator=generator).float()
    input[3, 0], input[5, 1], input[7, 2] = math.nan, math.inf, -math.inf
    index = segments.draw_index(generator, 700, 200, "hub")
    gather = segments.draw_index(generator, 700, 90, "hub") if gathers else None
    upstream = torch.randn(200, width, generator=generator)

    items = input.requires_grad_()[gather] if gathers else input.requires_grad_()
    # PyTorch counts what the result starts from among the ties, even where it is told to leave it out.
    start = torch.full((200, width), 0.0 if ties is Ties.SHARED_WITH_ZERO else 0.5)
    expected = start.scatter_reduce(
        0, index[:, None].expand_as(items), items, f"a{reduce}", include_self=False
    )
    with dispatch.recording() as ran:
        pooled = pool_with_ties(input, index, reduce, size=200, gather=gather, ties=ties)
        gradient = torch.autograd.grad(pooled, input, upstream)
    assert [choice.backend for choice in ran] == [backend] * 2
    torch.testing.assert_close(pooled, expected.masked_fill(expected == 0.5, 0), equal_nan=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, input, upstream), equal_nan=True)
