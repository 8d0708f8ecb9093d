"""`enable`, `disable` and `enabled`."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.comparing import as_tuple
from support.isolation import isolated, run_python
from support.marks import quick_first
from torch.nn import functional
from torch.nn.functional import max_pool2d as imported_earlier
from torch.utils.checkpoint import checkpoint

import flashpool
from flashpool._engine import dispatch
from flashpool._torch.models import overrides, profitability

pytestmark = pytest.mark.filterwarnings("error::flashpool.FallbackWarning")

CALLS = {
    "max": lambda rank, x: getattr(functional, f"max_pool{rank}d")(x, 3, 2, 1),
    "indices": lambda rank, x: getattr(functional, f"max_pool{rank}d")(x, 2, return_indices=True),
    "avg": lambda rank, x: getattr(functional, f"avg_pool{rank}d")(x, 3, 2, 1, True, False),
    "adaptive_max": lambda rank, x: getattr(functional, f"adaptive_max_pool{rank}d")(x, 3, True),
    "adaptive_avg": lambda rank, x: getattr(functional, f"adaptive_avg_pool{rank}d")(x, 3),
    "lp": lambda rank, x: getattr(functional, f"lp_pool{rank}d")(x, 2, 2),
}


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    flashpool.disable()


def large(*plane):
    """Large enough to gain in the default layout."""
    channels = -(-8 * profitability.FEWEST_ELEMENTS // (2 * math.prod(plane)))
    return torch.randn(2, channels, *plane, generator=torch.Generator().manual_seed(0)).requires_grad_()


def backends(function, *arguments):
    with dispatch.recording() as ran:
        function(*arguments)
    return {choice.backend for choice in ran}


def is_on():
    return backends(imported_earlier, large(16, 16), 2) == {"cpu"}


def differentiate(function, input):
    results = function(input)
    values = results[0] if isinstance(results, tuple) else results
    weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(1))
    return results, torch.autograd.grad(values, input, weights)


def assert_unchanged_by_enabling(function, input, expected_backends):
    wanted = function(input)
    with flashpool.enabled(), dispatch.recording() as ran:
        found = function(input)
    torch.testing.assert_close(found, wanted, check_stride=True)
    assert {choice.backend for choice in ran} == expected_backends


@pytest.mark.parametrize("rank", quick_first(1, [2, 1, 3]))
@pytest.mark.parametrize("family", CALLS)
def test_each_family_is_reached(family, rank):
    def call(input):
        return CALLS[family](rank, input)

    input = large(*(8, 10, 14)[-rank:])
    if (family, rank) == ("max", 1):  # PyTorch's own is vector code.
        input = input.repeat(2, 1, 1)
    assert_unchanged_by_enabling(lambda input: differentiate(call, input), input, {"cpu"})
    assert_unchanged_by_enabling(torch.inference_mode()(call), input, {"cpu"})


def pool(input):
    return imported_earlier(input, 3, 2, 1)


def in_a_thread(input):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(pool, input).result()


def twice_differentiated(input):
    return torch.autograd.grad(pool(input).pow(3).sum(), input, create_graph=True)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: in_a_thread,
        lambda: twice_differentiated,
        lambda: torch.func.grad(lambda input: pool(input).pow(3).sum()),
        lambda: lambda input: torch.vmap(pool)(input),
        lambda: torch.nn.MaxPool2d(3, 2, 1),
        lambda: torch.jit.script(torch.nn.MaxPool2d(3, 2, 1)),
        lambda: lambda input: checkpoint(pool, input, use_reentrant=False),
        lambda: lambda input: pool(input.repeat(4, 1, 1, 1).contiguous(memory_format=torch.channels_last)),
    ],
    ids=["thread", "double backward", "grad", "vmap", "module", "script", "checkpoint", "channels last"],
)
def test_every_route_is_reached(make):
    route = make()
    assert_unchanged_by_enabling(lambda input: differentiate(route, input), large(16, 16), {"cpu"})


@pytest.mark.parametrize("family", ["max", "avg", "adaptive_max"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_checkpoint_may_be_rerun_in_another_state(family, rank):
    input = large(*[6] * rank)

    def loss():
        def block(x):
            return as_tuple(CALLS[family](rank, x))[0].square().sum()

        return checkpoint(block, input, use_reentrant=False)

    wanted, before = torch.autograd.grad(loss(), input), loss()
    with flashpool.enabled():
        assert backends(loss) == {"cpu"}
        within = loss()
        torch.testing.assert_close(torch.autograd.grad(before, input), wanted)
    torch.testing.assert_close(torch.autograd.grad(within, input), wanted)


def test_an_inference_tensor_is_reached_outside_inference_mode():
    with torch.inference_mode():
        input = large(16, 16).detach().clone()
    assert_unchanged_by_enabling(pool, input, {"cpu"})


def test_autocast_gives_pytorchs_dtypes():
    @torch.autocast("cpu")
    def call(input):
        return functional.max_pool3d(input, 2), functional.max_pool2d(input[0].repeat(2, 1, 1, 1), 2)

    assert_unchanged_by_enabling(call, large(8, 10, 14).bfloat16(), {"cpu"})


def test_only_the_mask_is_saved():
    saved = []
    with flashpool.enabled(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        output = pool(large(16, 16))
        functional.avg_pool2d(large(16, 16), 2)
    assert [(tensor.dtype, tensor.numel()) for tensor in saved] == [(torch.uint8, output.numel())]


def test_a_small_call_is_left_to_pytorch():
    input = torch.randn(1, 2, 8, 8, requires_grad=True)
    assert_unchanged_by_enabling(lambda input: differentiate(pool, input), input, set())


@pytest.mark.parametrize(
    ("function", "layout", "left", "taken"),
    [
        (pool, torch.channels_last, 4, 64),
        (lambda input: functional.max_pool1d(input.flatten(2), 4), torch.contiguous_format, 4, 64),
        (lambda input: functional.adaptive_avg_pool2d(input, 1), torch.channels_last, 64, 256),
        (lambda input: functional.avg_pool2d(input, 1, 8), torch.contiguous_format, 8, 64),
    ],
    ids=["channels last", "signal", "global mean", "few windows"],
)
def test_what_pytorch_does_quickly_is_taken_only_at_a_larger_batch(function, layout, left, taken):
    for batch, expected in (left, set()), (taken, {"cpu"}):
        input = torch.randn(batch, 64, 16, 16).contiguous(memory_format=layout)
        assert_unchanged_by_enabling(function, input, expected)


def test_a_global_mean_of_long_planes_is_taken_only_where_pytorch_is_slow():
    input, mean = torch.randn(256, 64, 16, 16), torch.nn.AdaptiveAvgPool2d(1)
    flashpool.enable()
    assert backends(mean, input) == set()
    for slow in input.view(-1, 64, 8, 8), input.bfloat16(), input.clone().requires_grad_():
        assert backends(mean, slow) == {"cpu"}


def test_any_number_of_shapes_is_taken():
    flashpool.enable()
    storage = torch.zeros(2**17)
    for number in range(dispatch.CACHE_ENTRIES + 100):
        height, width = 64 + number // 32, 256 + number % 32
        assert backends(pool, storage[: 2 * height * width].view(1, 2, height, width)) == {"cpu"}


def test_a_declined_call_is_left_to_pytorch_in_silence(monkeypatch):
    complex_input = large(16, 16).detach().cfloat()
    assert_unchanged_by_enabling(lambda input: functional.adaptive_avg_pool2d(input, 1), complex_input, set())
    monkeypatch.setenv("FLASHPOOL_BACKEND", "torch")
    assert_unchanged_by_enabling(lambda input: differentiate(pool, input), large(16, 16), set())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda input: torch.func.jvp(pool, (input,), (input.flip(0),)),
        lambda input: pool(input.detach().to_mkldnn()).to_dense(),
        lambda input: pool(torch.quantize_per_tensor(input.detach(), 0.1, 0, torch.qint8)).dequantize(),
    ],
    ids=["jvp", "mkldnn", "quantized"],
)
def test_what_is_not_a_plain_tensor_is_left_to_pytorch(function):
    assert_unchanged_by_enabling(function, large(16, 16), set())


def test_an_invalid_call_gets_pytorchs_error():
    def message():
        with pytest.raises(RuntimeError) as caught:
            functional.max_pool2d(large(16, 16), 17)
        return str(caught.value)

    wanted = message()
    flashpool.enable()
    assert message() == wanted


@pytest.mark.parametrize("input", [torch.ones(1, 1, 2, requires_grad=True), large(2)], ids=["small", "large"])
def test_a_window_with_no_real_element_is_refused_only_if_a_gradient_is_wanted(input):
    def call(input):
        return functional.max_pool1d(input, 2, 1, 1, 3)

    assert_unchanged_by_enabling(call, input.detach(), set())
    flashpool.enable()
    # Neither of these would run PyTorch's backward if it got through.
    for wanting in (call, lambda input: torch.func.vjp(call, input.detach())):
        with pytest.raises(RuntimeError, match="real element"):
            wanting(input)


def test_compiled_and_exported_graphs_never_hold_the_override():
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    from torch._dynamo.backends.common import aot_autograd

    model = torch.nn.Sequential(torch.nn.MaxPool2d(3, 2, 1), torch.nn.AdaptiveAvgPool2d(3))
    input = large(16, 16)
    wanted = differentiate(model, input)
    flashpool.enable()
    compiled = torch.compile(model, backend=aot_autograd(fw_compiler=keep), fullgraph=True, dynamic=True)
    torch.testing.assert_close(differentiate(compiled, input), wanted)
    graphs.append(torch.export.export(model, (input,)).run_decompositions().graph_module)
    assert len(graphs) == 3
    assert all("aten" in graph.code and "flashpool" not in graph.code for graph in graphs)
    # ONNX export depends on this one being decomposed as ever.
    assert "aten.adaptive_avg_pool2d" not in graphs[-1].code


def test_the_override_is_not_compiled_when_it_runs_between_graphs():
    graphs = []
    uncompiled = torch.compiler.disable(pool, recursive=False)
    compiled = torch.compile(lambda input: uncompiled(input) + 1, backend=lambda g, _: graphs.append(g) or g)
    input = large(16, 16)
    wanted = differentiate(lambda input: pool(input) + 1, input)
    with flashpool.enabled(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo")
        torch.testing.assert_close(differentiate(compiled, input), wanted)
    assert len(graphs) == 1


def test_switching_never_changes_the_dispatcher_again():
    def tables():
        return [torch._C._dispatch_dump(f"aten::{name}") for name in overrides.OVERRIDES]

    flashpool.enable()
    before = tables()
    for switch in (flashpool.disable, flashpool.enable, flashpool.disable):
        switch()
        assert tables() == before


def test_blocks_that_overlap_keep_it_on_until_the_last_ends():
    first, second = flashpool.enabled(), flashpool.enabled()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert is_on()
    second.__exit__(None, None, None)
    assert not is_on()


@isolated()
def test_threads_switch_while_others_pool():
    input = large(16, 16).detach()
    wanted = functional.max_pool2d(input, 2)

    def serve(switch):
        for _ in range(500):
            switch()
            with flashpool.enabled():
                assert functional.max_pool2d(input, 2).equal(wanted)
            assert functional.max_pool2d(input, 2).equal(wanted)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(serve, [int] * 3))
        assert not is_on()
        list(threads.map(serve, [int, int, flashpool.enable, flashpool.disable]))


def test_a_graph_built_while_enabled_is_differentiated_afterwards():
    input = large(16, 16)
    wanted = differentiate(pool, input)
    torch.testing.assert_close(differentiate(flashpool.enabled()(pool), input), wanted)


def test_calls_are_not_counted():
    flashpool.enable()
    flashpool.enable()
    assert is_on()
    flashpool.disable()
    assert not is_on()
    flashpool.disable()


def test_enabled_restores_the_state_that_it_found():
    with pytest.raises(KeyError), flashpool.enabled():
        with flashpool.enabled(["cuda"]):
            assert not is_on()
            assert not torch.inference_mode()(is_on)()
        assert is_on()
        with flashpool.enabled():
            flashpool.disable()
        assert is_on()
        raise KeyError
    assert not is_on()


@isolated()
def test_gpus_are_left_alone_unless_named():
    def gpu_rows():
        rows = torch._C._dispatch_dump_table("aten::max_pool2d").splitlines()
        return [row for row in rows if row.startswith(("CUDA:", "AutogradCUDA:"))]

    before = gpu_rows()
    flashpool.enable()
    assert gpu_rows() == before
    flashpool.enable(["cpu", "cuda"])
    assert gpu_rows() != before


@pytest.mark.parametrize(("devices", "error"), [("cpu", TypeError), (3, TypeError), (["gpu"], ValueError)])
def test_bad_devices_change_nothing(devices, error):
    flashpool.enable()
    with pytest.raises(error, match="enable: devices"):
        flashpool.enable(devices)
    assert is_on()


def test_enabling_says_nothing_and_imports_nothing_slow():
    script = """
import os, sys
os.dup2(1, 2)
import torch, flashpool
flashpool.enable()
torch.nn.functional.max_pool2d(torch.ones(1, 1, 4, 4), 2)
print([name for name in ("torch._dynamo", "torch.distributed.tensor", "torch.onnx") if name in sys.modules])
"""
    assert run_python("-c", script) == "[]\n"
