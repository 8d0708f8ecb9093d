"""Region pooling against torchvision's own, directly and under `enable`."""

import random

import pytest
import torch
import torchvision
from support import regions
from support.comparing import assert_same, differentiate
from support.isolation import run_python
from support.tensors import channels_last
from torch.utils.checkpoint import checkpoint

import flashpool
from benchmarks.detector import PROPOSALS, detector
from flashpool._engine import dispatch

# torchvision has no result for a wild corner, nor for a reversed box whose samples follow its size.
KINDS = tuple(kind for kind in regions.KINDS if kind not in ("wild", "reversed"))
POOLS = {
    "fixed": torchvision.ops.RoIAlign((2, 3), 0.5, 2),
    "adaptive": torchvision.ops.RoIAlign((2, 3), 0.5, 0, aligned=True),
    "max": torchvision.ops.RoIPool((2, 3), 0.5),
}
each_pool = pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
BOTH_WAYS = ["sort_boxes+regions", "sort_boxes+regions_backward"]


def draw(shape=(2, 21, 9, 11), count=12):
    input = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return input, regions.draw_boxes(random.Random(0), count, shape, 0.5, KINDS)


def kernels(ran):
    return [choice.kernel for choice in ran]


@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_random_calls_equal_torchvisions(name, dtype, backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    rng = random.Random(0)
    for _ in range(100):
        shape = (rng.randint(1, 3), rng.choice((3, 21)), rng.randint(1, 70), rng.randint(1, 70))
        scale = rng.choice((1.0, 0.25, 1 / 3))
        arguments = (rng.randint(1, 14), rng.randint(1, 14)), scale
        arguments += (rng.randint(-1, 4), rng.random() < 0.5) if name == "roi_align" else ()
        # Rounded values make ties.
        input = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)).round(decimals=1)
        input = channels_last(input) if rng.random() < 0.5 else input
        kinds = KINDS if name == "roi_align" and arguments[2] <= 0 else (*KINDS, "reversed")
        boxes = regions.draw_boxes(rng, 20, shape, scale, kinds, dtype)
        ours, theirs = (
            differentiate(lambda x: getattr(module, name)(x, boxes, *arguments), input)  # noqa: B023
            for module in (flashpool, torchvision.ops)
        )
        assert_same(ours[0], theirs[0], arguments, exact=name == "roi_pool")
        tolerance = 1e-4 if dtype is torch.float32 else 1e-11
        torch.testing.assert_close(ours[1], theirs[1], rtol=tolerance, atol=tolerance)


def test_roi_pool_has_torchvisions_winners_among_infinities_and_nan():
    input, boxes = draw()
    input[input > 0.3], input[input < -0.1] = torch.nan, -torch.inf
    expected = torch.ops.torchvision.roi_pool(input, boxes, 0.5, 4, 5)
    with flashpool.enabled(), dispatch.recording() as ran:
        assert_same(torch.ops.torchvision.roi_pool(input, boxes, 0.5, 4, 5), expected, exact=True)
    assert len(ran) == 1


@each_pool
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_enable_reaches_inference_and_then_lets_go(pool, mode):
    input, boxes = draw()
    with mode(), dispatch.recording() as ran:
        with flashpool.enabled():
            result = pool(input, boxes)
        assert_same(result, pool(input, boxes))
    assert kernels(ran) == BOTH_WAYS[:1]


@each_pool
@pytest.mark.parametrize("autocasts", [False, True])
def test_enable_reaches_training_and_then_lets_go(pool, autocasts):
    input, boxes = draw()
    with torch.autocast("cpu", enabled=autocasts), dispatch.recording() as ran:
        with flashpool.enabled():
            results = differentiate(lambda x: pool(x, boxes), input)
        assert_same(results, differentiate(lambda x: pool(x, boxes), input))
    assert kernels(ran) == BOTH_WAYS


@each_pool
@pytest.mark.parametrize("input_too", [False, True])
@pytest.mark.parametrize("as_list", [False, True])
def test_boxes_that_require_grad_are_in_the_graph_as_in_torchvision(pool, input_too, as_list):
    def step():
        (input, boxes), reached = draw(), []
        boxes.requires_grad_().register_hook(reached.append)
        result = pool(input.requires_grad_(input_too), [boxes[:, 1:]] if as_list else boxes)
        result.sum().backward()
        return result, input.grad, reached

    with flashpool.enabled(), dispatch.recording() as ran:
        found = step()
    torch.testing.assert_close(found, step())
    assert kernels(ran) == BOTH_WAYS and len(found[2]) == 1


@each_pool
def test_enable_adds_second_derivatives_and_bfloat16(pool):
    input, boxes = draw((2, 2, 4, 5), 3)
    with flashpool.enabled():
        leaf = input.double().requires_grad_()
        assert torch.autograd.gradgradcheck(lambda x: pool(x, boxes.double()) ** 2, leaf, fast_mode=True)
        result = pool(input.bfloat16(), boxes)
    assert_same(result, pool(input.bfloat16().float(), boxes).bfloat16())


