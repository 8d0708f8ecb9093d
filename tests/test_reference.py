"""The oracle is itself checked against PyTorch, and against worked examples where PyTorch has no answer."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import reference
from support.comparing import TORCH_HAS_INFINITE_NORMS

SHAPE = (2, 3, 7, 8, 10)
CALLS = [
    ("max_pool", (3, 2, 1, 1, True, True)),
    ("max_pool", (2, 1, 1, 3, False, True)),
    ("max_pool", (2, 3, 1, 1, True, True)),
    ("avg_pool", (3, 2, 1, True, True)),
    ("avg_pool", (4, 3, 2, True, False)),
    ("lp_pool", (2, 3, 2, True)),
    ("lp_pool", (1, 2)),
    *[("lp_pool", (-math.inf, 2))] * TORCH_HAS_INFINITE_NORMS,
    ("adaptive_max_pool", (3, True)),
    ("adaptive_avg_pool", (9,)),
]


def assert_same_as_torch(name, input, *arguments):
    outcomes = []
    for module in (reference, F):
        torch.manual_seed(0)
        results = getattr(module, name)(input.requires_grad_(), *arguments)
        values, *indices = results if isinstance(results, tuple) else (results,)
        upstream = torch.arange(values.numel()).view(values.shape).to(values.dtype) % 5
        outcomes.append((values, indices, torch.autograd.grad(values, input, upstream)))
    torch.testing.assert_close(*outcomes, equal_nan=True)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("family", "arguments"), CALLS)
def test_agrees_with_torch(family, arguments, rank):
    torch.manual_seed(0)
    input = torch.randint(-2, 3, SHAPE[: rank + 2]).double()
    if "max" in family:
        input[input == -2] = -math.inf
        input[torch.rand_like(input) < 0.1] = math.nan
    assert_same_as_torch(f"{family}{rank}d", input, *arguments)


@pytest.mark.parametrize("rank", [2, 3])
def test_fractional_agrees_with_torch(rank):
    assert_same_as_torch(f"fractional_max_pool{rank}d", torch.randn(SHAPE[: rank + 2]), 2, 4, None, True)


def test_unpooling_agrees_with_torch():
    indices = torch.tensor([[[1, 4, 3, 6]]])
    assert_same_as_torch("max_unpool1d", torch.tensor([[[1.0, 2, 3, 4]]]), indices, 2)


def test_features_that_torch_lacks():
    row = torch.tensor([[3.0, 1, 4, 1, 5]])
    assert reference.max_pool1d(row, 3, 1, 2, 2).tolist() == [[4, 1, 5, 1, 5]]
    assert reference.max_pool1d(row, 2, 2, "same").tolist() == [[3, 4, 5]]
    assert reference.min_pool1d(row.byte(), 2, 2, "same_lower").tolist() == [[3, 1, 1]]
    assert reference.avg_pool1d(row, 2, 2, ((0, 1),)).tolist() == [[2, 2.5, 2.5]]
    assert reference.avg_pool1d(row, 2, 1, dilation=2).tolist() == [[3.5, 1, 4.5]]
    assert reference.max_unpool1d(row[:, :2], torch.tensor([[1, 1]]), 2).tolist() == [[0, 1, 0, 0]]
    with pytest.raises(reference.Refused):
        reference.max_pool1d(row[:, :2], 2, 1, 1, 3)
