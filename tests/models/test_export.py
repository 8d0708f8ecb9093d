"""Saved graphs hold PyTorch's operators alone, and give the oracle's values and gradients."""

import io

import onnx
import pytest
import torch
from support import reference
from support.isolation import run_python
from support.zoo import ADDED, FRACTIONAL, INTEGRAL, PYTORCHS, Zoo, assert_right, draw_inputs, pool, run_onnx

import flashpool
from flashpool._engine import dispatch

pytestmark = pytest.mark.filterwarnings(
    "error::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

FLOATING = PYTORCHS + ADDED + FRACTIONAL
EVERY = FLOATING + INTEGRAL
IN_ONNX = PYTORCHS + ADDED + INTEGRAL
OTHER_SIZES = (8, 12, 14)
# Tracing with symbols is slow, so these stand for the rest.
SIZE_DEPENDENT = [
    pool("MaxPool2d", kernel_size=3, stride=2, padding="same"),
    pool("AvgPool1d", kernel_size=4, stride=3, padding="same_lower", count_include_pad=False),
    pool("AdaptiveAvgPool2d", output_size=(4, 5)),
    pool("MaxUnpool2d", kernel_size=2),
]

LOAD_WITHOUT_FLASHPOOL = """
import sys, torch
sys.modules["flashpool"] = None  # Importing it is now an error.
inputs = torch.load("inputs.pt")
models = [torch.jit.load("script.pt"), torch.jit.load("trace.pt"), torch.load("fx.pt", weights_only=False)]
models.append(torch.export.load("export.pt2").module())
torch.save([model(inputs) for model in models], "results.pt")
"""


def trace(model, inputs):
    return torch.jit.trace(model, (inputs,), check_trace=False, strict=False)


def dynamic_planes(inputs):
    return ([dict.fromkeys(range(2, input.dim()), torch.export.Dim.DYNAMIC) for input in inputs],)


def assert_right_at_two_sizes(pools, model):
    for inputs in (draw_inputs(pools), draw_inputs(pools, OTHER_SIZES)):
        assert_right(pools, inputs, model(inputs))


def test_a_scripted_model_serves_any_size():
    # Optimizing a graph this large takes longer than the rest of the test.
    with torch.jit.optimized_execution(False):
        # A script has no dtypes, so where PyTorch takes the arguments, it takes only PyTorch's dtypes.
        pools = [each for each in EVERY if each.dtype != torch.int32]
        assert_right_at_two_sizes(pools, torch.jit.script(Zoo(pools)))


def test_a_traced_model_serves_any_size():
    assert_right_at_two_sizes(EVERY, trace(Zoo(EVERY), draw_inputs(EVERY)))


def test_an_fx_graph_serves_any_size():
    assert_right_at_two_sizes(FLOATING, torch.fx.symbolic_trace(Zoo(FLOATING)))


def test_an_fx_graph_never_gives_integers_a_floats_treatment():
    mask = torch.tensor([[0, 200, 7, 255, 3]], dtype=torch.uint8)
    smallest = torch.fx.symbolic_trace(flashpool.nn.MinPool1d(2, 1))
    assert smallest(mask).tolist() == [[0, 7, 7, 3]]
    average = torch.fx.symbolic_trace(flashpool.nn.AvgPool1d(2, padding="same"))
    with pytest.raises(AssertionError, match="for floats"):
        average(mask.long())


@pytest.mark.parametrize(("pools", "strict"), [(EVERY, False), (EVERY[::5], True)], ids=["plain", "strict"])
def test_an_exported_model_holds_only_atens_operators(pools, strict):
    inputs = draw_inputs(pools)
    program = torch.export.export(Zoo(pools), (inputs,), strict=strict)
    assert {getattr(node.target, "namespace", "aten") for node in program.graph.nodes} == {"aten"}
    assert_right(pools, inputs, program.module()(inputs))


def test_a_converted_model_exports_to_the_graph_that_it_had():
    nn = torch.nn
    model = nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d((2, 3)))

    def operators():
        return [node.target for node in torch.export.export(model, (torch.ones(1, 2, 20, 20),)).graph.nodes]

    before = operators()
    flashpool.convert(model)
    assert operators() == before


