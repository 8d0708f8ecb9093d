"""Each rule for windows: where it fires, and where it must not. `rules_fired` checks the results too."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.marks import quick_first
from support.rewriting import Model, cases, draw, rules_fired, trained_norm
from torch import nn

import flashpool
from flashpool._engine import dispatch

KERNEL, MOVED = "pool_on_kernel", "activation_after_maximum"


def image():
    return draw(2, 3, 9, 8)


@cases(
    2,
    keywords=lambda x: F.max_pool2d(input=x, kernel_size=3, stride=2, padding=1, ceil_mode=True),
    indices=lambda x: F.max_pool2d(x, 2, return_indices=True),
    of_torch=lambda x: torch.max_pool2d(x, 2),
    of_aten=lambda x: torch.ops.aten.avg_pool2d.default(x, [2, 2]),
    unasked_indices=lambda x: torch.adaptive_max_pool1d(x[0], 3),
    average=lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    volume=lambda x: F.avg_pool3d(x, 2, divisor_override=3),
    adaptive=lambda x: F.adaptive_avg_pool2d(x, (None, 3)),
    norm=lambda x: F.lp_pool2d(x, 2, 2),
    fractional=lambda x: F.fractional_max_pool2d(x, 2, 3),
    unpool=lambda x: F.max_unpool1d(x[0], torch.arange(8).expand(3, 9, 8) * 2, 2),
)
def test_any_pooling_call_runs_on_our_kernels(function):
    with dispatch.recording() as ran:
        assert rules_fired(function, image()) == [KERNEL]
    assert {choice.backend for choice in ran} == {"cpu"}


def test_a_call_that_flashpool_refuses_stays_pytorchs():
    with torch.no_grad():
        assert rules_fired(lambda x: F.max_pool1d(x, 2, 1, 1, 3), draw(1, 2, 2)) == []


def test_indices_that_nothing_reads_are_not_found():
    with dispatch.recording() as ran:
        assert rules_fired(lambda x: F.max_pool2d(x, 2, return_indices=True)[0], image()) == [KERNEL]
    assert [choice.operation.value for choice in ran] == ["pool_with_mask", "backward"]


@cases(
    1,
    last=lambda x: torch.max(x, 3)[0],
    kept=lambda x: x.max(dim=-2, keepdim=True).values,
    channels=lambda x: x.max(1)[0],
    as_in_numpy=lambda x: torch.max(x, axis=2, keepdims=True)[0],
)
def test_a_maximum_along_an_axis_is_a_pool(function):
    assert rules_fired(function, image().round()) == ["maximum_as_pool"]


@cases(
    2,
    indices_are_read=lambda x: torch.max(x, 2),
    of_two_tensors=lambda x: torch.max(x, -x),
    of_everything=lambda x: x.max(),
    along_the_batch=lambda x: x.max(0)[0],
    shared_ties=lambda x: x.amax(2),
    transposed=lambda x: x.transpose(0, 2).max(3)[0],
)
def test_other_maxima_stay(function):
    assert rules_fired(function, image().round()) == []


@pytest.mark.parametrize(
    "activation",
    quick_first(
        2,
        [
            nn.ReLU(inplace=True),
            nn.LeakyReLU(0.2),
            nn.ReLU6(),
            nn.ELU(0.5, inplace=True),
            nn.CELU(),
            nn.SELU(),
            nn.Hardsigmoid(),
        ],
    ),
    ids=str,
)
def test_a_rising_activation_moves_after_the_pool(activation):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), activation, nn.MaxPool2d(3, 2, 1)).double()
    assert rules_fired(model, 3 * image()) == [MOVED, KERNEL]


def in_place_without_a_name(x):
    x = x * 2
    x += 1
    x.relu_()
    return F.max_pool2d(x, 2)


def input_is_written_later(x):
    x = x * 2
    pooled = F.max_pool2d(x.relu(), 2)
    return pooled, x.add_(1)


def overwritten_afterwards(x):
    return F.max_pool2d(x.relu(), 2).mul_(2)


@cases(
    3,
    in_place_without_a_name=in_place_without_a_name,
    overwritten_afterwards=overwritten_afterwards,
    input_is_written_later=input_is_written_later,
    shared_ties=lambda x: F.leaky_relu(x.round()).amax((2, 3)),
    along_an_axis=lambda x: torch.relu(x).max(1)[0],
    adaptive=lambda x: F.adaptive_max_pool2d(x.relu(), 2),
    shared_ties_without_gradient=lambda x: x.detach().relu().amax(2),
    smooth_without_gradient=lambda x: F.max_pool2d(x.detach().sigmoid(), 2),
    input_is_read_again=lambda x: (F.max_pool2d(F.relu(x), 2), x + 1),
    idle_dropout=lambda x: F.max_pool2d(F.dropout(x.relu(), training=False), 2),
    converted=lambda x: flashpool.max_pool2d(x.relu(), 3, 2, "same"),
    nan=lambda x: F.max_pool2d(x.log().relu(), 2),
)
def test_the_activation_moves(function):
    assert MOVED in rules_fired(function, image())


def test_the_caller_may_overwrite_a_result():
    x = image().requires_grad_()
    torch.compile(lambda x: F.max_pool2d(x.relu(), 2), backend="flashpool")(x).mul_(2).sum().backward()
    assert torch.equal(x.grad, torch.autograd.grad(2 * F.max_pool2d(x.relu(), 2).sum(), x)[0])


def second_reader(x):
    skip = x.relu()
    return F.max_pool2d(skip, 2), skip + 1


def alias_is_read(x):
    x = x * 2
    alias = x[0]
    return F.max_pool2d(x.relu_(), 2), alias + 1


def base_is_read(x):
    x = x * 2
    return F.max_pool2d(x.contiguous().relu_(), 2), x + 1


def input_is_written_between(x):
    x = x * 2
    active = x.relu()
    x[0].neg_()
    return F.max_pool2d(active, 2)


def gradients_are_switched_off(x):
    with torch.no_grad():
        active = x.relu()
    return F.max_pool2d(active, 2)


@cases(
    6,
    second_reader=second_reader,
    alias_is_read=alias_is_read,
    in_place_on_an_input=lambda x: F.max_pool2d(x.relu_(), 2),
    indices_are_read=lambda x: F.max_pool2d(x.relu(), 2, return_indices=True),
    gelu=lambda x: F.max_pool2d(F.gelu(x), 2),
    negative_slope=lambda x: F.max_pool2d(F.leaky_relu(x, -0.5), 2),
    base_is_read=base_is_read,
    input_is_written_between=input_is_written_between,
    gradients_are_switched_off=gradients_are_switched_off,
    curved_before_shared_ties=lambda x: F.elu(x).amax(2),
    silu=lambda x: F.max_pool2d(F.silu(x), 2),
    learned_slope=lambda x: F.max_pool2d(F.prelu(x, x.new_tensor([-0.5])), 2),
    negative_alpha=lambda x: F.max_pool2d(F.elu(x, -1.0), 2),
    average=lambda x: F.avg_pool2d(x.relu(), 2),
    real_dropout=lambda x: F.max_pool2d(F.dropout(x.relu()), 2),
)
def test_the_activation_stays(function):
    assert MOVED not in rules_fired(function, image())


def test_a_hook_still_sees_the_large_tensor():
    model, seen = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert rules_fired(model, image()) == [KERNEL]
    assert len(seen) == 2 and torch.equal(*seen)


def test_a_slope_that_is_a_symbol_is_guarded():
    def function(x, slope):
        return F.max_pool2d(F.leaky_relu(x, slope), 2)

    compiled, x = torch.compile(function, backend="flashpool", dynamic=True), image()
    for slope in 0.2, 0.3, -2.0:
        torch.testing.assert_close(compiled(x, slope), function(x, slope))


def test_another_device_gets_only_what_needs_no_kernel():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.ZeroPad2d(1), nn.AvgPool2d(3))
    assert rules_fired(model.to("meta"), torch.empty(2, 3, 9, 8, device="meta")) == [MOVED]


def test_a_graph_that_reshapes_in_place_is_left_alone():
    def function(x):
        x = x * 2
        return x.max(-1)[0], x.unsqueeze_(0)

    assert rules_fired(function, image()) == []


def test_a_subclass_of_tensor_is_left_alone():
    class Marked(torch.Tensor):
        pass

    compiled = torch.compile(lambda x: F.max_pool2d(x.relu(), 2), backend="flashpool")
    x = image().as_subclass(Marked)
    result = compiled(x)
    assert type(result) is Marked and torch.equal(result, F.max_pool2d(x.relu(), 2))


@cases(
    2,
    lowest=lambda x: F.max_pool2d(F.pad(x, (0, 1, 2, 0), value=-math.inf), 3, 2),
    zeros_in_an_average=lambda x: F.avg_pool2d(F.pad(x, (1, 2)), 3, count_include_pad=False),
    zeros_after_relu=lambda x: F.max_pool2d(F.pad(x.relu(), (1, 1, 1, 1)), 2),
    transposed=lambda x: F.avg_pool1d(F.pad(x[0].transpose(1, 2), (1, 0)), 2).view(-1),
)
def test_a_pad_becomes_the_pools_padding(function):
    assert "pad_into_pool" in rules_fired(function, image())


def padded_is_read(x):
    padded = F.pad(x, (1, 1))
    return F.avg_pool2d(padded, 2), padded


@cases(
    2,
    zeros_in_a_maximum=lambda x: F.max_pool2d(F.pad(x, (1, 1)), 2),
    window_of_margin=lambda x: F.avg_pool2d(F.pad(x, (2, 0)), 2),
    ones_in_an_average=lambda x: F.avg_pool2d(F.pad(x, (1, 1), value=1.0), 2),
    reflected=lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1), "reflect"), 3),
    cropped=lambda x: F.avg_pool2d(F.pad(x, (-1, 1)), 2),
    channels=lambda x: F.avg_pool2d(F.pad(x, (0, 0, 0, 0, 1, 1)), 2),
    ceil_mode=lambda x: F.avg_pool2d(F.pad(x, (0, 1)), 2, ceil_mode=True),
    indices=lambda x: F.max_pool2d(F.pad(x, (1, 1), value=-math.inf), 2, return_indices=True),
    padded_is_read=padded_is_read,
)
def test_the_pad_stays(function):
    assert rules_fired(function, image()) == [KERNEL]


@pytest.mark.slow
def test_a_margin_that_depends_on_the_size_is_guarded():
    def function(x):
        return F.avg_pool1d(F.pad(x, (0, -x.size(2) % 4)), 2)

    compiled = torch.compile(function, backend="flashpool", dynamic=True)
    for length in 7, 11, 9, 8:
        x = draw(2, 3, length)
        torch.testing.assert_close(compiled(x), function(x))


@cases(
    1,
    erosion=lambda x: -F.max_pool3d(-x, (1, 3, 1), 1, (0, 1, 0)),
    padded=lambda x: torch.neg(F.max_pool2d(F.pad(x.neg(), (0, 1), value=-math.inf), 2)),
    negation_is_read=lambda x: (-F.max_pool2d(negated := -x.detach(), 2), negated),
)
def test_two_negations_make_a_min_pool(function):
    assert "negations_into_min" in rules_fired(function, image().round())


def negation_is_overwritten(x):
    negated = -x
    negated[0] = 1
    return -F.max_pool2d(negated, 2)


@cases(
    1,
    maximum_is_read=lambda x: (-(pooled := F.max_pool2d(-x, 2)), pooled),
    negation_has_a_gradient=lambda x: (-F.max_pool2d(negated := -x, 2), negated),
    negation_in_place_is_read=lambda x: (-F.max_pool2d(negated := (x.detach() * 2).neg_(), 2), negated),
    one_negation=lambda x: F.max_pool2d(-x, 2),
    negation_is_overwritten=negation_is_overwritten,
)
def test_the_negations_stay(function):
    assert rules_fired(function, image()) == [KERNEL]


@pytest.mark.parametrize(
    "case",
    quick_first(
        2,
        [
            (nn.Conv2d(2, 6, 1), True),
            (nn.Conv2d(2, 6, 1, stride=2), False),
            (nn.Conv1d(2, 6, 1, bias=False), True),
            (nn.Conv3d(2, 6, 1), True),
            (nn.Conv2d(2, 6, (1, 2)), False),
            (nn.Conv2d(2, 6, 1, padding=(0, 1)), False),
            (nn.Conv2d(2, 6, 1, groups=2), False),
            (nn.Conv1d(4, 6, 1), False),  # The points are too few.
        ],
    ),
    ids=str,
)
def test_a_convolution_with_one_tap_before_a_maximum_is_a_product(case):
    convolution, fires = case
    rank = len(convolution.kernel_size)
    layers = nn.Sequential(convolution, trained_norm(rank), nn.ReLU())
    model = Model(lambda self, x: self.layers(x).max(2)[0], layers=layers).double()
    rules = rules_fired(model, draw(3, convolution.in_channels, *(9, 4, 3)[:rank]))
    assert rules == ["norm_into_maximum", *["convolution_as_product"] * fires]


@pytest.mark.slow
def test_a_checkpoint_is_rewritten_too():
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.block, x, use_reentrant=False)

    model = Model(forward, block=nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.MaxPool2d(2))).double()
    assert rules_fired(model, image()) == [MOVED, KERNEL]


def test_inductors_options_are_refused_with_the_name_of_the_other_back_end():
    compiled = torch.compile(lambda x: x.relu(), backend="flashpool", mode="max-autotune")
    with pytest.raises(Exception, match=r"takes no mode.*flashpool_inductor"):
        compiled(draw(3))
