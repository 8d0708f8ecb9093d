"""The choice of back end, the fallback, `explain`, and tensors in forms that kernels do not take."""

import dataclasses
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import reference
from support.comparing import assert_same, differentiate
from support.contract import check
from support.isolation import isolated
from support.problems import operations, random_problem
from support.tensors import channels_last

import flashpool
from flashpool import FallbackWarning, _cpu, explain
from flashpool._core.call import Call
from flashpool._core.contract import Declined, Plan
from flashpool._core.dtypes import DType
from flashpool._core.forms import Form
from flashpool._core.geometry import Kind
from flashpool._core.reductions import Max
from flashpool._core.windows.groups import Windows
from flashpool._core.windows.operations import Operation
from flashpool._engine import dispatch
from flashpool._torch.decompositions import windows
from flashpool._torch.launcher import TensorLauncher


@pytest.fixture
def image():
    return torch.randn(2, 3, 6, 8)


@pytest.fixture
def declining(monkeypatch):
    def plan(operation, problem, host):
        raise Declined(f"no {problem.dtype} today")

    monkeypatch.setattr(_cpu, "plan", plan)
    dispatch.forget()
    yield
    dispatch.forget()


def test_the_fallback_keeps_the_contract_of_a_plan():
    for seed in range(150):
        problem = random_problem(random.Random(seed), elements=300)
        # The fallback sums a norm's powers in float64, which has no room to spare for float64's extremes.
        special = seed % 2 == 0 and not (problem.reduction.name == "norm" and problem.dtype is DType.float64)
        for operation in operations(problem):
            check(windows.plan(operation, problem), operation, problem, seed, special=special)


def test_one_warning_for_each_cause(declining, image):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for input in (image, image[1:], image.double(), image):
            for name in ("max_pool2d", "avg_pool2d"):
                pools = [getattr(module, name) for module in (flashpool, F)]
                assert_same(*(differentiate(lambda x, pool=pool: pool(x, 2), input) for pool in pools))
    assert [warning.category for warning in caught] == [FallbackWarning] * 2
    assert "cpu: no float32 today" in str(caught[0].message) and "float64" in str(caught[1].message)
    assert {warning.filename for warning in caught} == {__file__}


def test_explain_gives_the_reasons_and_leaves_the_warning_for_the_real_call(declining, image):
    explanation = explain(flashpool.max_pool2d, image, 2)
    assert (explanation.backend, list(explanation.declined)) == ("torch", ["cpu", "triton"])
    assert "cpu: no float32 today" in str(explanation)
    with pytest.warns(FallbackWarning):
        flashpool.max_pool2d(image, 2)


