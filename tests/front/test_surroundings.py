"""Calls that PyTorch takes in unusual forms, and the tools that watch a call."""

import pytest
import torch
import torch.nn.functional as F
from support.comparing import assert_same, differentiate
from torch.nn import functional

import flashpool
from flashpool._engine import dispatch


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("shape", ["scalar", "one", "channels", "deeper"])
@pytest.mark.parametrize("trained", [False, True])
def test_a_tensor_power_works_wherever_pytorchs_does(rank, shape, trained):
    shape = {"scalar": (), "one": (1,), "channels": (4, *[1] * rank), "deeper": (1, 1, *[1] * rank)}[shape]
    power = torch.nn.Parameter(torch.rand(shape) + 2, trained)
    input = torch.rand(4, *[5] * rank) + 0.1
    pools = [getattr(library, f"lp_pool{rank}d") for library in (flashpool, functional)]
    with dispatch.recording() as ran:
        assert_same(*(differentiate(lambda x, pool=pool: pool(x, power, 2), input) for pool in pools))
    assert {choice.backend for choice in ran} == {"cpu"}
    assert pools[0](input, power.double(), 2).dtype == pools[1](input, power.double(), 2).dtype


class Boxed:
    """Not a tensor, but PyTorch's functions hand their calls to it."""

    def __init__(self, tensor):
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        return function, function(*[getattr(each, "tensor", each) for each in arguments], **(keywords or {}))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("MaxPool2d", [2]),
        ("AvgPool1d", [2]),
        ("LPPool2d", [2, 2]),
        ("AdaptiveMaxPool2d", [2]),
        ("AdaptiveAvgPool1d", [2]),
    ],
)
def test_an_object_with_a_torch_function_gets_pytorchs_call(name, arguments):
    plain, boxed = getattr(torch.nn, name)(*arguments), Boxed(torch.randn(2, 4, 6))
    function, wanted = plain(boxed)
    found = flashpool.convert(plain)(boxed)
    assert found[0] is function and found[1].equal(wanted)


def test_indices_may_stand_in_for_a_tensor_too():
    values, indices = F.max_pool2d(torch.randn(2, 4, 6), 2, return_indices=True)
    function, wanted = torch.nn.MaxUnpool2d(2)(values, Boxed(indices))
    found = flashpool.nn.MaxUnpool2d(2)(values, Boxed(indices))
    assert found[0] is function and found[1].equal(wanted)


def test_such_an_object_is_refused_where_pytorch_has_no_call_for_it():
    with pytest.raises(TypeError, match="must be a tensor"):
        flashpool.max_pool2d(Boxed(torch.randn(2, 4, 6)), 2, padding="same")


@pytest.mark.parametrize("sizes", [range(10**12), torch.zeros(1, dtype=torch.int64).expand(10**12)])
def test_a_length_is_checked_before_anything_is_listed(sizes):
    for pool in flashpool.adaptive_avg_pool2d, flashpool.adaptive_max_pool2d, flashpool.fractional_max_pool2d:
        with pytest.raises((ValueError, RuntimeError), match="one for each axis"):
            pool(torch.ones(1, 2, 4, 4), sizes)


def test_the_profiler_shows_each_kernel_by_its_functions_name():
    input, model = torch.randn(4, 8, 64, 64), flashpool.convert(torch.nn.MaxPool2d(2))
    with torch.profiler.profile() as profile:
        model(input)
        flashpool.pool(input, "sum", (2, 2))
        with flashpool.enabled():
            functional.avg_pool2d(input, 2)
        result = model(input.requires_grad_())
        result.sum().backward()
    events = {event.key: event for event in profile.key_averages() if event.key.startswith("flashpool::")}
    counts = {name.removeprefix("flashpool::"): event.count for name, event in events.items()}
    assert counts == {"max_pool2d": 2, "max_pool2d_backward": 1, "pool": 1, "avg_pool2d": 1}
    assert all(event.self_cpu_time_total > 0 for event in events.values())
    assert result.grad_fn.name() == "FlashMaxPool2dBackward"


@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="this PyTorch cannot read it shared")
def test_a_copy_on_write_input_stays_shared():
    input, gradient, out = (torch.randn(2, 3, size, size)._lazy_clone() for size in (8, 4, 4))
    flashpool.max_pool2d(input[1:], 2)
    flashpool.pool(input, "var", (2, 2))
    torch.autograd.grad(flashpool.lp_pool2d(input.requires_grad_(), 2, 2), input, gradient)
    twin, before = out._lazy_clone(), out.clone()
    flashpool.ops.max_pool2d_with_indices(input.detach(), 2, out=(out, torch.empty(0, dtype=torch.int64)))
    assert torch._C._is_cow_tensor(input) and torch._C._is_cow_tensor(gradient)
    assert twin.equal(before) and out.equal(functional.max_pool2d(input, 2))


def test_explain_says_when_a_model_has_no_pooling_of_ours():
    with pytest.raises(ValueError, match=r"Sequential ran no pooling through flashpool.*enable\(\)"):
        flashpool.explain(torch.nn.Sequential(torch.nn.MaxPool2d(2)), torch.ones(1, 4, 4))
