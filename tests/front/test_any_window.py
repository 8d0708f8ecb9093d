"""`dim`, footprints, weights and padding modes: against NumPy window by window, and under every transform."""

import math

import numpy as np
import pytest
import torch
from support import any_window
from support.comparing import assert_same, differentiate
from support.kernels import forced
from support.marks import quick_first

import flashpool
from flashpool import pool
from flashpool._engine import dispatch
from flashpool._jit import launch

CROSS = [[0, 1, 0], [1, 1, 1], [0, 1, 0]]
BELL = [1.0, 2.0, 1.0]
CALLS = {
    "weighted var": ("var", {"weights": (BELL, [3, 1]), "padding_mode": ("reflect", None), "dim": (2, 0)}),
    "footprint max": ("max", {"footprint": CROSS, "padding_mode": "constant", "fill": 0.5}),
    "footprint quantile": ("quantile", {"footprint": CROSS, "q": 0.3, "min_count": 4, "empty": 0}),
    "weighted sum": ("sum", {"weights": ([1, 0, -1], None), "padding_mode": "circular"}),
    "both mean": ("mean", {"weights": (BELL, BELL), "footprint": CROSS, "skip_nan": True}),
    "footprint logsumexp": ("logsumexp", {"footprint": [1, 0, 1, 1], "dim": 1, "dilation": 2}),
}


def call(name, convert=lambda taps: taps):
    reduce, arguments = CALLS[name]
    arguments = dict(arguments)
    if "footprint" in arguments:
        arguments["footprint"] = convert(arguments["footprint"])
    if "weights" in arguments:
        arguments["weights"] = [each and convert(each) for each in arguments["weights"]]
    return lambda input: pool(input, reduce, stride=1, padding="same", **arguments)


def volume(*shape):
    return torch.randn(shape or (3, 4, 5), dtype=torch.float64)


@pytest.mark.parametrize("seed", quick_first(5, range(40)))
def test_arrays_equal_numpy_window_by_window(seed):
    with dispatch.recording() as ran:
        any_window.check(*any_window.draw(seed, elements=(30, 400)))
    assert {choice.backend for choice in ran} == {"cpu"}


@pytest.mark.parametrize("seed", quick_first(3, range(24)))
def test_gradients_of_kernels_and_decompositions_agree(seed):
    any_window.check_gradient(*any_window.draw(seed, dtypes=["float64"], elements=(30, 200)))


SLABS = {
    "mirrored": ("sum", {"padding_mode": "symmetric"}),
    "strided depth": ("mean", {"stride": [2, 1, 1], "skip_nan": True}),
    "strided": ("sum", {"stride": [3, 2, 2]}),
    "dilated": ("var", {"dilation": [2, 1, 1]}),
    "apart": ("mean", {"stride": [6, 1, 1], "padding_mode": "reflect"}),
}


@pytest.mark.parametrize("name", quick_first(2, SLABS))
def test_a_weighted_volume_of_several_slabs(name):
    reduce, arguments = SLABS[name]
    rng = np.random.default_rng(0)
    input, kernel = rng.random((2, 37, 5, 70)), [5, 3, 2]
    arguments = {"stride": [1] * 3, "dilation": [1] * 3, "padding": [(3, 2), (1, 1), (0, 1)]} | arguments
    arguments |= {"kernel_size": kernel, "dim": [1, 2, 3], "weights": [rng.random(taps) for taps in kernel]}
    arguments |= {"padding_mode": [arguments.get("padding_mode")] * 3, "empty": 1}
    with forced("weighted"), dispatch.recording() as ran:
        any_window.check(input, reduce, arguments)
        assert {choice.kernel for choice in ran} == {"weighted"}
        any_window.check_gradient(input, reduce, arguments)


@pytest.mark.parametrize("name", quick_first(2, CALLS))
def test_derivatives_of_second_order_and_in_forward_mode(name):
    input = volume().requires_grad_()
    assert torch.autograd.gradcheck(call(name), input, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call(name), input, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", quick_first(2, CALLS))
def test_gradients_for_each_sample(name):
    inputs, gradient = volume(2, 3, 4, 5), torch.func.grad(lambda x: call(name)(x).square().sum())
    assert_same(torch.vmap(gradient)(inputs), torch.stack([gradient(each) for each in inputs]))


@pytest.mark.parametrize("convert", quick_first(1, [torch.tensor, list, np.array]))
@pytest.mark.parametrize("name", quick_first(2, CALLS))
def test_compiled_code_runs_our_kernels(name, convert):
    torch._dynamo.reset()
    function = call(name, convert)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=convert is list)
    for input in volume(), volume(4, 6, 7):
        with dispatch.recording() as ran:
            found = differentiate(compiled, input)
        assert ran and {choice.backend for choice in ran} == {"cpu"}
        assert_same(found, differentiate(function, input))


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_an_exported_module_has_only_pytorchs_operators(name):
    reduce, arguments = CALLS[name]
    module, size = flashpool.nn.Pool(reduce, stride=1, padding="same", **arguments), torch.export.Dim.DYNAMIC
    program = torch.export.export(module, (volume(5, 8, 9),), dynamic_shapes=[[size] * 3])
    assert "flashpool" not in {getattr(node.target, "namespace", None) for node in program.graph.nodes}
    input = volume(6, 9, 11)
    assert_same(differentiate(program.module(), input), differentiate(call(name), input))


def test_padding_is_not_read_from_a_storage_that_has_been_freed():
    input = torch.ones(90, 90)
    input.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"^pool: input"):
        pool(input, "sum", (3, 3), 1, 1, padding_mode="reflect")


