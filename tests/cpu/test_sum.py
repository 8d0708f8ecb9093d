"""The sum, under every strategy that takes a mean. The oracle is the mean with a divisor of 1."""

import pytest
import torch
from support.catalogue.windows import ENTRIES
from support.contract import check

from flashpool._backends import aten, cpu, gpu
from flashpool._core.contract import Declined
from flashpool._core.geometry import Kind
from flashpool._core.operations import Operation
from flashpool._core.pooling import Pooling
from flashpool._core.reductions import Reduction
from flashpool._runtime import dispatch
from flashpool._runtime.operators import apply

MEANS = [entry for entry in ENTRIES if entry.problem(20, entry.dtype).reduction is Reduction.MEAN]


@pytest.mark.parametrize("entry", MEANS, ids=str)
def test_a_strategy_takes_the_sum(entry, tuned):
    mean = entry.problem(20, entry.dtype)._replace(divisor=1)
    total = mean._replace(reduction=Reduction.SUM, divisor=None)
    plan = cpu.plan(entry.operation, total)
    assert plan.kernel == entry.kernel
    check(plan, entry.operation, mean, special=True)
    if all(axis.kind is Kind.SLIDING for axis in mean.axes):
        check(aten.plan(entry.operation, total), entry.operation, mean, ulps=1)


def test_the_sum_has_derivatives_of_second_order():
    pooling = Pooling("sum", Reduction.SUM, Kind.SLIDING, (3,), (2,), (1, 1), (1,), sizes=(7,))
    input = torch.randn(2, 7, dtype=torch.float64, requires_grad=True)
    with dispatch.recording() as ran:
        assert torch.autograd.gradgradcheck(
            lambda x: apply(Operation.POOL, pooling, x).square(), input, check_fwd_over_rev=True
        )
    assert {choice.backend for choice in ran} == {"cpu"}


def test_a_back_end_declines_a_reduction_that_it_does_not_know():
    problem = MEANS[0].problem(20, torch.float32)
    problem = problem._replace(reduction=Reduction.SUM, device=torch.device("cuda"))
    with pytest.raises(Declined, match="reduction sum"):
        gpu.plan(Operation.POOL, problem)
