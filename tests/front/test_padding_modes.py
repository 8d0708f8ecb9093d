"""Padding that counts is made up as the input is read, in a graph and for a gradient too."""

import math
import random

import numpy as np
import pytest
import torch
from support.marks import quick_first

from flashpool import pool
from flashpool._core.windows.border import PADDING_MODES
from flashpool._cpu import tiles
from flashpool._engine import dispatch
from flashpool._torch import bands, edges

MODES = "circular", "reflect"
NUMPYS_MODES = {"replicate": "edge", "circular": "wrap"}


@pytest.fixture(autouse=True)
def without_fallback(monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")


def allocations(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    return [event.self_cpu_memory_usage for event in profile.events() if event.self_cpu_memory_usage > 0]


@pytest.mark.parametrize(
    ("reduce", "side", "bytes_for_each"),
    [("max", 3, 5), ("var", 3, 4), ("max", 17, 8), pytest.param("median", 17, 8, marks=pytest.mark.slow)],
)
def test_a_call_that_wants_a_gradient_allocates_only_its_results(reduce, side, bytes_for_each):
    input = torch.randn(2, 200, 300, requires_grad=True)
    found = allocations(lambda: pool(input, reduce, (side, side), 1, "same", padding_mode=MODES))
    assert sum(found) == bytes_for_each * input.numel()


WAYS = {
    "compiled": lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    "mapped": torch.vmap,
    "eager": lambda function: function,
}


@pytest.mark.parametrize("reduce", quick_first(1, ["mean", "max", "quantile"]))
@pytest.mark.parametrize("way", WAYS)
def test_no_padded_copy_is_made(way, reduce, monkeypatch):
    torch._dynamo.reset()
    monkeypatch.delattr(edges, "padded")
    input, q = torch.randn(2, 70, 80, requires_grad=True), {"q": 0.3} if reduce == "quantile" else {}
    with dispatch.recording() as ran:
        output = WAYS[way](lambda x: pool(x, reduce, (3, 3), 1, 1, padding_mode=MODES, **q))(input)
        output.sum().backward()
    assert {choice.backend for choice in ran} == {"cpu"}
    assert input.grad.sum().item() == pytest.approx(output.numel())


def test_backward_pads_only_a_band(monkeypatch):
    monkeypatch.setattr(bands, "BAND_BYTES", 2**16)
    input = torch.randn(800, 300, requires_grad=True)
    output = pool(input, "var", (3, 3), 1, 1, padding_mode=MODES)
    gradient = torch.ones_like(output)
    *others, largest = sorted(allocations(lambda: torch.autograd.grad(output, input, gradient)))
    assert largest == input.nbytes and max(others) < input.nbytes / 4


def by_hand(input, modes, padding, fill):
    for dimension, mode, pair in zip((-2, -1), modes, padding, strict=True):
        if mode is not None:
            size = input.size(dimension)
            sources = np.pad(np.arange(1, size + 1), pair, NUMPYS_MODES.get(mode, mode))
            margin = torch.full_like(input.narrow(dimension, 0, 1), fill)
            input = torch.cat([margin, input], dimension).index_select(dimension, torch.tensor(sources))
    return input


@pytest.mark.parametrize("seed", quick_first(4, range(24)))
def test_tiles_and_bands_give_what_a_padded_copy_does(seed, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 2048 + seed)
    monkeypatch.setattr(bands, "BAND_BYTES", [512, 40_000][seed % 3 == 2])
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    reduce, kernel = [("max", (17, 16)), ("var", (3, 4)), ("min", (16, 16)), ("mean", (5, 2))][seed % 4]
    modes = rng.choice([None, *PADDING_MODES]), rng.choice(PADDING_MODES)
    padding = [
        (rng.randrange(side * (9 if mode else 1)), rng.randrange(side))
        for side, mode in zip(kernel, modes, strict=True)
    ]
    input = torch.randn(2, 3, 150 + seed, 21, dtype=torch.float64, generator=generator)
    input = input.contiguous(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))
    mask = rng.choice([None, torch.rand(rng.choice([input.shape, (3, 1, 21)]), generator=generator) < 0.7])
    fill, stride = 0.5 * ("constant" in modes), rng.choice([1, 1, 2])
    left = [(0, 0) if mode else pair for mode, pair in zip(modes, padding, strict=True)]

    def with_gradient(output):
        weights = torch.arange(output.numel()).view(output.shape) % 7 + 1.0
        return output, *torch.autograd.grad(output, input, weights)

    input.requires_grad_()
    padded_mask = None if mask is None else by_hand(mask.expand(input.shape), modes, padding, True)
    expected = pool(by_hand(input, modes, padding, fill), reduce, kernel, stride, left, mask=padded_mask)
    found = pool(input, reduce, kernel, stride, padding, padding_mode=modes, fill=fill, mask=mask)
    torch.testing.assert_close(with_gradient(found), with_gradient(expected), equal_nan=True)


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_any_fill_survives_a_graph(way):
    def padded(input, fill, **arguments):
        torch._dynamo.reset()
        return WAYS[way](
            lambda x: pool(x, "max", (2,), 2, [(2, 0)], padding_mode="constant", fill=fill, **arguments)
        )(input)

    assert padded(torch.ones(2, dtype=torch.uint64), 2**64 - 3).tolist() == [2**64 - 3, 1]
    assert padded(torch.ones(2, dtype=torch.int64), 2**60 + 1).tolist() == [2**60 + 1, 1]
    assert padded(torch.ones(2), math.nan, skip_nan=True, empty=7).tolist() == [7, 1]


@pytest.mark.parametrize("convert", [torch.tensor, np.array])
def test_a_fill_is_the_real_part_of_a_complex_number(convert):
    signal, arguments = convert([1 + 2j, 3 + 4j]), {"padding_mode": "constant", "skip_nan": True}
    assert pool(signal, "mean", (2,), 1, 1, fill=5, **arguments).tolist() == [3 + 1j, 2 + 3j, 4 + 2j]
    assert pool(signal, "mean", (2,), 1, 1, fill=math.nan, **arguments).tolist() == [1 + 2j, 2 + 3j, 3 + 4j]


def test_a_fill_that_is_skipped_has_no_share_in_a_quantile():
    signal = torch.tensor([1.0, 3.0, 7.0], requires_grad=True)
    found = pool(signal, "quantile", (3,), 1, 1, q=0.5, padding_mode="constant", fill=math.nan, skip_nan=True)
    assert found.tolist() == [2, 3, 5]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"padding_modes": "mirror"}, "does not give a padding_mode"),
        ({"padding_modes": "reflect,reflect"}, "does not give a padding_mode"),
        ({"padding": [-3, 1]}, "none may be negative"),
        ({"fill": 300}, "which lacks it"),
        ({"as_pytorch": True}, "only the windows and reductions of pool"),
    ],
)
def test_the_operator_checks_its_padding(changes, cause):
    arguments = {
        **{"function": "pool", "reduction": "max", "kind": "sliding", "kernel": [2], "stride": [1]},
        **{"padding": [1, 1], "dilation": [1], "outputs": [], "ceil_mode": False, "count_padding": True},
        **{"divisor": None, "power": 2.0, "sizes": [4], "channels_last": False, "index_dtype": torch.int64},
        **{"as_pytorch": False, "padding_modes": "constant", "fill": 9},
    }
    input = torch.ones(1, 4, dtype=torch.uint8)
    assert torch.ops.flashpool.pool(input, None, **arguments).tolist() == [[9, 1, 1, 1, 9]]
    with pytest.raises(ValueError, match=cause):
        torch.ops.flashpool.pool(input, None, **arguments | changes)
