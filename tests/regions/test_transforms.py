"""Region pooling under autograd's higher orders, autocast, torch.func, torch.compile and the exporters."""

import io
import random

import pytest
import torch
from support import regions
from support.comparing import assert_same, differentiate
from support.tensors import channels_last

import flashpool
from flashpool._engine import dispatch

POOLS = {
    "fixed": flashpool.nn.RoIAlign((2, 3), 0.5, 2),
    "adaptive": flashpool.nn.RoIAlign((2, 3), 0.5, aligned=True),
    "max": flashpool.nn.RoIPool((2, 3), 0.5),
}
each_pool = pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)


def draw(count=4, shape=(2, 5, 7, 8), dtype=torch.float32, kinds=regions.KINDS):
    input = torch.randn(shape, generator=torch.Generator().manual_seed(count), dtype=dtype)
    return input, regions.draw_boxes(random.Random(count), count, shape, 0.5, kinds, dtype)


@each_pool
def test_derivatives_of_every_mode_run_on_our_kernels(pool):
    input, boxes = draw(shape=(2, 2, 4, 5), dtype=torch.float64, kinds=("overhanging",))
    arguments = lambda x: pool(x, boxes) ** 2, input.requires_grad_()
    with dispatch.recording() as ran:
        assert torch.autograd.gradcheck(*arguments, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(*arguments, check_fwd_over_rev=True, fast_mode=True)
    assert {choice.backend for choice in ran} == {"cpu"}


@each_pool
def test_the_fallback_has_the_same_second_derivative(pool, monkeypatch):
    input, boxes = draw(dtype=torch.float64, shape=(2, 2, 4, 5))

    def curvature():
        return torch.autograd.functional.hvp(lambda x: pool(x, boxes).pow(3).sum(), input, input.cos())

    expected = curvature()
    monkeypatch.setenv("FLASHPOOL_BACKEND", "torch")
    assert_same(curvature(), expected)


@each_pool
def test_boxes_get_no_gradient(pool):
    input, boxes = draw()
    pool(input.requires_grad_(), boxes.requires_grad_()).sum().backward()
    assert boxes.grad is None and not pool(input.detach(), boxes).requires_grad


@each_pool
def test_vmap_maps_over_maps_and_boxes(pool):
    (first, some), (second, others) = draw(), draw(5)
    maps, boxes = torch.stack([first, second]), torch.stack([some, others[:4]])
    gradient = torch.func.grad(lambda x, rows: pool(x, rows).square().sum())
    for function in (pool, gradient):
        assert torch.vmap(function)(maps, boxes).equal(torch.stack(list(map(function, maps, boxes))))


@each_pool
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("boxes_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_autocast_keeps_the_dtype_of_the_map(pool, dtype, boxes_dtype, backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    input, boxes = draw()
    input, boxes = input.to(dtype), boxes.to(boxes_dtype)
    with torch.autocast("cpu"):
        results = differentiate(lambda x: pool(x, boxes), input)
    assert [result.dtype for result in results] == [dtype, dtype]
    assert_same(results, differentiate(lambda x: pool(x, boxes.float()), input), exact=True)


@each_pool
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_every_number_of_boxes(pool, backend):
    torch.compiler.reset()

    def head(input, boxes):
        return pool(input * 2, boxes) + 1

    compiled = torch.compile(head, backend=backend, fullgraph=True, dynamic=True)
    for count, shape in ((4, (2, 6, 7, 8)), (11, (2, 6, 9, 12)), (40, (3, 6, 5, 4))):
        input, boxes = draw(count, shape)
        with dispatch.recording() as ran, torch._dynamo.config.patch(error_on_recompile=True):
            results = differentiate(lambda x: compiled(x, boxes), channels_last(input))  # noqa: B023
        assert [choice.kernel for choice in ran] == ["sort_boxes+regions", "sort_boxes+regions_backward"]
        assert_same(results, differentiate(lambda x: head(x, boxes), input))  # noqa: B023


@each_pool
def test_a_compiled_graph_may_choose_its_own_boxes(pool):
    torch.compiler.reset()

    def head(input, corners, scores):
        return pool(input, [corners[scores > 0], corners[:2]])

    compiled = torch.compile(head, backend="aot_eager", fullgraph=True)
    input, boxes = draw(6)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for scores in (torch.arange(6) - 2, torch.zeros(6, dtype=torch.int64)):
            assert compiled(input, boxes[:, 1:], scores).equal(head(input, boxes[:, 1:], scores))


def _exported(pool, *example):
    any_size = torch.export.Dim.DYNAMIC
    sizes = {0: any_size, 2: any_size, 3: any_size}, {0: any_size}
    return torch.export.export(pool, example, dynamic_shapes=sizes).module()


@each_pool
@pytest.mark.parametrize(
    "save",
    [
        pytest.param(_exported, id="export", marks=pytest.mark.slow),
        pytest.param(lambda pool, *example: torch.jit.trace(pool, example), id="trace"),
        pytest.param(lambda pool, *example: torch.jit.script(pool), id="script"),
    ],
)
def test_a_saved_graph_needs_only_pytorch_and_takes_other_sizes(pool, save):
    saved, (input, boxes) = save(pool, *draw()), draw(20, (3, 5, 19, 12))
    with dispatch.recording() as ran:
        results = differentiate(lambda x: saved(x, boxes), input)
    assert not ran
    assert_same(results, differentiate(lambda x: pool(x, boxes), input))


@each_pool
def test_fx_records_the_call_whole(pool):
    assert torch.fx.symbolic_trace(pool)(*draw()).equal(pool(*draw()))


@each_pool
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnx_gets_its_own_operators(pool, dynamo):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    names, file = ["input", "rois"], io.BytesIO()
    if dynamo:
        sizes = {2: "height", 3: "width"}, {0: "boxes"}
        model = torch.onnx.export(pool.eval(), draw(), dynamic_shapes=sizes, verbose=False).model_proto
    else:
        sizes = {"input": {2: "height", 3: "width"}, "rois": {0: "boxes"}}
        torch.onnx.export(pool, draw(), file, input_names=names, dynamic_axes=sizes, dynamo=False)
        model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    operators = [node.op_type for node in model.graph.node]
    assert ("MaxRoiPool" if pool is POOLS["max"] else "RoiAlign") in operators and len(operators) < 15
    input, boxes = draw(20, (2, 5, 19, 12), kinds=("inside", "overhanging"))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (result,) = session.run(None, dict(zip(names, (input.numpy(), boxes.numpy()), strict=True)))
    assert_same(torch.from_numpy(result), pool(input, boxes))


def test_an_opset_without_aligned_corners_is_refused():
    pytest.importorskip("onnx")
    torch.onnx.export(POOLS["fixed"], draw(), io.BytesIO(), opset_version=11, dynamo=False)
    with pytest.raises(ValueError, match="opset_version is 11"):
        torch.onnx.export(POOLS["adaptive"], draw(), io.BytesIO(), opset_version=11, dynamo=False)
