"""The rule that fuses a batch norm with a maximum, and the operator that it puts in their place."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.marks import quick_first
from support.rewriting import Model, draw, rules_fired, trained_norm
from torch import nn

import flashpool
from flashpool._engine import dispatch
from flashpool._torch.models.reporting.steps import bytes_kept
from flashpool._torch.models.rewrites.replacements import batch_norm_maximum, batch_norm_pool

FUSED = "norm_into_maximum"
slow = pytest.mark.slow


def block(rank=2, activation=nn.ReLU, **options):
    pool = getattr(nn, f"MaxPool{rank}d")(3, 2, 1)
    return nn.Sequential(trained_norm(rank, **options), activation(), pool).double()


def after_norm(function, rank=2):
    return Model(lambda self, x: function(self.norm(x)), norm=trained_norm(rank)).double()


def image(**options):
    return draw(3, 6, 9, 8, **options)


CASES = [
    case for case in itertools.product((2, 1, 3), (True, False), (False, True)) if case[::2] != (1, True)
]


@pytest.mark.parametrize("case", quick_first(1, CASES), ids=str)
def test_results_gradients_and_running_statistics(case):
    rank, training, channels_last = case
    inputs = [(draw(3, 6, *(9, 8, 5)[:rank], channels_last=channels_last) + 5,) for _ in range(2)]
    with dispatch.recording() as ran:
        assert rules_fired(block(rank).train(training), *inputs[0], then=inputs[1:]) == [FUSED]
    assert {(choice.function, choice.backend) for choice in ran} == {(f"batch_norm_max_pool{rank}d", "cpu")}


@pytest.mark.parametrize(
    "function",
    quick_first(
        2,
        [
            lambda x: torch.max(x.relu_(), 3)[0],
            lambda x: x.relu().amax((2, 3)),
            lambda x: x.amax(2, keepdim=True),
            lambda x: F.max_pool2d(F.leaky_relu(x, 0.2, True), 2, ceil_mode=True),
            lambda x: F.adaptive_max_pool2d(x, (2, 3)).relu_(),
            lambda x: F.max_pool2d(F.pad(x.relu(), (0, 1, 0, 1), value=-math.inf), 3, 2),
            lambda x: flashpool.max_pool2d(x.relu(), 2, dilation=2).mul_(2),
        ],
    ),
)
def test_every_kind_of_maximum_is_fused(function):
    """Rounding the input makes many ties."""
    assert FUSED in rules_fired(after_norm(function), image().round())


@slow
@pytest.mark.parametrize(
    "options", [{"affine": False}, {"track_running_stats": False}, {"momentum": 0.5, "eps": 0.1}], ids=str
)
@pytest.mark.parametrize("training", [True, False])
def test_the_options_of_the_norm(options, training):
    assert rules_fired(block(**options).train(training), image()) == [FUSED]


@slow
def test_a_transposed_signal():
    """PyTorch's norm answers in the default layout, and traces as if it did not. A pool would show that."""
    x = draw(3, 6, 9, channels_last=True)
    assert rules_fired(after_norm(lambda x: x.relu().max(2)[0], 1), x) == [FUSED]
    assert rules_fired(block(1), x)[-1] == "pool_on_kernel"


@slow
def test_a_cumulative_average_of_the_statistics():
    """Dynamo cannot trace `momentum=None` in training, and leaves the model to PyTorch."""
    model = block(momentum=None)
    rules_fired(model, image(), then=[(image(),), (image(),)])
    assert model[0].num_batches_tracked == 3
    assert rules_fired(model.eval(), image()) == [FUSED]


def statistics_are_read_between(self, x):
    normalized = self.norm(x)
    mean = self.norm.running_mean * 1
    return F.max_pool2d(normalized, 2), mean


def input_is_written_between(self, x):
    with torch.no_grad():
        normalized = self.norm(x)
        x.add_(1)
        return F.max_pool2d(normalized, 2)


@pytest.mark.parametrize(
    "forward",
    quick_first(
        3,
        [
            lambda self, x: (F.max_pool2d((y := self.norm(x)).relu(), 2), y),
            lambda self, x: self.norm(x).relu().max(1)[0],
            statistics_are_read_between,
            input_is_written_between,
            lambda self, x: (F.max_pool2d(y := self.norm(x).relu(), 2), y),
            lambda self, x: F.max_pool3d(self.norm(x), 2),
            lambda self, x: self.norm(x).max(2),
            lambda self, x: F.max_pool2d(F.gelu(self.norm(x)), 2),
            lambda self, x: F.avg_pool2d(self.norm(x).relu(), 2),
        ],
    ),
)
def test_the_norm_stays(forward):
    assert FUSED not in rules_fired(Model(forward, norm=trained_norm(2)).double(), image())


