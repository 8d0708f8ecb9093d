"""Padding and awkward strides are staged a tile at a time: nothing is copied whole, or read out of bounds."""

import tracemalloc

import numpy as np
import pytest
from scipy import ndimage
from support.marks import quick_first
from support.pages import guarded_bytes, guarded_memory
from support.problems import make_problem

from flashpool import pool
from flashpool._core.windows.operations import Operation
from flashpool._cpu import staging, tiles, windows
from flashpool._cpu.recipes import Variant
from flashpool._jit import compiler, instruction_sets, launch

SCIPYS_MODES = {"symmetric": "reflect", "circular": "wrap", "constant": "constant", "replicate": "nearest"}
VIEWS = {
    "dense": lambda array: array,
    "flipped": lambda array: array[::-1, ::-1],
    "stepped": lambda array: array[::2, ::3],
    "transposed": lambda array: array.T[:, ::-1],
}


@pytest.fixture
def staged(monkeypatch):
    """Makes tiles small, and lists the launches that stage them."""
    launches, original = [], staging.launch
    monkeypatch.setattr(tiles, "TILE_BYTES", 2048)
    monkeypatch.setattr(staging, "launch", lambda *given: launches.append(given) or original(*given))
    return launches


@pytest.mark.parametrize("mode", quick_first(1, SCIPYS_MODES))
def test_tiles_stay_inside_their_memory(mode, isa, staged):
    for number, view in enumerate(VIEWS.values()):
        shape, at_end = (101 + len(mode), 200 + len(isa.name) + number), number % 2 == 0
        whole = guarded_bytes(4 * shape[0] * shape[1], at_end).numpy().view(np.float32).reshape(shape)
        whole[...] = np.random.default_rng(number).integers(-99, 99, shape)
        with guarded_memory(at_end):
            found = pool(view(whole), "sum", (3, 5), 1, "same", padding_mode=mode)
        expected = ndimage.correlate(view(whole), np.ones((3, 5)), mode=SCIPYS_MODES[mode])
        np.testing.assert_array_equal(found, expected)
    assert staged


@pytest.mark.parametrize("view", quick_first(1, VIEWS))
def test_a_padded_and_masked_call_allocates_only_its_result(view):
    image = VIEWS[view](np.ones((1536, 1536), np.float32))
    arguments = {"padding_mode": ("reflect", "constant"), "mask": image > 0, "padding": [(2, 2), (9, 0)]}

    def beyond_the_result():
        tracemalloc.start()
        result = pool(image, "mean", (5, 5), 4, **arguments)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak - result.nbytes

    pool(image, "mean", (5, 5), 4, **arguments)
    # What other threads of the process allocate meanwhile is traced too.
    assert 0 <= min(beyond_the_result() for _ in range(3)) < 20_000


def test_a_mean_of_a_padded_view_does_not_overflow():
    huge = np.full((90, 180), 3e38, np.float32)[:, ::-2]
    found = pool(huge, "mean", (3, 3), 1, 1, padding_mode="constant", fill=3e38)
    np.testing.assert_allclose(found, huge, rtol=1e-6)


@pytest.mark.slow
def test_staging_compiles_for_arm():
    (arm, *_) = instruction_sets.sets_for("aarch64-unknown-linux-gnu", set())
    problem = make_problem("max", (1, 1, 300, 400), 3, 1)
    (step,) = windows.recipe(Operation.POOL, problem, Variant(arm, strides=(0, 0, -1600, 2))).steps
    assert step.launch.generator is staging.kernel
    assert "fmax" in compiler.assembly(launch.text_of(step.launch, arm), arm)
