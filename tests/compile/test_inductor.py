"""flashpool's operators in Inductor's graphs: after `convert`, and after the back end's rewrites."""

import copy
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from support.programs.checking import aot_for_inductor
from support.rewriting import Model, draw, observe, rules_fired, trained_norm
from torch import nn
from torch._inductor.utils import run_and_get_code

import flashpool
from flashpool._engine import dispatch
from flashpool._torch import private

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler"),
]


@pytest.fixture(autouse=True)
def lowered_afresh():
    """The key of Inductor's cache of graphs does not depend on flashpool's code."""
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def converted(training, *layers):
    """Checks a converted model under plain `torch.compile`, and lists what flashpool's kernels did."""
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), *layers).double(), draw(2, 3, 12, 14)
    twin = flashpool.convert(copy.deepcopy(model))
    torch.compiler.reset()
    with torch.set_grad_enabled(training), dispatch.recording() as ran:
        found, (forward, *_) = run_and_get_code(observe, torch.compile(twin), twin, [x])
        torch.testing.assert_close(found, observe(model, model, [x]))
    # The convolution makes its own result. Any other tensor of that size would be a copy in another layout.
    assert "empty_strided_cpu((2, 4, 12, 14)" not in forward and "empty_strided_cpu((2, 3, 12, 14)" in forward
    return ran


def test_inductor_keeps_small_windows_and_global_means_for_its_own_loops():
    layers = nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)
    assert converted(False, *layers) == []


def test_our_kernels_follow_inductor_to_channels_last():
    ran = converted(True, nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.AdaptiveAvgPool2d(1))
    x = draw(2, 4, 12, 14, channels_last=True).requires_grad_()
    with dispatch.recording() as direct:
        y = flashpool.max_pool2d(x, 2)
        y.backward(torch.ones_like(y))
    assert ran == direct


@pytest.mark.parametrize(
    ("convolves", "training", "pool", "rules"),
    [
        (True, False, nn.MaxPool2d(3, 2, 1), []),
        (True, True, nn.AvgPool2d(2), []),
        (False, True, nn.AdaptiveAvgPool2d(1), []),
        (True, True, nn.MaxPool2d(3, 2, 1), ["norm_into_maximum"]),
        (True, False, nn.MaxPool2d(5, 1, 2), ["norm_into_maximum"]),
        (False, False, nn.MaxPool2d(3, 2, 1), ["norm_into_maximum"]),
    ],
    ids=str,
)
def test_only_what_beats_inductor_is_rewritten(convolves, training, pool, rules, monkeypatch):
    monkeypatch.setattr(private, "compile_with_inductor", lambda graph, inputs: graph.forward)
    model = nn.Sequential(*[nn.Conv2d(6, 6, 3)] * convolves, trained_norm(2), nn.ReLU(), pool).double()
    with torch.set_grad_enabled(training):
        assert rules_fired(model, draw(2, 6, 9, 8), backend="flashpool_inductor") == rules


@pytest.mark.parametrize("is_normalized", [False, True])
def test_the_first_of_several_nans_gets_the_gradient(is_normalized):
    def forward(self, x):
        return (self.norm(x) if is_normalized else x).max(2)[0]

    model, x = Model(forward, norm=trained_norm(1)).double().eval(), draw(2, 6, 9)
    x[0, 3, 2:5] = math.nan
    with aot_for_inductor():
        assert rules_fired(model, x, backend="flashpool_inductor") == []
        with torch.no_grad():
            assert len(rules_fired(model, x, backend="flashpool_inductor")) == 1


def test_the_rewrites_reach_inductor():
    def forward(self, x, edges):
        nodes = F.max_pool1d(self.norm(x).relu(), 4).flatten(1)
        return torch.zeros_like(nodes).index_add(0, edges[1], nodes[edges[0]])

    model, inputs = Model(forward, norm=trained_norm(1)).double(), (draw(5, 6, 8), torch.randint(5, (2, 9)))
    rules = rules_fired(model, *inputs, backend="flashpool_inductor")
    assert rules == ["norm_into_maximum", "scatter_as_segments", "segments_without_sort"]