def test_a_norm_that_is_called_twice_and_fused_once():
    model = Model(
        lambda self, x: (self.norm(x + 1), F.max_pool2d(self.norm(x), 3, 2, 1)), norm=trained_norm(2)
    )
    assert rules_fired(model.double(), image()) == [FUSED]


@slow
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("function", [lambda x: F.max_pool2d(x.relu(), 2), lambda x: x.amax(3)])
def test_nan_and_infinity(function, training):
    x = image()
    x[0, 0, 1, 1], x[1, 2, 3, 3], x[2, 3, 0, 0] = math.inf, math.nan, math.nan
    model = after_norm(function).train(training)
    model.norm.track_running_stats = not training  # The mean of a channel with an infinity is inf or NaN.
    assert rules_fired(model, x) == [FUSED]


@slow
@pytest.mark.parametrize("function", [lambda x: F.max_pool2d(x.relu(), 2), lambda x: x.max(3)[0]])
def test_elements_that_lose_and_are_not_finite(function):
    x = image()
    x[0, 3, 1, 1], x[1, 2, 3, 2:4] = -math.inf, math.nan
    assert rules_fired(after_norm(function).eval(), x) == [FUSED]


@slow
def test_one_graph_serves_every_size():
    model = after_norm(lambda x: F.max_pool2d(y := x.relu(), 2).view(y.size(0), -1))
    with torch._dynamo.config.patch(error_on_recompile=True):
        inputs = [(draw(*shape),) for shape in [(3, 6, 20, 7), (4, 6, 9, 9), (2, 6, 5, 12)]]
        assert rules_fired(model, *inputs[0], then=inputs[1:], dynamic=True) == [FUSED]


@slow
@pytest.mark.parametrize("rank", [2, 3])
def test_under_autocast(rank):
    convolution = getattr(nn, f"Conv{rank}d")(6, 6, 1, bias=False)
    model = nn.Sequential(convolution, block(rank).float())
    with torch.autocast("cpu"):
        assert rules_fired(model, torch.randn(2, 6, *[5] * rank), tolerance=0.07) == [FUSED]


def test_backward_keeps_the_input_and_a_byte_for_each_output():
    model, x = block(), image().requires_grad_()
    compiled = torch.compile(model, backend="flashpool")
    assert bytes_kept(lambda: compiled(x)) == x.nbytes + model(x).numel() + 4 * model[0].weight.nbytes


def fused(x, weight, bias, training=True, shares_ties=False):
    norm = (torch.zeros_like(bias), torch.ones_like(bias), weight, bias, training, 0.1, 1e-5)
    if shares_ties:
        return batch_norm_maximum(x, norm, True, [3], False, True)
    return batch_norm_pool(x, norm, True, "max_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1})


def apart(x, weight, bias, training=True, shares_ties=False):
    active = F.batch_norm(x, torch.zeros_like(bias), torch.ones_like(bias), weight, bias, training).relu()
    return active.amax(3) if shares_ties else F.max_pool2d(active, 3, 2, 1)


def with_gradients(function, x, **options):
    torch.manual_seed(1)
    weight, bias = torch.randn(2, x.size(1), dtype=x.dtype)
    operands = [each.detach().requires_grad_() for each in (x, weight, bias)]
    result = function(*operands, **options)
    return result, *torch.autograd.grad(result, operands, torch.randn(result.shape, dtype=x.dtype))


@slow
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shares_ties", [False, True])
def test_second_derivatives_and_tangents(training, shares_ties):
    """Few-shot learning differentiates a gradient of just such blocks."""
    operands = [draw(*shape).requires_grad_() for shape in [(2, 2, 3, 4), (2,), (2,)]]

    def function(*given):
        return fused(*given, training, shares_ties)

    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


@slow
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shares_ties", [False, True])
def test_pieces_give_the_same_bits_on_any_number_of_threads(channels_last, shares_ties):
    x, threads = draw(4, 21, 41, 43, channels_last=channels_last), torch.get_num_threads()
    found = []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            with dispatch.recording() as ran:
                found.append(with_gradients(fused, x, shares_ties=shares_ties))
    finally:
        torch.set_num_threads(threads)
    assert all("pieces(" in choice.kernel for choice in ran[1:])
    assert all(map(torch.equal, *found))
    torch.testing.assert_close(found[0], with_gradients(apart, x, shares_ties=shares_ties))


@slow
def test_a_variance_far_from_zero():
    x = draw(3, 6, 9, 8, dtype=torch.float32) + 1e4
    running = torch.zeros(6), torch.zeros(6)
    batch_norm_maximum(x, (*running, None, None, True, 1.0, 1e-5), False, [3], False, False)
    torch.testing.assert_close(running[1], x.double().var((0, 2, 3)).float())


@pytest.mark.parametrize("shares_ties", [False, True])
def test_the_fallback(monkeypatch, shares_ties):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "torch")
    x = image().round()
    torch.testing.assert_close(*(with_gradients(each, x, shares_ties=shares_ties) for each in (fused, apart)))