@each_pool
@pytest.mark.parametrize("stays_on", [False, True])
def test_a_checkpoint_may_be_rerun_after_disable(pool, stays_on):
    input, boxes = draw()
    with dispatch.recording() as ran:
        with flashpool.enabled():
            total = checkpoint(
                lambda x: pool(x, boxes).sin(), input.requires_grad_(), use_reentrant=False
            ).sum()
        with flashpool.enabled(["cpu"] if stays_on else []):
            gradient = torch.autograd.grad(total, input)
    assert kernels(ran) == BOTH_WAYS[:1] + BOTH_WAYS * stays_on
    assert_same(gradient, torch.autograd.grad(pool(input, boxes).sin().sum(), input))


@each_pool
def test_a_compiled_graph_keeps_torchvisions_operators_and_gains_when_it_runs(pool):
    torch.compiler.reset()
    (input, boxes), compiled = draw(), torch.compile(pool, backend="aot_eager", fullgraph=True)
    with dispatch.recording() as ran:
        with flashpool.enabled():
            differentiate(lambda x: compiled(x, boxes), input)
            del ran[:]  # The first run is watched by a dispatch mode.
            results = differentiate(lambda x: compiled(x, boxes), input)
        assert_same(results, differentiate(lambda x: compiled(x, boxes), input))
    assert kernels(ran) == BOTH_WAYS


@each_pool
def test_saved_graphs_are_those_of_torchvision(pool):
    def graphs():
        traced = torch.jit.trace(pool, draw()).graph
        return [node.kind() for node in traced.nodes()], torch.export.export(pool, draw()).graph_module.code

    expected = graphs()
    with flashpool.enabled():
        assert graphs() == expected


@each_pool
def test_under_enable_a_bad_image_is_an_error_and_other_refusals_stay_torchvisions(pool):
    input, boxes = draw()
    with pytest.raises(RuntimeError) as original:
        pool(input, boxes.double())
    with flashpool.enabled():
        with pytest.raises(RuntimeError) as ours:
            pool(input, boxes.double())
        boxes[3, 0] = 2
        with pytest.raises(IndexError, match="row 3 of boxes"):
            pool(input, boxes)
    assert str(ours.value) == str(original.value)


def test_torchvision_may_be_imported_after_enable():
    script = """
import sys, torch, flashpool
flashpool.enable()
assert "torchvision" not in sys.modules
from torchvision.ops import roi_align, roi_pool
input, boxes = torch.ones(1, 5, 8, 8, requires_grad=True), torch.tensor([[0.0, 1, 1, 5, 5]])
for function in (roi_align, roi_pool):
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert flashpool.explain(function, input, boxes, 2).backend == "cpu"
flashpool.disable()
(roi_align(input, boxes, 2) + roi_pool(input, boxes, 2)).sum().backward()
assert input.grad.sum() == 40
"""
    run_python("-c", script)


def test_a_report_reaches_torchvision_and_leaves_nothing_in_its_operators():
    script = """
import torch, torchvision, flashpool
names = "roi_align", "roi_pool", "_roi_align_backward", "_roi_pool_backward"
dump = lambda: [torch._C._dispatch_dump(f"torchvision::{name}") for name in names]
before, input = dump(), torch.ones(1, 5, 8, 8, requires_grad=True)
found = flashpool.report(torchvision.ops.RoIAlign(2, 1.0, 2), input, torch.tensor([[0.0, 1, 1, 5, 5]]))
assert "enable()" in found.poolings[0].reached_by and dump() == before
"""
    run_python("-c", script)


def test_a_detector_finds_the_same_boxes():
    model, images, _ = detector()
    proposals = []
    model.roi_heads.register_forward_pre_hook(lambda _, arguments: proposals.append(arguments[1][0]))
    with torch.inference_mode(), dispatch.recording() as ran:
        (expected,) = model.eval()(images)
        with flashpool.enabled():
            (found,) = model(images)
    assert "roi_align" in {choice.function for choice in ran}
    assert len(proposals[0]) == PROPOSALS and 64 < (proposals[0][:, 2:] - proposals[0][:, :2]).median() < 400
    assert len(expected["labels"]) == 100
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_detector_takes_the_same_training_step():
    model, images, targets = detector()

    def step():
        torch.manual_seed(0)  # The model samples its anchors and proposals.
        losses = model(images, targets)
        return losses, torch.autograd.grad(sum(losses.values()), list(model.backbone.fpn.parameters()))

    expected = step()
    with flashpool.enabled(), dispatch.recording() as ran:
        torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-4)
    assert set(BOTH_WAYS) <= set(kernels(ran))
