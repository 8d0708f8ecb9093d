"""A call that PyTorch can express is recorded as PyTorch's own, so tools that read graphs see no change."""

import copy
import io
from functools import partial

import pytest
import torch
from support import statistics
from support.isolation import isolated
from support.marks import quick_first
from support.zoo import ADDED, FRACTIONAL, PYTORCHS, Cage, Zoo, draw_inputs, pool, run_onnx
from torch import nn
from torch.nn import functional

import flashpool
from flashpool._core.reductions.reading import STATISTICS

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)

STANDARD = PYTORCHS + FRACTIONAL


def kinds(graph):
    return [node.kind() for node in graph.nodes() if node.kind() not in ("prim::Constant", "prim::GetAttr")]


def by_fx(module, input):
    class ThroughModules(torch.fx.Tracer):
        def is_leaf_module(self, *_):
            return False

    return [node.target for node in ThroughModules().trace(module).nodes]


RECORDERS = {
    "fx": by_fx,
    "script": lambda module, input: kinds(torch.jit.script(module).inlined_graph),
    "trace": lambda module, input: kinds(
        torch.jit.trace(module, input, check_trace=False, strict=False).inlined_graph
    ),
    "export": lambda module, input: [
        node.target for node in torch.export.export(module, (input,)).graph.nodes
    ],
}


@pytest.mark.parametrize("recorder", quick_first(1, RECORDERS))
def test_a_converted_module_is_recorded_as_it_was(recorder):
    def is_recordable(each):
        """PyTorch cannot script a size of None, and can neither script nor trace this unpooling."""
        sizes = each.arguments.get("output_size")
        if recorder == "script" and isinstance(sizes, tuple) and None in sizes:
            return False
        return not ("Unpool" in each.module and recorder in ("script", "trace"))

    pools = list(filter(is_recordable, STANDARD))
    for each, input in zip(pools, draw_inputs(pools), strict=True):
        plain = Cage(each, nn)
        converted = flashpool.convert(copy.deepcopy(plain))
        assert RECORDERS[recorder](converted, input) == RECORDERS[recorder](plain, input), each


def convolutions_around(pooling):
    return nn.Sequential(nn.Conv2d(3, 8, 3), pooling, nn.Conv2d(8, 8, 3)).eval()


LAYERS = [nn.MaxPool2d(2), nn.AvgPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(4)]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
@pytest.mark.slow
def test_quantization_runs_through_a_converted_pool(layer):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    model, input = convolutions_around(layer), torch.randn(2, 3, 16, 16)

    def quantized(model):
        prepared = quantize_fx.prepare_fx(model, get_default_qconfig_mapping(), (input,))
        prepared(input)
        return quantize_fx.convert_fx(prepared)

    ours = quantized(flashpool.convert(copy.deepcopy(model)))
    assert [node.target for node in ours.graph.nodes].count("dequantize") == 1
    theirs = quantized(model)
    assert ours.code == theirs.code
    # The scales were calibrated on our kernels, which round an average differently.
    torch.testing.assert_close(
        ours(input), theirs(input), rtol=1e-4, atol=1.01 * theirs.get_submodule("2").scale
    )


QUANTIZED = [
    (nn.AvgPool1d(10, ceil_mode=True), (8, 600, 7)),
    (nn.MaxPool1d(2), (2, 3, 8)),
    (nn.MaxPool2d(3, 2, 1), (2, 3, 8, 8)),
    (nn.AvgPool3d(2), (2, 3, 4, 4, 4)),
    (nn.AdaptiveAvgPool2d((2, 3)), (2, 3, 8, 8)),
]


@pytest.mark.parametrize(("layer", "shape"), QUANTIZED, ids=str)
@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8], ids=str)
def test_a_quantized_input_is_traced(layer, shape, dtype):
    input = torch.quantize_per_tensor(torch.randn(shape), 0.05, 10, dtype)
    traced = torch.jit.trace(flashpool.convert(copy.deepcopy(layer)), input)
    assert traced(input).equal(layer(input))
    assert kinds(traced.inlined_graph) == kinds(torch.jit.trace(layer, input).inlined_graph)


def test_an_input_in_onednns_format_is_traced():
    layer, input = nn.MaxPool2d(2), torch.randn(2, 3, 8, 8)
    traced = torch.jit.trace(flashpool.convert(copy.deepcopy(layer)), input.to_mkldnn(), check_trace=False)
    assert traced(input.to_mkldnn()).to_dense().equal(layer(input))