@pytest.mark.slow
def test_saved_graphs_load_without_flashpool(tmp_path):
    pools = [PYTORCHS[1], *SIZE_DEPENDENT, ADDED[4]]
    model, inputs = flashpool.convert(Zoo(pools)), draw_inputs(pools)
    torch.jit.script(model).save(tmp_path / "script.pt")
    trace(model, inputs).save(tmp_path / "trace.pt")
    torch.save(torch.fx.symbolic_trace(model), tmp_path / "fx.pt")
    torch.export.save(torch.export.export(model, (inputs,)), tmp_path / "export.pt2")
    torch.save(inputs, tmp_path / "inputs.pt")
    run_python("-c", LOAD_WITHOUT_FLASHPOOL, folder=tmp_path)
    script, traced, fx, exported = torch.load(tmp_path / "results.pt")
    for results in script, traced, fx, exported:
        assert_right(pools, inputs, results, gradients=False)


@pytest.mark.slow
def test_onnx_runtime_agrees():
    inputs = draw_inputs(IN_ONNX)
    model = torch.onnx.export(Zoo(IN_ONNX).eval(), (inputs,), verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    onnx.checker.check_model(model, full_check=True)
    assert_right(IN_ONNX, inputs, run_onnx(model.SerializeToString(), inputs), gradients=False)


@pytest.mark.slow
def test_onnx_runtime_agrees_at_a_size_that_was_not_exported():
    inputs = draw_inputs(SIZE_DEPENDENT)
    program = torch.onnx.export(
        Zoo(SIZE_DEPENDENT).eval(), (inputs,), dynamic_shapes=dynamic_planes(inputs), verbose=False
    )
    assert_right_at_two_sizes(SIZE_DEPENDENT, program.exported_program.module())
    inputs = draw_inputs(SIZE_DEPENDENT, OTHER_SIZES)
    results = run_onnx(program.model_proto.SerializeToString(), inputs)
    assert_right(SIZE_DEPENDENT, inputs, results, gradients=False)


@pytest.mark.slow
def test_onnx_runtime_agrees_with_the_torchscript_exporter():
    inputs, file = draw_inputs(IN_ONNX), io.BytesIO()
    torch.onnx.export(Zoo(IN_ONNX).eval(), (inputs,), file, dynamo=False)
    assert_right(IN_ONNX, inputs, run_onnx(file.getvalue(), inputs), gradients=False)


@pytest.mark.slow
def test_added_features_compile_to_our_kernels():
    pools = [ADDED[1], ADDED[4], ADDED[6], ADDED[9], ADDED[11], INTEGRAL[0]]
    compiled = torch.compile(Zoo(pools), fullgraph=True, dynamic=True)
    with dispatch.recording() as ran:
        assert_right_at_two_sizes(pools, compiled)
    assert {choice.backend for choice in ran} == {"cpu"}


def calls_of(library):
    def calls(input):
        values, indices = library.min_pool2d(input, [2, 3], padding=[(0, 1), (2, 0)], return_indices=True)
        return [
            values,
            indices,
            library.avg_pool2d(input, 3, 2, "same", count_include_pad=False, dilation=2),
            library.lp_pool2d(input, 2, (2, 2)),
            library.adaptive_max_pool2d(input, [3, 4]),
            library.fractional_max_pool2d(input, 2, None, 0.5, False, torch.full((2, 3, 2), 0.4)),
        ]

    return calls


def test_a_function_that_calls_ours_can_be_scripted():
    (input,) = draw_inputs([PYTORCHS[1]])
    torch.testing.assert_close(torch.jit.script(calls_of(flashpool))(input), calls_of(reference)(input))


@pytest.mark.parametrize(
    ("padding", "message"),
    [("sane", "not 'same'"), (((3, 0),), "axis 0.*real element"), (((-1, 0),), "axis 0.*negative")],
)
def test_a_scripted_model_refuses_bad_padding(padding, message):
    with pytest.raises(torch.jit.Error, match=message):
        torch.jit.script(flashpool.nn.MaxPool1d(2, padding=padding))(torch.ones(1, 5))


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("special", [-torch.inf, torch.nan])
def test_padding_never_wins_a_window_of_a_saved_graph(special, dilation):
    pools = [
        pool("MaxPool2d", kernel_size=3, padding=((2, 1), (1, 2)), dilation=dilation, return_indices=True)
    ]
    input = torch.full((1, 1, 7, 8), special, requires_grad=True)
    values, indices = trace(Zoo(pools), [input])([input])
    wanted, wanted_indices = reference.max_pool2d(input, **pools[0].arguments)
    assert torch.equal(indices, wanted_indices)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), input) for each in (values, wanted)))
