"""The product and logsumexp are PyTorch's, over windows and segments, at zeros and infinities too."""

import math

import pytest
import torch
from support.comparing import assert_same, differentiate

import flashpool
from flashpool._engine import dispatch

INF, NAN = math.inf, math.nan
GROUPS = {
    "prod": [[2, 3, -4], [0, 3, 5], [7, 0, 0], [0, 0, 0], [1e30, 1e30, 1e-30]],
    "logsumexp": [
        [1, 2, 3],
        [-INF, 0, 1],
        [-INF] * 3,
        [INF, 0, 1],
        [1000, 1000, -1000],
        [-9e3] * 3,
        [2, NAN, 1],
    ],
}


def over_windows(rows, reduce):
    return flashpool.pool(rows.flatten(), reduce, (3,))


def over_segments(rows, reduce):
    return flashpool.segment_pool(rows.t().flatten(), torch.arange(rows.numel()) % len(rows), reduce)


@pytest.mark.parametrize("pool", [over_windows, over_segments])
@pytest.mark.parametrize("reduce", GROUPS)
def test_values_and_gradients_are_pytorchs(reduce, pool, backend):
    rows = torch.tensor(GROUPS[reduce], dtype=torch.float64)
    with dispatch.recording() as ran:
        found = differentiate(lambda x: pool(x, reduce), rows)
    assert [choice.backend for choice in ran] == [backend] * 2
    assert_same(found, differentiate(lambda x: torch.stack([getattr(row, reduce)(0) for row in x]), rows))


@pytest.mark.parametrize("pool", [over_windows, over_segments])
@pytest.mark.parametrize(("reduce", "rows"), [("prod", slice(4)), ("logsumexp", [0, 1, 4, 5])])
def test_second_derivatives_are_pytorchs(reduce, rows, pool):
    rows = torch.tensor(GROUPS[reduce], dtype=torch.float64)[rows]
    found, expected = (
        torch.func.hessian(lambda x, f=f: f(x).square().sum() + f(x).sum())(rows)
        for f in (lambda x: pool(x, reduce), lambda x: getattr(x, reduce)(1))
    )
    torch.testing.assert_close(found, expected)


def test_a_third_derivative_at_three_zeros_is_nan_and_not_a_wrong_number():
    third = torch.func.jacrev(torch.func.jacrev(torch.func.jacrev(lambda x: over_windows(x, "prod")[0])))
    assert third(torch.tensor([0.0, 0, 5]))[0, 1, 2] == 1 and third(torch.zeros(3))[0, 1, 2].isnan()


def test_a_float32_product_may_leave_its_range_on_the_way():
    assert over_windows(torch.tensor([1e30, 1e30, 1e-30]), "prod").item() == pytest.approx(1e30)


@pytest.mark.parametrize("reduce", GROUPS)
def test_the_gradient_under_a_mask_takes_the_reductions_own_kernels(reduce):
    input = torch.randn(9, requires_grad=True)
    with dispatch.recording() as ran:
        flashpool.pool(input, reduce, (3,), 1, mask=input > 0).sum().backward()
    assert [(choice.backend, choice.operation.value) for choice in ran] == [
        ("cpu", "pool"),
        ("cpu", "backward"),
    ]