@pytest.mark.parametrize("recorder", quick_first(1, ["trace", "export", "strict export"]))
def test_a_graph_that_is_saved_under_autocast_gives_what_eager_code_gives(recorder):
    pools = [
        *STANDARD,
        *ADDED,
        pool("AvgPool3d", kernel_size=2),
        pool("LPPool3d", norm_type=2, kernel_size=2),
    ]
    model, inputs = Zoo(pools), [each.detach().bfloat16() for each in draw_inputs(pools)]
    model.bfloat16()
    with torch.autocast("cpu"), torch.jit.optimized_execution(False):
        if recorder == "trace":
            graph = torch.jit.trace(model, (inputs,), check_trace=False, strict=False)
        else:
            graph = torch.export.export(model, (inputs,), strict=recorder != "export").module()
        results = model(inputs)
        torch.testing.assert_close(graph(inputs), results, rtol=0.02, atol=1e-5)
    assert results[-2].dtype == torch.float32


def test_the_last_nan_wins_a_minimum_of_an_fx_graph():
    module = flashpool.nn.MinPool2d(3, 2, "same", return_indices=True)
    input = torch.randn(2, 3, 7, 8, generator=torch.Generator().manual_seed(0))
    input = input.masked_fill(input > 0.5, torch.nan).requires_grad_()
    found = [pool(input) for pool in (torch.fx.symbolic_trace(module), module)]
    torch.testing.assert_close(
        *[(*each, torch.autograd.grad(each[0].sum(), input)) for each in found], equal_nan=True
    )


def calling(library):
    class Calls(nn.Module):
        def forward(self, input):
            input = library.avg_pool2d(library.max_pool2d(input, 2), (2, 2), 1, 1)
            return library.adaptive_avg_pool2d(library.max_pool2d(input, 3, 1, [1, 1], ceil_mode=True), 4)

    return Calls()


@isolated()
def test_a_script_is_optimized_as_the_plain_one_is():
    """TorchScript remembers a function as unoptimized, if another test ran it with optimization off."""

    def optimized(pooling):
        return kinds(torch.jit.optimize_for_inference(torch.jit.script(convolutions_around(pooling))).graph)

    for layer in LAYERS:
        assert optimized(flashpool.convert(copy.deepcopy(layer))) == optimized(layer)
    assert optimized(calling(flashpool)) == optimized(calling(functional))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: flashpool.avg_pool2d(x, x.shape[2:]),
        lambda x: flashpool.max_pool2d(x, (x.size(2), 2)),
        lambda x: flashpool.lp_pool2d(x, 2, x.size(2)),
        lambda x: flashpool.adaptive_max_pool2d(x, x.shape[:2]),
        lambda x: flashpool.min_pool2d(x, x.shape[2:]),
        lambda x: flashpool.avg_pool2d(x, 2, x.shape[:2], dilation=2),
        lambda x: flashpool.pool(x, "std", x.shape[2:], mask=x > -1),
        lambda x: flashpool.max_pool2d(x, x.shape[2:], 1, "same"),
        lambda x: flashpool.avg_pool2d(x, (x.size(2) // 2, 3), 1, "same_lower", count_include_pad=False),
        lambda x: flashpool.avg_pool2d(x, 3, x.shape[:2], "same"),
    ],
)
def test_an_fx_graph_takes_a_window_from_a_shape(call):
    graph = torch.fx.symbolic_trace(call)
    for input in torch.randn(2, 3, 6, 8), torch.randn(1, 2, 5, 7):
        torch.testing.assert_close(graph(input), call(input))


@pytest.mark.slow
def test_onnx_takes_an_input_without_a_batch():
    pools = [
        pool("MaxPool2d", kernel_size=5, stride=1, padding=2),
        pool("MinPool1d", kernel_size=2, return_indices=True),
        pool("AvgPool3d", kernel_size=2),
        pool("LPPool2d", norm_type=2, kernel_size=2),
        pool("AdaptiveAvgPool2d", output_size=1),
        pool("AdaptiveMaxPool2d", output_size=(3, 4)),
        pool("MaxUnpool2d", kernel_size=2),
    ]
    for each, input in zip(pools, draw_inputs(pools), strict=True):
        module, file = Cage(each, flashpool.nn), io.BytesIO()
        torch.onnx.export(module, (input[0],), file, dynamo=False)
        torch.testing.assert_close(run_onnx(file.getvalue(), [input[0]]), module(input[0]), msg=str(each))