def test_explain_names_the_kernel_and_counts_what_is_saved(image):
    with dispatch.recording() as ran:
        flashpool.max_pool2d(image, 2)
    explanation = explain(flashpool.max_pool2d, image, kernel_size=2)
    assert (explanation.backend, explanation.kernel) == ("cpu", ran[0].kernel)
    assert (explanation.declined, explanation.saved_bytes) == ({}, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        explanation.backend = "torch"
    image.requires_grad_()
    assert explain(flashpool.nn.MaxPool2d(2), image).saved_bytes == image.numel() // 4
    assert explain(flashpool.avg_pool2d, image, 2).saved_bytes == 0
    with pytest.raises(ValueError, match="through flashpool"):
        explain(F.max_pool2d, image, 2)


def test_a_forced_back_end_takes_effect_at_once_and_never_falls_back(image, monkeypatch):
    for name in ("torch", "cpu", ""):
        monkeypatch.setenv("FLASHPOOL_BACKEND", name)
        assert explain(flashpool.max_pool2d, image, 2).backend == (name or "cpu")
    monkeypatch.setenv("FLASHPOOL_BACKEND", "triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match=r"max_pool2d: FLASHPOOL_BACKEND is 'triton', but .* declines"):
        flashpool.max_pool2d(image, 2)


@pytest.mark.parametrize("variable", ["FLASHPOOL_BACKEND", "FLASHPOOL_ISA"])
def test_a_misspelt_setting_is_an_error_even_for_a_cached_call(variable, image, monkeypatch):
    flashpool.max_pool2d(image, 2)
    monkeypatch.setenv(variable, "fastest")
    with pytest.raises(ValueError, match=variable):
        flashpool.max_pool2d(image, 2)


def test_a_device_that_lacks_an_operator_makes_a_round_trip(image, monkeypatch):
    class Remote(torch.Tensor):
        """Stands for a tensor on a device that can only copy."""

        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            if function is torch.Tensor.cpu:
                return arguments[0].as_subclass(torch.Tensor).clone()
            if "pool" in function.__name__:
                raise NotImplementedError(function.__name__)
            return super().__torch_function__(function, types, arguments, keywords)

    monkeypatch.setenv("FLASHPOOL_BACKEND", "torch")
    call = Call("pool", Windows(Kind.ADAPTIVE, image.shape[2:], outputs=(4, 4)), Max())
    launcher = TensorLauncher(
        Operation.POOL, call.on(Form(image.shape, DType.float32, torch.device("xla")), None, None)
    )
    result = torch.empty(2, 3, 4, 4)
    with pytest.warns(FallbackWarning, match="xla: it lacks an operator"):
        launcher.run(image.as_subclass(Remote), result.as_subclass(Remote))
    assert result.equal(F.adaptive_max_pool2d(image, 4))


def test_the_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(_cpu, "plan", lambda *_: Plan("idle", lambda *tensors: None))
    try:
        for length in range(2, dispatch.CACHE_ENTRIES + 50):
            flashpool.max_pool1d(torch.empty(1, length), 2)
        assert max(cache.cache_info().currsize for cache in dispatch._caches) == dispatch.CACHE_ENTRIES
    finally:
        dispatch.forget()


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_what_only_pytorch_can_pool_gets_pytorchs_result(image):
    quantized = torch.quantize_per_tensor(image, 0.1, 128, torch.quint8)
    with pytest.warns(FallbackWarning, match="quantized"):
        for name in ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"):
            assert getattr(flashpool, name)(quantized, 2).equal(getattr(F, name)(quantized, 2))
        with pytest.raises(NotImplementedError, match="min_pool2d: input is quantized"):
            flashpool.min_pool2d(quantized, 2)
        with pytest.raises(NotImplementedError, match="avg_pool2d: input is quantized"):
            flashpool.avg_pool2d(quantized, 2, dilation=2)
    spectrum = torch.fft.fft(image)
    with pytest.warns(FallbackWarning, match="complex"):
        assert_same(flashpool.adaptive_avg_pool2d(spectrum, 1).real, F.adaptive_avg_pool2d(spectrum, 1).real)


@isolated()
def test_a_missing_private_interface_sends_calls_to_pytorch():
    import importlib
    import sys

    for name in [name for name in sys.modules if name.startswith("flashpool")]:
        del sys.modules[name]
    flashpool._torch.operators._library._destroy()
    del torch._C._after_autograd_keyset
    fresh, input = importlib.import_module("flashpool"), torch.randn(2, 3, 6, 8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for name in ("min_pool2d", "avg_pool2d"):
            pools = [getattr(module, name) for module in (fresh, reference)]
            assert_same(*(differentiate(lambda x, pool=pool: pool(x, 3, 2, "same"), input) for pool in pools))
        values, mask = fresh.ops.max_pool2d_with_mask(input.requires_grad_(), 2)
        gradient = fresh.ops.max_pool2d_with_indices_backward(values, input, 2, 2, 0, 1, False, mask)
        assert gradient.equal(*torch.autograd.grad(values, input, values))
    assert len(caught) == 1 and "_after_autograd_keyset" in str(caught[0].message)


VIEWS = {
    "odd offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "slice": lambda x: torch.stack([x, x], -1)[..., 1],
    "channels last": channels_last,
    "slice of channels last": lambda x: channels_last(torch.cat([x, x], 1))[:, x.shape[1] :],
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "expanded": lambda x: x[:1, :, :1].expand_as(x),
    "scalar": lambda x: x.flatten()[0].expand_as(x),
    "overlapping": lambda x: x.contiguous().as_strided(x.shape, (3, 2, 2, 1)),
    "negated lazily": lambda x: torch.complex(x, x).conj().imag,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "pool",
    [
        lambda module, x: module.max_pool2d(x, 3, 2, 1),
        lambda module, x: module.avg_pool2d(x, 2),
        lambda module, x: module.lp_pool2d(x, 2, 2),
        lambda module, x: module.max_unpool2d(x, torch.arange(48).view(6, 8).expand(x.shape), 2),
    ],
)
def test_inputs_and_upstream_gradients_may_be_any_view(view, pool, image):
    input = VIEWS[view](image).requires_grad_()
    upstream = VIEWS[view](torch.randn_like(pool(reference, image)))
    outputs = [pool(module, input) for module in (flashpool, reference)]
    assert_same(*((output, *torch.autograd.grad(output, input, upstream)) for output in outputs))
