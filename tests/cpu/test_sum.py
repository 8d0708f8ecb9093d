"""The sum, under every strategy that takes a mean. The oracle is the mean with a divisor of 1."""

import pytest
import torch
from support.catalogue.entry import forced_plan
from support.catalogue.windows import ENTRIES
from support.contract import check

from flashpool._core.call import Call
from flashpool._core.contract import Declined
from flashpool._core.geometry import Kind
from flashpool._core.reductions import Mean, Sum
from flashpool._core.windows.groups import Windows
from flashpool._core.windows.operations import Operation
from flashpool._engine import dispatch
from flashpool._torch import decompositions as aten
from flashpool._torch import gpu
from flashpool._torch.operators import apply

MEANS = [entry for entry in ENTRIES if entry.problem(20, entry.dtype).reduction.name == "mean"]


@pytest.mark.parametrize("entry", MEANS, ids=str)
def test_a_strategy_takes_the_sum(entry, tuned):
    mean = entry.problem(20, entry.dtype)._replace(reduction=Mean(divisor=1))
    total = mean._replace(reduction=Sum())
    plan = forced_plan(entry.kernel, entry.operation, total)
    check(plan, entry.operation, mean, special=True)
    if all(axis.kind is Kind.SLIDING for axis in mean.axes):
        check(aten.plan(entry.operation, total), entry.operation, mean, ulps=1)


def test_the_sum_has_derivatives_of_second_order():
    call = Call("sum", Windows(Kind.SLIDING, (7,), (3,), (2,), (1, 1), (1,)), Sum())
    input = torch.randn(2, 7, dtype=torch.float64, requires_grad=True)
    with dispatch.recording() as ran:
        assert torch.autograd.gradgradcheck(
            lambda x: apply(Operation.POOL, call, x).square(), input, check_fwd_over_rev=True
        )
    assert {choice.backend for choice in ran} == {"cpu"}


def test_triton_declines_a_reduction_that_it_does_not_know():
    problem = MEANS[0].problem(20, torch.float32)
    problem = problem._replace(reduction=Sum(), device=torch.device("cuda"))
    with pytest.raises(Declined, match="reduction sum"):
        gpu.plan(Operation.POOL, problem)
