"""What the driver does for every rule: it refuses a replacement that could be told apart, and never fails."""

import pytest
import torch
import torch.nn.functional as F
from support.rewriting import draw, failures, rules_fired

from flashpool._torch.models.compiling import watching
from flashpool._torch.models.rewrites import driver, private
from flashpool._torch.models.rewrites.matching import New, rule

aten = torch.ops.aten


@pytest.fixture
def only_rule(monkeypatch):
    """Takes a function of `x`, which is then what the one rule puts for `x.neg().neg()`."""

    def install(function):
        def two_negations(match):
            outer = match.call(match.root, aten.neg)
            inner = outer and match.call(outer["self"], aten.neg)
            return New(function, inner["self"]) if inner else None

        monkeypatch.setattr(driver, "RULES", [rule(two_negations)])

    return install


def refuses(x):
    raise RuntimeError("not for this input")


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.float(),
        lambda x: x.clone()[:1],
        lambda x: x.contiguous(),
        lambda x: x.detach().clone(),
        lambda x: x[:],
        lambda x: x.add_(1).clone(),
        lambda x: x + torch.rand_like(x),
        refuses,
    ],
    ids=["dtype", "shape", "strides", "gradient", "shared memory", "write", "random", "error"],
)
def test_a_replacement_that_differs_is_refused(only_rule, wrong):
    only_rule(wrong)
    assert rules_fired(lambda x: x.neg().neg(), draw(3, 4).T) == []


def written_between(x):
    negated = x.neg()
    x[0] = 1
    return negated.neg()


def written_through_a_view(x):
    y = x * 2
    return y[:].neg_().neg(), y + 1


def switched_between(x):
    negated = x.neg()
    with torch.autocast("cpu"):
        return negated.neg()


@pytest.mark.parametrize(
    "function",
    [
        written_between,
        written_through_a_view,
        switched_between,
        lambda x: x.neg_().neg(),
        lambda x: ((negated := x.neg()).neg(), negated),
        lambda x: ((negated := x.T.neg()).neg(), torch.ones_like(negated)),
    ],
    ids=["write between", "view", "mode", "write to an input", "second reader", "reader of strides"],
)
def test_a_rule_without_checks_fires_only_where_it_is_safe(only_rule, function):
    only_rule(torch.clone)
    assert rules_fired(function, draw(3, 4)) == []


def test_a_safe_replacement_is_made_and_others_may_still_ask_for_sizes(only_rule):
    only_rule(torch.clone)
    rules = rules_fired(lambda x: (negated := (x * 2).neg_()).neg() + negated.new_ones(4), draw(3, 4))
    assert rules == ["two_negations"]


def test_what_only_the_replacement_saves_is_copied(only_rule):
    def function(x):
        result = x.neg().neg()
        x.add_(1)
        return result.mul_(2)

    only_rule(lambda x: x.log().exp())
    assert rules_fired(function, draw(3, 4).abs() + 1) == ["two_negations"]


def broken(*arguments):
    raise AttributeError("this PyTorch has no such name")


@pytest.mark.parametrize("name", ["faking", "below_autograd", "written_arguments", "module_of"])
def test_a_graph_runs_as_it_was_if_the_back_end_fails_at_any_stage(monkeypatch, name):
    def function(x):
        with torch.no_grad():
            y = x.relu()
        return F.max_pool2d(x.relu(), 2), y

    monkeypatch.setattr(private, name, broken)
    torch.compiler.reset()
    x = draw(2, 3, 4, 4).requires_grad_()
    with watching() as seen, failures() as errors:
        found = torch.compile(function, backend="flashpool")(x)
    torch.testing.assert_close(found, function(x))
    assert not seen and [type(each) for each in errors] == [AttributeError] and torch.is_grad_enabled()
