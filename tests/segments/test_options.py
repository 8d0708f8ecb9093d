"""The arguments of `segment_pool` beyond an index and a gather, against NumPy."""

import random

import numpy as np
import pytest
import torch
from support.comparing import assert_same, differentiate
from support.marks import quick_first
from support.pages import guarded_memory
from support.segments_in_numpy import Case, draw_case

import flashpool
from flashpool._engine import dispatch
from flashpool._engine.launcher import Launcher
from flashpool._torch.launcher import TensorLauncher
from flashpool._torch.tensors import TORCH_DTYPES

SORTED, RANKS = "tally+scan+place+lists+finish", "tally+scan+place+ranks"
SKIP = ("skip_nan", True)
# A call, and the kernels that its forward pass must take.
CASES = [
    (Case("sum", (19, 70), 1), "tiles"),
    (Case("mean", (60, 2, 8), weighted_axes=1, items=90, masked=True), SORTED),
    (Case("quantile", nans=True, options=(("q", 0.3), SKIP, ("min_count", 3))), RANKS),
    (Case("mode", (300,), dtype="uint64", index_dtype="uint8"), RANKS),
    (Case("max", (60, 3), layout="backwards", masked_array=True), "tables+merge"),
    (Case("median", (9000,), size=2, order="offsets", nans=True, options=(SKIP,)), "check_offsets+ranks"),
    (Case("var", (3, 60, 19), 1, layout="gaps", order="sorted", options=(("min_count", 4),)), SORTED),
    (Case("sum", (60, 3, 5), weighted_axes=2, nans=True, options=(SKIP,)), SORTED),
    (Case("min", (19, 60), 1, dtype="uint32", items=200), f"pack+{SORTED}+pack"),
    (Case("logsumexp", (60, 19), masked=True, order="offsets"), f"check_offsets+expand+{SORTED}"),
]


@pytest.mark.parametrize("case", quick_first(5, CASES), ids=lambda case: case[0].reduce)
def test_kernels_agree_with_numpy(case):
    with dispatch.recording() as ran:
        case[0].check()
    assert (ran[0].backend, ran[0].kernel) == ("cpu", case[1])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_calls_agree_with_numpy(seed):
    draw_case(random.Random(seed)).check()


def test_a_view_is_read_in_place_and_an_arrays_result_keeps_its_order(monkeypatch):
    for launcher in Launcher.__subclasses__():
        monkeypatch.setattr(launcher, "copy", None)
    cube, index = np.random.default_rng(0).random((80, 40), "float32"), np.arange(40) % 5
    expected = np.stack([cube[:, start::5].sum(1) for start in range(5)], 1)
    pooled = flashpool.segment_pool(cube.T, index, "sum")
    assert pooled.flags.f_contiguous and np.allclose(pooled, expected.T)
    pooled = flashpool.segment_pool(torch.from_numpy(cube)[::2], torch.from_numpy(index), "sum", dim=1)
    assert pooled.is_contiguous() and np.allclose(pooled, expected[::2])


EDGES = [
    Case("sum", (19, 70), 1, size=37),
    Case("max", (37, 45), 1, size=300, dtype="float16"),
    Case("median", (5, 3, 333), 2, order="offsets"),
    Case("mean", (21, 37), 1, items=50, size=19, masked=True),
    Case("sum", (1001,), size=101, order="sorted"),
    Case("mode", (333, 3), dtype="uint8"),
]


