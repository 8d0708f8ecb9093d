"""Programs on which a careless rewrite would differ from eager PyTorch, in a result or a gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.marks import quick_first
from support.rewriting import Model, cases, draw, rules_fired
from torch import nn

from flashpool._torch.models.compiling import watching

pytestmark = pytest.mark.usefixtures("large")

SEGMENTS = "scatter_as_segments"


def rows():
    return draw(3, 2), torch.tensor([0, 0, 1])


@pytest.mark.parametrize(
    ("function", "rules"),
    [
        (lambda h, i: (g := h[i]).index_add(0, i, g), []),
        (lambda h, i: (z := torch.zeros_like(h)).index_add(0, i, z) + h, [SEGMENTS]),
        (lambda h, i: h.t().contiguous().t().index_add(0, i, h[i]).view(-1), [SEGMENTS]),
    ],
    ids=["the rows are the base", "the zeros are the rows", "the base is transposed"],
)
def test_a_scatter_with_an_unusual_base(function, rules):
    assert rules_fired(function, *rows()) == rules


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


@pytest.mark.parametrize("includes_zero", [False, True])
def test_a_gradient_that_is_nan_reaches_the_elements_that_lost(includes_zero):
    def function(h, i):
        index = i[:, None].expand(3, 2)
        return torch.zeros_like(h).scatter_reduce(0, index, h, "amax", include_self=includes_zero) * math.nan

    h = torch.tensor([[-1.0, 1], [-2, 2], [-math.inf, 3]], dtype=torch.float64)
    assert rules_fired(function, h, rows()[1]) == [SEGMENTS]


def test_autocast_does_not_widen_a_maximum_over_the_channels():
    with torch.autocast("cpu"):
        x = draw(2, 3, 4, 4, dtype=torch.bfloat16)
        assert rules_fired(lambda x: x.max(1)[0], x) == ["maximum_as_pool"]


def rectified_through_a_view(x):
    y = x * 2
    return F.max_pool2d(F.pad(y[:].relu_(), (1, 1, 1, 1)), 2), y


@cases(
    1,
    padded=lambda x: (F.max_pool2d(F.pad(r := x.relu(), (1, 1, 1, 1)), 2), r),
    through_a_view=rectified_through_a_view,
    negated=lambda x: (-F.max_pool2d(negated := -x, 2), negated),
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


@pytest.mark.parametrize(
    "case",
    quick_first(
        1,
        [
            (lambda v: F.hardsigmoid(v).amax(2), []),
            (lambda v: v.relu().amax(2), []),
            (lambda v: F.leaky_relu(v).amax(2), ["activation_after_maximum"]),
            (lambda v: F.max_pool1d(v.sigmoid(), 3), ["pool_on_kernel"]),
            (lambda v: v.max(2)[0], ["maximum_as_pool"]),
        ],
    ),
)
def test_the_gradients_beside_a_nan(case):
    function, rules = case
    assert (
        rules_fired(function, torch.tensor([[[math.nan, 0.5, -1, math.nan]]], dtype=torch.float64)) == rules
    )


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
    torch.set_float32_matmul_precision("medium")
    try:
        assert operators() == {"aten::convolution"}
    finally:
        torch.set_float32_matmul_precision("highest")


def largest(y, i):
    gathered = y[:, :][i]
    index = i[:, None].expand_as(gathered)
    return torch.zeros_like(y).scatter_reduce(0, index, gathered, "amax", include_self=False)


def written_later(h, i):
    y = h * 2
    y += largest(y, i)
    return y


def written_after_a_break(h, i):
    y = h * 2
    pooled = largest(y, i)
    torch._dynamo.graph_break()
    return y.add_(pooled)


@cases(1, in_the_graph=written_later, after_a_break=written_after_a_break)
def test_the_source_of_a_maximum_is_overwritten_before_backward(function):
    assert rules_fired(function, *rows()) == [SEGMENTS]


def test_the_caller_overwrites_the_source_of_a_maximum_before_backward():
    (h, i), found = rows(), []
    with watching() as seen:
        for function in torch.compile(largest, backend="flashpool"), largest:
            y = h.requires_grad_() * 2
            y += function(y, i)
            found.append(torch.autograd.grad(y.sum(), h))
    torch.testing.assert_close(*found)
    assert [each.rule for each in seen] == [SEGMENTS]


def test_edges_serve_in_inference_mode_and_then_with_gradients():
    def function(h, i):
        with torch.inference_mode():
            first = torch.zeros_like(h).index_add(0, i, h[i])
        return first, torch.zeros_like(h).index_add(0, i, h[i])

    assert rules_fired(function, *rows()) == [SEGMENTS, SEGMENTS]


@pytest.mark.slow
def test_a_long_chain_of_writes():
    def function(x):
        y = x * 2
        for _ in range(500):
            y += 1
        return F.max_pool2d(y.relu_(), 2)

    assert rules_fired(function, draw(1, 2, 4, 4) - 250) == ["activation_after_maximum", "pool_on_kernel"]


@pytest.mark.slow
def test_an_exported_model():
    model, (h, i) = Model(lambda _, h, i: h.new_zeros(3, 2).index_add(0, i, h[i])), rows()
    with watching() as seen:
        found = torch.compile(torch.export.export(model, (h, i)).module(), backend="flashpool")(h, i)
    torch.testing.assert_close(found, model(h, i))
    assert [each.rule for each in seen] == [SEGMENTS]


def test_the_caller_writes_to_a_result_that_was_made_without_gradients():
    def function(x):
        with torch.no_grad():
            return x.max(2)[0]

    x, w = draw(2, 3, 4), draw(2, 3).requires_grad_()
    with watching() as seen:
        found = torch.compile(function, backend="flashpool")(x).add_(w)
    torch.testing.assert_close(found, function(x).add_(w))
    assert [each.rule for each in seen] == ["maximum_as_pool"]


class PassesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.relu()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@torch.compiler.allow_in_graph
def untraced_relu(x):
    return PassesGradient.apply(x)


@cases(0, traced=PassesGradient.apply, untraced=untraced_relu)
def test_an_activation_with_a_gradient_of_its_own_stays(function):
    assert rules_fired(lambda x: F.max_pool2d(function(x), 2), draw(2, 3, 4, 4)) == ["pool_on_kernel"]


@cases(
    0,
    vmap=lambda x: torch.func.vmap(lambda each: F.max_pool2d(each.relu(), 2))(x),
    grad=lambda x: torch.func.grad(lambda each: F.max_pool2d(each.relu(), 2).square().sum())(x),
    branch=lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
)
def test_the_rules_go_on_after_what_they_cannot_see_into(function):
    rules = rules_fired(lambda x: F.max_pool2d(function(x).relu(), 2), draw(2, 3, 4, 4))
    assert rules == ["activation_after_maximum", "pool_on_kernel"]


def test_a_write_through_a_view_of_a_pooled_view_leaves_its_gradient_as_it_was():
    def program(x):
        pooled = torch.nn.functional.avg_pool1d(x, 2)
        return pooled[:, :].mul_(2), pooled

    def gradient(function):
        doubled, pooled = function(torch.ones(2, 3, 8, requires_grad=True))
        return torch.autograd.grad(doubled.sum() + pooled.sum(), pooled)

    torch.testing.assert_close(gradient(torch.compile(program, backend="flashpool")), gradient(program))