def test_weights_that_change_are_read_again():
    weights, signal = torch.tensor([1.0, 1.0]), torch.tensor([1.0, 10.0])
    compiled = torch.compile(lambda: pool(signal, "sum", weights=weights), backend="eager", fullgraph=True)
    for function in compiled, lambda: pool(signal, "sum", weights=weights):
        weights[1] += 1
        assert function().item() == 1 + 10 * weights[1]


def test_a_new_radius_or_sigma_needs_no_compile():
    image = np.ones((300, 300), np.float32)

    def kernels(radius):
        taps = np.arange(-radius, radius + 1)
        pool(image, "min", stride=1, padding="same", footprint=np.hypot(*np.ix_(taps, taps)) <= radius)
        bell = np.exp(-((taps / radius) ** 2))
        pool(image, "mean", stride=1, padding="same", weights=(bell, bell), padding_mode="symmetric")
        return launch._compile.cache_info().misses

    assert kernels(4) == kernels(5) == kernels(9)


@pytest.mark.parametrize("library", [np.zeros, torch.zeros])
def test_an_empty_series_gives_an_empty_result(library):
    assert pool(library((3, 0)), "median", (5,), 1, "same", padding_mode="reflect").shape == (3, 0)


def test_the_result_lies_in_memory_as_the_input_does():
    cube = np.asfortranarray(np.ones((4, 5, 6)))
    assert pool(cube, "max", (2, 2)).flags.f_contiguous


@pytest.mark.parametrize(
    ("reduce", "arguments", "error", "message"),
    [
        ("max", {"weights": BELL}, ValueError, "weights go with .* not 'max'"),
        ("mean", {"weights": [1, -1]}, ValueError, "weights holds -1.0, but only a sum's"),
        ("sum", {"weights": [1, math.nan]}, ValueError, "weights holds nan"),
        ("sum", {"weights": np.ones((2, 2))}, ValueError, "weights is .* a vector, or None, for each"),
        ("sum", {"weights": ["a"]}, TypeError, "weights is .* real numbers"),
        ("sum", {"weights": BELL, "kernel_size": (2,)}, ValueError, r"weights has .* \(3,\)"),
        ("var", {"weights": BELL, "correction": 1}, ValueError, "correction is 1.* with weights"),
        ("max", {"footprint": [0, 0]}, ValueError, "footprint holds no True"),
        ("max", {"footprint": [1, 2]}, ValueError, "footprint holds 2"),
        ("max", {"footprint": [[1, 1], [1]]}, ValueError, "footprint is .* of one length"),
        ("max", {"footprint": []}, ValueError, "footprint has the sizes"),
        ("max", {"footprint": CROSS, "kernel_size": (3, 2)}, ValueError, r"footprint has shape \(3, 3\)"),
        ("max", {"kernel_size": 2, "dim": 2}, IndexError, "dim is 2"),
        ("max", {"kernel_size": 2, "dim": (0, -2)}, ValueError, "dim is .* different axes"),
        ("max", {"kernel_size": (2, 2), "dim": 0}, ValueError, "dim is 0.* 2 axes"),
        ("max", {"kernel_size": (2,), "fill": 1}, ValueError, "fill is 1.*'constant'"),
        ("max", {"kernel_size": (2,), "padding_mode": ("reflect",) * 2}, ValueError, "padding_mode is"),
        ("max", {"kernel_size": (2,), "q": 0.5}, ValueError, "q is 0.5"),
        ("max", {"kernel_size": (2,), "min_count": -1}, ValueError, "min_count is -1"),
        ("quantile", {"kernel_size": (2,)}, ValueError, "q is None"),
        ("quantile", {"kernel_size": (2,), "q": 50}, ValueError, "q is 50.* 0 to 1"),
        ("median", {"kernel_size": (2,), "interpolation": "mean"}, ValueError, "interpolation is 'mean'"),
    ],
)
def test_a_bad_argument_is_named(reduce, arguments, error, message):
    with pytest.raises(error, match=f"^pool: {message}"):
        pool(torch.ones(4, 6), reduce, **arguments)


@pytest.mark.parametrize("reduce", quick_first(2, ["std", "prod", "var", "logsumexp"]))
@pytest.mark.parametrize("way", ["cpu", "torch", "traced"])
def test_no_nan_flows_back_from_a_group_with_too_few_elements(reduce, way, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", way.replace("traced", "torch"))
    signal = torch.tensor([2.0, math.nan, 3.0, 5.0, 4.0, 7.0], dtype=torch.float64)
    index, gather = torch.tensor([0, 0, 1, 1, 1, 2, 2, 2]), torch.tensor([0, 1, 1, 2, 3, 3, 4, 5])
    functions = (
        lambda x: pool(x, reduce, (3,), 2, [(1, 0)], min_count=3, empty=0),
        lambda x: flashpool.segment_pool(x, index, reduce, gather=gather, size=3, min_count=3),
    )
    for function in functions:
        function = torch.jit.trace(function, signal, check_trace=False) if way == "traced" else function
        values, gradient = differentiate(function, signal)
        assert values.isnan().tolist() == [False, True, False]
        assert gradient[0] == 0 and gradient[2:].isnan().tolist() == [True, True, False, False]


def test_a_nan_beside_zeros_reaches_the_gradient_of_a_product(monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")
    _, gradient = differentiate(lambda x: pool(x, "prod", (4,)), torch.tensor([0.0, 0.0, 2.0, math.nan]))
    assert gradient[:3].isnan().all()