@pytest.mark.parametrize("case", quick_first(1, EDGES), ids=lambda case: case.reduce)
@pytest.mark.parametrize("at_end", [False, True])
def test_kernels_stay_inside_their_memory(case, at_end, monkeypatch):
    """Each operand is copied up against a protected page, so that a stray access ends the run."""
    with guarded_memory(at_end) as allocate:

        def guarded(launcher, operands, results, write=TensorLauncher.write):
            slots = launcher.operand_slots + launcher.result_slots
            arrays = [allocate(slot._replace(dtype=TORCH_DTYPES[slot.dtype])) for slot in slots]
            copies = [copy.copy_(each.detach()) for copy, each in zip(arrays, operands, strict=False)]
            return write(launcher, copies, arrays[len(copies) :])

        monkeypatch.setattr(TensorLauncher, "write", guarded)
        case.check()


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_the_default_size_looks_only_at_items_that_count(kind):
    input, index = kind([1.0, 2.0, 4.0]), kind([-1, 1, 10**15])
    assert flashpool.segment_pool(input, index, mask=kind([False, True, False])).tolist() == [0, 2]
    assert flashpool.segment_pool(input, index, mask=kind([False] * 3)).shape == (0,)


def test_an_empty_complex_result_is_real():
    pooled = flashpool.segment_pool(
        np.array([[1j, 2, 3j]]), np.array([0, 0, 1]), "sum", dim=1, min_count=2, empty=7
    )
    assert pooled.tolist() == [[2 + 1j, 7]]


def as_function(case):
    """Of the input and any weights, which come with it."""
    input, index, keywords = case.draw()
    keywords = {
        name: torch.from_numpy(each) if isinstance(each, np.ndarray) else each
        for name, each in (keywords | case.guides(index)).items()
    }
    weights = [keywords.pop("weights").nan_to_num()] if "weights" in keywords else []

    def pool(input, weights=None):
        return flashpool.segment_pool(input, reduce=case.reduce, weights=weights, **keywords).sin()

    return pool, [torch.from_numpy(input), *weights]


SMALL = Case(shape=(2, 24, 3), dim=1, size=4, dtype="float64", items=30, masked=True)
COUNTED = {"nans": True, "options": (SKIP, ("min_count", 2), ("empty", 0.5))}
DIFFERENTIABLE = [
    SMALL._replace(weighted_axes=1, **COUNTED),
    SMALL._replace(reduce="quantile", options=(("q", 0.3),)),
    SMALL._replace(weighted_axes=2, options=(("empty", 0.5),), size=30),
    *[SMALL._replace(reduce=reduce, **COUNTED) for reduce in ("sum", "median", "std", "prod", "logsumexp")],
]


@pytest.mark.parametrize("case", quick_first(2, DIFFERENTIABLE), ids=lambda case: case.reduce)
def test_derivatives_of_every_mode_and_of_second_order(case):
    pool, arguments = as_function(case)
    arguments = [each.requires_grad_() for each in arguments]
    assert torch.autograd.gradcheck(pool, arguments, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(pool, arguments, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    "case", quick_first(0, DIFFERENTIABLE[:2] + DIFFERENTIABLE[4:6]), ids=lambda case: case.reduce
)
def test_transforms_and_graphs_give_eagers_results(case):
    pool, (input, *weights) = as_function(case)

    class Model(torch.nn.Module):
        def forward(self, input):
            return pool(input, *weights)

    torch.compiler.reset()
    expected, program = differentiate(Model(), input), torch.export.export(Model(), (input,))
    assert "flashpool" not in str(program.graph)
    assert_same(differentiate(program.module(), input), expected)
    assert_same(differentiate(torch.compile(Model(), backend="aot_eager", fullgraph=True), input), expected)
    slope = torch.func.grad(lambda x: Model()(x).sum())
    assert_same(torch.vmap(slope)(torch.stack([input, -input])), torch.stack([slope(input), slope(-input)]))


def test_the_module_passes_on_the_options():
    input, index, keywords = (case := CASES[2][0]._replace(masked=True)).draw()
    input, index, mask = map(torch.from_numpy, (input, index, keywords.pop("mask")))
    options = {**dict(case.options), "interpolation": "midpoint", "dim": -2, "empty": 3}
    expected = flashpool.segment_pool(input, index, "quantile", mask=mask, **options)
    assert flashpool.nn.SegmentPool("quantile", **options)(input, index, mask=mask).equal(expected)
