"""Programs on which a careless rewrite would differ from eager PyTorch, in a result or a gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.rewriting import Model, cases, draw, rules_fired
from torch import nn

SEGMENTS = "scatter_as_segments"


def rows():
    return draw(3, 2), torch.tensor([0, 0, 1])


@cases(
    1,
    gathered_rows_are_the_base=lambda h, i: (g := h[i]).index_add(0, i, g),
    zeros_are_the_rows=lambda h, i: (z := torch.zeros_like(h)).index_add(0, i, z) + h,
    base_is_transposed=lambda h, i: h.t().contiguous().t().index_add(0, i, h[i]).view(-1),
)
def test_a_scatter_with_an_unusual_base(function):
    rules_fired(function, *rows())


def test_an_augmented_product_leaves_its_operand_alone():
    def block(a, w):
        a @= w
        return a

    assert rules_fired(lambda h, w: h + block(h, w), draw(3, 2), draw(2, 2)) == []


def test_a_write_through_a_keyword_is_kept():
    def function(x):
        y = x * 2
        return F.max_pool2d(F.relu(input=y, inplace=True), 2), y + 1

    assert rules_fired(function, draw(2, 3, 4, 4)) == ["pool_on_kernel"]


@pytest.mark.parametrize("reduce", ["amax", "amin"])
def test_an_element_ties_with_the_zero_that_it_is_scattered_to(reduce):
    def function(h, i):
        return torch.zeros_like(h).scatter_reduce(0, i[:, None].expand(3, 2), h, reduce)

    h = torch.tensor([[0.0, 0], [-1, 1], [0, 2]], dtype=torch.float64)
    assert rules_fired(function, h, rows()[1]) == [SEGMENTS]


def test_autocast_does_not_widen_a_maximum_over_the_channels():
    with torch.autocast("cpu"):
        x = draw(2, 3, 4, 4, dtype=torch.bfloat16)
        assert rules_fired(lambda x: x.max(1)[0], x) == ["maximum_as_pool"]


@cases(
    1,
    padded=lambda x: (F.max_pool2d(F.pad(r := x.relu(), (1, 1, 1, 1)), 2), r),
)
def test_a_returned_intermediate_has_its_own_gradient(function):
    x = draw(2, 3, 4, 4).requires_grad_()
    found, expected = (
        torch.autograd.grad(pooled.sum(), inner)
        for pooled, inner in (torch.compile(function, backend="flashpool")(x), function(x))
    )
    torch.testing.assert_close(found, expected)


@cases(
    1,
    signal=lambda v: F.max_pool1d(F.pad(v[0], (1, 0), value=-math.inf), 2),
    image=lambda v: F.max_pool2d(F.pad(v, (2, 1, 1, 0), value=-math.inf), 3, 1),
)
def test_a_margin_wins_a_tie_at_minus_infinity(function):
    v = draw(2, 3, 5, 5)
    assert rules_fired(function, v.masked_fill(v < 1, -math.inf)) == ["pad_into_pool"]


@cases(
    1,
    hardsigmoid=lambda v: F.hardsigmoid(v).amax(2),
    relu=lambda v: v.relu().amax(2),
    leaky_relu=lambda v: F.leaky_relu(v).amax(2),
    sigmoid=lambda v: F.max_pool1d(v.sigmoid(), 3),
)
def test_the_gradients_beside_a_nan(function):
    rules_fired(function, torch.tensor([[[math.nan, 0.5, -1, math.nan]]], dtype=torch.float64))


def test_a_convolution_stays_one_while_products_are_less_precise():
    model = Model(lambda self, x: self.convolution(x).max(2)[0], convolution=nn.Conv1d(2, 6, 1))
    x = torch.randn(2, 2, 9)
    assert "convolution_as_product" in rules_fired(model, x)
    compiled = torch.compile(model, backend="flashpool")

    def operators():
        compiled(x)
        with torch.profiler.profile() as profile:
            compiled(x)
        return {event.name for event in profile.events()} & {"aten::baddbmm", "aten::convolution"}

    assert operators() == {"aten::baddbmm"}
    with torch.backends.mkldnn.flags(True, allow_tf32=None, fp32_precision="bf16"):
        assert operators() == {"aten::convolution"}
