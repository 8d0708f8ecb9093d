"""`flashpool.scatter` against loops that follow torch_scatter's documentation."""

import itertools
import math

import pytest
import torch
from support.comparing import assert_same, differentiate
from support.marks import quick_first

from flashpool import scatter
from flashpool._engine import dispatch

REDUCTIONS = "sum", "max", "mean", "min", "mul"
# The shapes of the source and of the index, and the axis.
FORMS = [((2, 9, 40), (2, 1, 40), -1), ((12, 5), (12,), 0), ((3, 12), (3, 12), 1), ((2, 12, 5), (2, 12), 1)]
FORMS += [((12,), (12,), -1), ((2, 3, 7, 2), (2, 1, 7, 2), 2), ((2, 7, 3), (7,), 1), ((3, 4), (3, 1), 1)]


def draw(shape, index_shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    src = (torch.randn(shape, generator=generator) * (1 if dtype.is_floating_point else 3)).to(dtype)
    return src, torch.randint(4, index_shape, generator=generator) * 2  # The odd segments are empty.


def members(src, index, dim):
    """For each place in the result, the positions along the axis of its elements."""
    dim, groups = dim % src.dim(), {}
    index = index[(None,) * dim] if index.dim() == 1 else index
    index = index[(..., *[None] * (src.dim() - index.dim()))].expand_as(src)
    for at in itertools.product(*map(range, src.shape)):
        groups.setdefault((*at[:dim], int(index[at]), *at[dim + 1 :]), []).append(at)
    return groups


def by_loops(src, index, dim, size, reduce):
    shape = list(src.shape)
    shape[dim] = size
    values, winners = src.new_full(shape, int(reduce == "mul")), torch.full(shape, src.shape[dim])
    for place, elements in members(src, index, dim).items():
        own = torch.stack([src[at] for at in elements])
        if reduce in ("min", "max"):
            best = elements[getattr(own, "arg" + reduce)()]
            values[place], winners[place] = src[best], best[dim]
        elif reduce == "mean" and not src.is_floating_point():
            values[place] = own.sum() // len(own)
        elif reduce != "std" or len(own) > 1:
            values[place] = (
                own.logsumexp(0) if reduce == "logsumexp" else getattr(own, reduce.replace("mul", "prod"))()
            )
    return values, winners


@pytest.mark.parametrize("form", quick_first(1, FORMS), ids=str)
@pytest.mark.parametrize("reduce", quick_first(3, [*REDUCTIONS, "std", "logsumexp"]))
def test_values_gradients_and_scripted_graphs(form, reduce):
    (src, index), dim, function = draw(*form[:2]), form[2], getattr(scatter, "scatter_" + reduce)
    expected = differentiate(lambda x: by_loops(x, index, dim, 7, reduce)[0], src)
    for each in (function, torch.jit.script(function)):
        with dispatch.recording() as ran:
            if reduce in ("min", "max"):
                assert each(src, index, dim, None, 7)[1].equal(by_loops(src, index, dim, 7, reduce)[1])
            pooled = (
                each if reduce not in ("min", "max") else lambda *arguments, each=each: each(*arguments)[0]
            )
            found = differentiate(lambda x, pooled=pooled: pooled(x, index, dim, None, 7), src)
        torch.testing.assert_close(found, expected)
        assert {choice.backend for choice in ran} == ({"cpu"} if each is function else set())


@pytest.mark.parametrize("reduce", quick_first(0, REDUCTIONS))
def test_integers_keep_their_dtype(reduce):
    src, index = draw((3, 12), (3, 12), torch.int32)
    assert_same(scatter.scatter(src, index, reduce=reduce), by_loops(src, index, 1, 7, reduce)[0], exact=True)


# Several parts to merge, tables with few entries, and sheets that share cache lines.
LARGER = [
    ((70_000, 3), (70_000, 3), 0, 50),
    ((2, 19, 50), (2, 1, 50), 2, 900),
    ((130, 37), (130, 37), 0, 900),
]


@pytest.mark.parametrize("form", quick_first(0, LARGER), ids=str)
@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_threads_do_not_change_a_bit(form, reduce):
    (src, _), threads, results = draw(form[0], (), torch.float32), torch.get_num_threads(), []
    arguments = torch.randint(form[3], form[1]), form[2], None, form[3], reduce
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(differentiate(lambda x: scatter.scatter(x, *arguments), src))
    finally:
        torch.set_num_threads(threads)
    assert_same(*results, exact=True)
    assert_same(results[0], differentiate(lambda x: torch.jit.script(scatter.scatter)(x, *arguments), src))


def test_an_index_is_never_expanded():
    src, index = draw((2, 9, 40), (2, 1, 40))
    with dispatch.recording() as ran, torch.profiler.profile(profile_memory=True) as profile:
        assert scatter.scatter_sum(src, index.expand_as(src)).equal(scatter.scatter_sum(src, index, 2))
    assert [choice.kernel for choice in ran] == ["tiles"] * 2
    assert max(event.cpu_memory_usage for event in profile.events()) < src.nbytes / 2


@pytest.mark.parametrize("backend", ["torch", pytest.param("cpu", marks=pytest.mark.slow)])
def test_what_out_holds_takes_part(backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    src, index = torch.tensor([1.0, 3.0, 5.0, 2.0]), torch.tensor([0, 0, 2, 3])
    results = {"sum": [6, -1, 7, 4], "mul": [6, -1, 10, 4], "mean": [3, -1, 7, 4], "max": [3, -1, 5, 2]}
    for reduce, expected in (results | {"min": [1, -1, 2, 2]}).items():
        out = torch.tensor([2.0, -1, 2, 2])
        assert scatter.scatter(src, index, out=out, reduce=reduce) is out and out.tolist() == expected
    assert scatter.segment_min_coo(src, index, torch.tensor([2.0, 1, 2, 2]))[1].tolist() == [0, 4, 4, 4]
    out = scatter.scatter_logsumexp(src, index, out=torch.zeros(4))
    assert_same(out, scatter.scatter_sum(src.exp(), index, out=torch.ones(4)).log())
    start = torch.ones(4, requires_grad=True)
    total = scatter.scatter_max(src.requires_grad_(), index, out=start * 2.5)[0].sum()
    assert [each.tolist() for each in torch.autograd.grad(total, (src, start))] == [
        [0, 1, 1, 0],
        [0, 2.5, 0, 2.5],
    ]


POINTERS = [[2, 5, 5, 9], [[0, 5, 5, 12], [1, 1, 3, 7]], [0, 5, 5, 12], [[0, 1, 6, 12]]]


@pytest.mark.parametrize("pointers", quick_first(0, POINTERS), ids=str)
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_pointers_may_leave_rows_out(pointers, reduce):
    indptr, function = torch.tensor(pointers), getattr(scatter, f"segment_{reduce}_csr")
    src, dim = draw((2, 12, 5)[2 - indptr.dim() :], ())[0], indptr.dim() - 1
    index = ((torch.arange(12)[:, None] >= indptr[..., None, :]).sum(-1) - 1) % 5
    values, winners = (each.narrow(dim, 0, 3) for each in by_loops(src, index, dim, 5, reduce))
    for each in (function, torch.jit.script(function)):
        torch.testing.assert_close(each(src, indptr), (values, winners) if reduce == "max" else values)
    assert_same(
        scatter.segment_csr(src, indptr, torch.ones(values.shape).double(), reduce), values.contiguous()
    )
    assert_same(scatter.segment_coo(src, index, dim_size=5, reduce=reduce).narrow(dim, 0, 3), values)
    assert torch.autograd.gradcheck(
        scatter.segment_csr, (src.requires_grad_(), indptr, None, reduce), fast_mode=True
    )


def test_gathers_repeat_each_segment():
    src, indptr = torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([[0, 2, 2, 4], [1, 2, 3, 3]])
    for gather_csr in (scatter.gather_csr, torch.jit.script(scatter.gather_csr)):
        assert gather_csr(src, indptr).tolist() == [[1, 1, 3, 3], [0, 4, 5, 0]]
    assert scatter.gather_csr(src, indptr, torch.full((2, 5), 9)).tolist() == [
        [1, 1, 3, 3, 9],
        [9, 4, 5, 9, 9],
    ]
    assert scatter.gather_csr(src, torch.tensor([0, 1, 3])).tolist() == [[1, 2, 3], [4, 5, 6], [4, 5, 6]]
    assert scatter.gather_coo(src, torch.tensor([[0, 2]]), torch.zeros(2, 2).long()).tolist() == [
        [1, 3],
        [4, 6],
    ]


@pytest.mark.parametrize("form", quick_first(0, FORMS[:3]), ids=str)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmaxes(form, name):
    (src, index), dim, function = draw(*form[:2]), form[2], getattr(scatter, "scatter_" + name)

    def expected(src):
        shares = torch.zeros_like(src)
        for elements in members(src, index, dim).values():
            places = tuple(torch.tensor(elements).T)
            shares[places] = getattr(src[places], name)(0)
        return shares

    for each in (function, torch.jit.script(function)):
        found = differentiate(lambda x, each=each: each(x, index, dim), src + 1e9)
        torch.testing.assert_close(found, differentiate(expected, src + 1e9))
        void = each(torch.full((12,), -math.inf).double(), torch.arange(12) // 2)
        assert (void == (0 if name == "softmax" else -math.inf)).all()


def test_tensors_without_elements():
    src, nothing = torch.zeros(0, 0, 3, requires_grad=True), torch.zeros(0, dtype=torch.int64)
    results = [scatter.gather_coo(src, nothing), scatter.gather_csr(src, nothing)]
    for reduce in ("sum", "mean", "max"):
        results += [each(src, nothing, reduce=reduce) for each in (scatter.segment_coo, scatter.segment_csr)]
    assert all(torch.autograd.grad(each.sum(), src)[0].shape == each.shape == src.shape for each in results)
    assert scatter.scatter_mul(torch.ones(2, 0), nothing.view(2, 0), dim_size=2).tolist() == [[1, 1]] * 2


@pytest.mark.slow
def test_a_compiled_graph_is_whole_and_second_derivatives_are_right():
    (src, index), indptr = draw((2, 9, 40), (2, 1, 40)), torch.tensor([0, 1, 2])

    def model(src):
        pooled = scatter.scatter(scatter.scatter_softmax(src, index, dim_size=7), index, -1, None, 7, "mean")
        return scatter.segment_csr(pooled + scatter.scatter_std(src, index, dim_size=7), indptr, reduce="max")

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same(differentiate(compiled, src), differentiate(model, src))
    assert torch.autograd.gradgradcheck(model, src.requires_grad_(), fast_mode=True)


SRC, INDEX = torch.ones(2, 3), torch.tensor([[0, 1, 1], [0, 0, 4]])
REFUSALS = [
    (lambda: scatter.scatter(SRC, INDEX, reduce="median"), ValueError, "scatter: reduce is 'median'"),
    (lambda: scatter.scatter_sum(SRC, INDEX, dim_size=3), IndexError, r"scatter_sum: index\[1, 2\] is 4"),
    (lambda: scatter.scatter_sum(SRC, INDEX, 2), IndexError, "dim is 2"),
    (lambda: scatter.scatter_sum(SRC, INDEX[:, :2]), RuntimeError, r"index has shape \(2, 2\)"),
    (lambda: scatter.scatter_sum(SRC, INDEX[0, :2]), RuntimeError, "index has 2 entries"),
    (lambda: scatter.scatter_sum(SRC, INDEX[None]), RuntimeError, "index has 3 dimensions"),
    (lambda: scatter.scatter_sum(SRC, SRC), RuntimeError, "index has dtype float32"),
    (lambda: scatter.scatter_sum(SRC, [0, 1, 1]), TypeError, "index"),
    (lambda: scatter.scatter_sum(SRC, INDEX, out=torch.ones(3, 5)), RuntimeError, r"out has shape \[3, 5\]"),
    (lambda: scatter.scatter_sum(SRC, INDEX, out=INDEX), RuntimeError, "out is torch.int64"),
    (lambda: scatter.segment_csr(SRC, INDEX), IndexError, r"segment_csr: indptr\[1, 2\] is 4"),
    (lambda: scatter.segment_csr(SRC, torch.tensor([1, 0])), IndexError, r"indptr\[1\] is 0"),
    (lambda: scatter.gather_csr(SRC, INDEX), RuntimeError, "indptr has 3 entries"),
]


@pytest.mark.parametrize(("call", "error", "complaint"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_bad_input_is_named(call, error, complaint):
    with pytest.raises(error, match=complaint):
        call()
