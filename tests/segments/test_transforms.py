"""`segment_pool` under autograd's higher orders, torch.func, torch.compile and the exporters."""

import pytest
import torch
from support import segments
from support.comparing import assert_same, differentiate
from support.marks import quick_first

import flashpool
from flashpool._core.reductions import Ties
from flashpool._engine import dispatch
from flashpool._torch.fronts.segments import pool_with_ties, sort_items


def draw(items=30, rows=7, dtype=torch.float32, width=19):
    """An input, an index that names the last row's segment, and a gather."""
    generator = torch.Generator().manual_seed(items)
    index, gather = (segments.draw_index(generator, items, rows, "even") for _ in range(2))
    index[0] = rows - 1
    return torch.randn(rows, width, generator=generator, dtype=dtype), index, gather


class Neighbours(torch.nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.pool = flashpool.nn.SegmentPool(reduce)

    def forward(self, input, index, gather):
        return self.pool(input * 2, index, gather=gather, size=input.shape[0]) + 1


def check_derivatives(function, *arguments):
    arguments = [each.requires_grad_() for each in arguments]
    assert torch.autograd.gradcheck(function, arguments, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, arguments, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("reduce", quick_first(1, ["mean", "max", "std", "sum", "var"]))
def test_derivatives_of_every_mode_and_of_second_order(reduce, backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    input, index, gather = draw(dtype=torch.float64, width=5)

    def pool(input, weights=None):
        return flashpool.segment_pool(input, index, reduce, size=8, gather=gather, weights=weights) ** 2

    with dispatch.recording() as ran:
        check_derivatives(pool, input, *[torch.linspace(-1, 2, 30).double()] * (reduce in ("sum", "mean")))
    assert {choice.backend for choice in ran} == {backend}


@pytest.mark.slow
def test_shared_ties_have_derivatives_of_every_mode():
    input, index, gather = draw(dtype=torch.float64, width=5)
    check_derivatives(lambda x: pool_with_ties(x, index, "max", gather=gather, ties=Ties.SHARED) ** 2, input)


def test_a_model_of_forces_trains_on_its_own_gradient():
    positions, index, gather = draw(dtype=torch.float64, width=5)
    scale = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)

    def slope(pool):
        places = positions.clone().requires_grad_()
        weights = (scale * (places[index] - places[gather]).square().sum(1)).cos()
        energy = pool(places.sin(), weights).square().sum()
        (forces,) = torch.autograd.grad(energy, places, create_graph=True)
        return torch.autograd.grad(forces.square().sum(), scale)

    assert_same(
        slope(lambda x, weights: flashpool.segment_pool(x, index, gather=gather, weights=weights)),
        slope(lambda x, weights: segments.segment_pool(x, index, "mean", 7, gather, weights)[0]),
    )


def test_weights_that_need_no_gradient_may_carry_a_tangent():
    input, index, gather = draw(dtype=torch.float64, width=5)
    weights, change = torch.linspace(-1, 2, 30).double(), torch.linspace(3, 0, 30).double()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(weights, change)
        pooled = flashpool.segment_pool(input, index, gather=gather, weights=dual)
        tangent = torch.autograd.forward_ad.unpack_dual(pooled).tangent
    assert_same(tangent, flashpool.segment_pool(input, index, gather=gather, weights=change))


@pytest.mark.parametrize("reduce", quick_first(1, ["mean", "max", "var"]))
@pytest.mark.parametrize("mapped", [(0, None, None), (0, 0, 0), (None, None, 0)], ids=str)
def test_vmap_maps_over_rows_and_over_graphs(reduce, mapped):
    first, model = draw(), Neighbours(reduce)
    second = [each if axis is None else each.flip(0) for each, axis in zip(first, mapped, strict=True)]
    both = [
        a if axis is None else torch.stack([a, b]) for a, b, axis in zip(first, second, mapped, strict=True)
    ]
    for function in (model, torch.func.grad(lambda *tensors: model(*tensors).square().sum())):
        assert_same(torch.vmap(function, mapped)(*both), torch.stack([function(*first), function(*second)]))


@pytest.mark.parametrize(
    "case", quick_first(1, [("max", "aot_eager"), ("std", "aot_eager"), ("mean", "inductor")]), ids=str
)
def test_one_compiled_graph_serves_every_number_of_items(case):
    torch.compiler.reset()
    model = Neighbours(case[0])
    compiled = torch.compile(model, backend=case[1], fullgraph=True, dynamic=True)
    for input, *guides in (draw(30, 7), draw(41, 12), draw(500, 33)):
        with dispatch.recording() as ran, torch._dynamo.config.patch(error_on_recompile=True):
            results = differentiate(lambda x: compiled(x, *guides), input)  # noqa: B023
        assert ran and {choice.backend for choice in ran} == {"cpu"}
        assert_same(results, differentiate(lambda x: model(x, *guides), input))  # noqa: B023


@pytest.mark.slow
def test_a_compiled_graph_may_find_its_own_size_and_still_refuses_a_wrong_entry():
    torch.compiler.reset()
    input, index, gather = draw()

    def pool(input, index):
        return flashpool.segment_pool(input, index, "max", gather=gather) + 1

    compiled = torch.compile(pool, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for numbers in (index, index * 2):
            assert compiled(input, numbers).equal(pool(input, numbers))
        with pytest.raises(IndexError, match=r"index\[0\] is -6"):
            compiled(input, -index)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("compiler", quick_first(1, [None, "aot_eager"]))
def test_calls_may_share_one_sort(compiler, backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    torch.compiler.reset()

    def shared(input, index, gather):
        offsets, gather = sort_items(index, gather, len(input), len(input))
        return flashpool.segment_pool(input * 2, None, "max", offsets=offsets, gather=gather) + 1

    shared = torch.compile(shared, backend=compiler, fullgraph=True, dynamic=True) if compiler else shared
    for input, *guides in (draw(30, 7), draw(500, 33)):
        expected = differentiate(lambda x: Neighbours("max")(x, *guides), input)  # noqa: B023
        assert_same(differentiate(lambda x: shared(x, *guides), input), expected)  # noqa: B023
    assert shared(input, *(each[:0] for each in guides)).equal(torch.ones_like(input))
    with pytest.raises(IndexError, match=r"gather\[0\] is"):
        shared(input, guides[0], guides[1] + 33)


def exported(model, example):
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 3
    program = torch.export.export(model, example, dynamic_shapes=sizes)
    assert "flashpool" not in str(program.graph)
    return program.module()


@pytest.mark.parametrize("reduce", ["mean", "max", "std"])
@pytest.mark.parametrize("save", quick_first(1, [torch.jit.trace, exported]))
def test_a_saved_graph_needs_only_pytorch_and_takes_other_sizes(reduce, save):
    model, (input, *guides) = Neighbours(reduce), draw(50, 33)
    saved = save(model, draw())
    with dispatch.recording() as ran:
        results = differentiate(lambda x: saved(x, *guides), input)
    assert not ran
    assert_same(results, differentiate(lambda x: model(x, *guides), input))


def test_fx_records_the_call_whole():
    model = Neighbours("max")
    assert torch.fx.symbolic_trace(model)(*draw()).equal(model(*draw()))


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_onnx_runtime_runs_an_exported_model(reduce):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, example, sizes = (
        Neighbours(reduce).eval(),
        draw(50, 33),
        ({0: "nodes"}, {0: "edges"}, {0: "edges"}),
    )
    saved = torch.onnx.export(model, draw(), dynamic_shapes=sizes, verbose=False).model_proto
    feed = {name: each.numpy() for name, each in zip(("input", "index", "gather"), example, strict=True)}
    (result,) = onnxruntime.InferenceSession(saved.SerializeToString()).run(None, feed)
    assert_same(torch.from_numpy(result), model(*example))