class Statistics(nn.Module):
    def __init__(self, reductions=STATISTICS):
        super().__init__()
        self.reductions = reductions

    def forward(self, input, mask):
        return [
            result
            for reduce in self.reductions
            for pool in [partial(flashpool.pool, input, reduce, **statistics.required(reduce))]
            for result in (
                pool((3, 2), 2, "same", padding_mode="symmetric", skip_nan=True),
                pool((None,), mask=mask, empty=-1.0),
            )
        ]


def statistics_inputs(height, width):
    mask = torch.rand(height, width) < 0.4
    mask[0] = False
    return torch.randn(2, height, width, requires_grad=True), mask


def assert_same_statistics(model, recorded):
    for inputs in statistics_inputs(7, 9), statistics_inputs(8, 12):
        found, wanted = recorded(*inputs), model(*inputs)
        torch.testing.assert_close(found, wanted)
        totals = (sum(each.clamp(min=-99).square().sum() for each in side) for side in (found, wanted))
        torch.testing.assert_close(
            *(torch.autograd.grad(total, inputs[0]) for total in totals), rtol=1e-4, atol=1e-4
        )


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.slow
def test_pool_is_traced_as_pytorchs_operators():
    traced = torch.jit.trace(Statistics(), statistics_inputs(7, 9), check_trace=False, strict=False)
    assert "flashpool::" not in str(traced.inlined_graph)
    with torch.jit.optimized_execution(False):
        assert_same_statistics(Statistics(), traced)


@pytest.mark.slow
def test_pool_is_exported_as_pytorchs_operators():
    size = torch.export.Dim.DYNAMIC
    shapes = {1: size, 2: size}, {0: size, 1: size}
    program = torch.export.export(Statistics(), statistics_inputs(7, 9), dynamic_shapes=shapes)
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    assert_same_statistics(Statistics(), program.module())


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_pool_is_exported_to_onnx(dynamo, tmp_path):
    inputs, model = statistics_inputs(7, 9), Statistics().eval()
    torch.onnx.export(
        model, inputs, tmp_path / "model.onnx", dynamo=dynamo, verbose=False, external_data=False
    )
    torch.testing.assert_close(run_onnx((tmp_path / "model.onnx").read_bytes(), inputs), model(*inputs))


class SamePadding(nn.Module):
    def forward(self, input):
        windows = [((5, 5), 1, "same"), ((3, 3), 2, "same"), ((3,), 2, "same_lower")]
        return [flashpool.pool(input, name, *window) for name in ("min", "max", "mean") for window in windows]


def test_a_trace_of_pool_works_out_its_padding_for_each_size():
    """At the size that is traced, the padding happens to be the same on both sides."""
    traced, input = (
        torch.jit.trace(SamePadding(), torch.randn(2, 9, 11), strict=False),
        torch.randn(2, 12, 14),
    )
    torch.testing.assert_close(traced(input), SamePadding()(input))


@pytest.mark.slow
def test_pool_is_exported_to_onnx_with_dynamic_axes_by_the_older_exporter():
    model, file, axes = SamePadding(), io.BytesIO(), {"x": {0: "n", 1: "h", 2: "w"}}
    torch.onnx.export(
        model, (torch.randn(2, 9, 11),), file, dynamo=False, input_names=["x"], dynamic_axes=axes
    )
    for input in torch.randn(2, 9, 11), torch.randn(3, 12, 14):
        torch.testing.assert_close(run_onnx(file.getvalue(), [input]), model(input))


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_sums_large_integers_exactly(dynamo, tmp_path):
    model = nn.Sequential(flashpool.nn.Pool("sum", (2,), 1), flashpool.nn.AvgPool1d(2)).eval()
    input = 2**60 + torch.tensor([[[1, 2, 5, 7, 4]]])
    torch.onnx.export(
        model, (input,), tmp_path / "model.onnx", dynamo=dynamo, verbose=False, external_data=False
    )
    assert run_onnx((tmp_path / "model.onnx").read_bytes(), [input])[0].tolist() == [
        [[2**61 + 5, 2**61 + 11]]
    ]


@pytest.mark.slow
def test_pool_compiles_whole_to_our_kernels():
    model = Statistics(["max", "mean", "std", "median"])
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with flashpool._engine.dispatch.recording() as ran:
        compiled(*statistics_inputs(7, 9))
    assert {choice.backend for choice in ran} == {"cpu"}
    assert_same_statistics(model, compiled)
