"""`segment_softmax` against `torch.softmax` of each segment."""

import math

import pytest
import torch
from support import segments
from support.comparing import assert_same, differentiate
from support.marks import quick_first

import flashpool
from flashpool._engine import dispatch


def draw(shape, dim=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    index = segments.draw_index(generator, shape[dim], 9, "hub")
    return (torch.randn(shape, generator=generator) * 4).to(dtype), index


def one_by_one(input, index, dim=0):
    shares = torch.zeros_like(input, dtype=torch.float64)
    for segment in index.unique():
        items = (index == segment).nonzero()[:, 0]
        shares = shares.index_copy(dim, items, input.double().index_select(dim, items).softmax(dim))
    return shares.to(input.dtype)


STEPWISE = "tables+merge+singles+powers+tables+merge+singles"
CASES = [
    ((400, 4), 0, torch.float32, STEPWISE),
    ((400, 19), 0, torch.float64, "tally+scan+place+lists+finish+singles"),
    ((2, 19, 400), -1, torch.float32, "tiles+pack+pack+singles"),
    ((400,), 0, torch.bfloat16, STEPWISE),
]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("case", quick_first(1, CASES), ids=str)
def test_shares_and_their_gradient(case, backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    (input, index), dim = draw(*case[:3]), case[1]
    with dispatch.recording() as ran:
        found = differentiate(lambda x: flashpool.segment_softmax(x, index, dim=dim), input)
    assert {choice.backend for choice in ran} == {backend} and (
        backend == "torch" or ran[0].kernel == case[3]
    )
    expected = differentiate(lambda x: one_by_one(x, index, dim), input)
    torch.testing.assert_close(
        found, expected, rtol=0, atol=(4 if case[2].itemsize == 2 else 32) * torch.finfo(case[2]).eps
    )


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_infinities_and_nan_stay_in_their_segment(backend, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    inf, nan, offsets = math.inf, math.nan, torch.tensor([0, 2, 4, 4, 6, 8, 10, 12])
    input = torch.tensor([-inf, -inf, -inf, 1, 3e38, 3e38, nan, -inf, inf, 0, 1, nan], requires_grad=True)
    shares = flashpool.segment_softmax(input, offsets=offsets)
    assert_same(shares, torch.tensor([0, 0, 0, 1, 0.5, 0.5, *[nan] * 6]), exact=True)
    assert torch.autograd.grad(shares, input, torch.arange(12.0))[0][:6].tolist() == [0, 0, 0, 0, -0.25, 0.25]


@pytest.mark.slow
def test_derivatives_transforms_and_graphs():
    input, index = draw((30, 4), dtype=torch.float64)

    class Model(torch.nn.Module):
        def forward(self, input):
            return flashpool.segment_softmax(input, index, size=9)

    leaf = input.clone().requires_grad_()
    assert torch.autograd.gradcheck(Model(), leaf, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(Model(), leaf, check_fwd_over_rev=True, fast_mode=True)
    torch.compiler.reset()
    expected = differentiate(Model(), input)
    assert_same(differentiate(torch.compile(Model(), backend="aot_eager", fullgraph=True), input), expected)
    assert_same(differentiate(torch.export.export(Model(), (input,)).module(), input), expected)
    assert_same(torch.vmap(Model())(torch.stack([-input, input]))[1], expected[0])
    assert_same(torch.fx.symbolic_trace(Model())(input), expected[0])


def test_bad_input_is_named():
    input, index = draw((30, 4))
    for arguments, error, complaint in (
        ((input.numpy(), index.numpy()), TypeError, "it must be a tensor"),
        ((input.long(), index), NotImplementedError, "input has dtype int64"),
        ((input, index - 1), IndexError, "is -1"),
        ((input, index[1:]), RuntimeError, "index has 29 entries"),
        ((input,), ValueError, "neither index nor offsets"),
    ):
        with pytest.raises(error, match=f"segment_softmax: .*{complaint}"):
            flashpool.segment_softmax(*arguments)
    assert flashpool.segment_softmax(input[:0], index[:0]).shape == (0, 4)
