"""What `roi_align` and `roi_pool` compute, against plain loops and by hand."""

import math
import random

import pytest
import torch
from support import regions
from support.comparing import differentiate
from support.fuzz.kinds.regions import block
from support.tensors import FLOATS, channels_last

import flashpool
from flashpool._cpu.regions import backward, forward
from flashpool._engine import dispatch
from flashpool._jit import launch

FUNCTIONS = flashpool.roi_align, flashpool.roi_pool
each_function = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)


@pytest.fixture(params=["cpu", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", request.param)
    return request.param


def boxes_for(shape, count, seed=0, **options):
    return regions.draw_boxes(random.Random(seed), count, shape, **options)


@each_function
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_random_calls_equal_plain_loops(function, dtype, seed, backend):
    name, dtype = function.__name__, str(dtype).removeprefix("torch.")
    with dispatch.recording() as ran:
        for call in block(random.Random(f"{name} {dtype} {seed}"), name, dtype, 10):
            call.check()
    assert {choice.backend for choice in ran} == {backend}


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_linear_map_gives_its_values_at_the_centres_of_the_bins(rank, backend):
    sizes, bins, slopes = (9, 11, 13)[-rank:], (2, 3, 4)[-rank:], (100.0, 10.0, 1.0)[-rank:]
    lower, upper = (1.5, 2.0, 3.25)[-rank:], (7.0, 9.5, 11.0)[-rank:]

    def ramp(axes):
        return sum(map(torch.mul, torch.meshgrid(*axes, indexing="ij"), slopes))[None, None]

    centres = [a + (torch.arange(n) + 0.5) * (b - a) / n for a, b, n in zip(lower, upper, bins, strict=True)]
    boxes = torch.tensor([[0, *lower[::-1], *upper[::-1]]])
    pooled = flashpool.roi_align(
        ramp([torch.arange(size) + 0.5 for size in sizes]), boxes, bins, aligned=True
    )
    torch.testing.assert_close(pooled, ramp(centres))


def test_a_sample_off_the_map_is_zero_and_stays_in_the_divisor(backend):
    signal = torch.full((1, 1, 4), 8.0)
    # The samples lie at -2.5, -1.5, -0.5 and 0.5, and then at 3.5, 4.5, 5.5 and 6.5.
    assert flashpool.roi_align(signal, torch.tensor([[0.0, -3, 1], [0, 3, 7]]), 1).flatten().tolist() == [
        4,
        2,
    ]


def test_nan_in_the_first_pixel_stays_out_of_other_boxes(backend):
    input = torch.ones(1, 5, 8, 8)
    input[..., 0, 0] = math.nan
    boxes = torch.tensor([[0.0, 4, 4, 14, 14], [0, 20, 20, 30, 30]])
    assert all(
        result.isfinite().all() for result in differentiate(lambda x: flashpool.roi_align(x, boxes, 3), input)
    )


def test_the_first_maximum_wins_and_nan_is_skipped(backend):
    input = torch.tensor([[[[math.nan, 3, 3, 1, math.nan, -math.inf]]]], requires_grad=True)
    boxes = torch.tensor([[0.0, 0, 0, 3, 0], [0, 4, 0, 5, 0], [0, 7, 0, 9, 0]])
    pooled = flashpool.roi_pool(input, boxes, 1)
    assert pooled.flatten().tolist() == [3, regions.LOWEST, 0]
    assert torch.autograd.grad(pooled.sum(), input)[0].flatten().tolist() == [0, 1, 0, 0, 0, 0]


@each_function
@pytest.mark.parametrize("corner", [math.nan, math.inf, -math.inf, 1e30, -1e30])
def test_a_wild_corner_gives_zeros(function, corner, backend):
    boxes = torch.tensor([0.0, 1, 1, 4, 4]).repeat(4, 1)
    boxes[:, 1:].fill_diagonal_(corner)
    pooled, gradient = differentiate(lambda x: function(x, boxes, 2), torch.ones(1, 5, 6, 6))
    assert not pooled.any() and not gradient.any()


def test_a_vast_box_costs_only_the_pixels_that_it_covers(backend):
    """Each bin has about 1e17 samples, so this would never end if they were all visited."""
    input, boxes = torch.ones(1, 5, 6, 6).double(), torch.tensor([[0, -1e9, -1e9, 1e9, 1e9]]).double()
    pooled = flashpool.roi_align(input, boxes, 5)
    # Seven samples along each axis lie between -1 and 6, all in the middle bin.
    assert pooled[0, 0, 2, 2].item() == pytest.approx(49 / 4e8**2, rel=1e-9, abs=0)
    assert pooled.count_nonzero() == 5 == flashpool.roi_pool(input, boxes, 5).count_nonzero()
    assert flashpool.roi_align(input.float(), boxes.float(), 5).abs().max() < 1e-12


@each_function
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_coordinates_are_not_worked_out_in_16_bits(function, dtype):
    input = torch.randn(1, 5, 3, 3000, generator=torch.Generator().manual_seed(0)).to(dtype)
    for boxes in (torch.tensor([[0, 2900.3, 0, 2911.6, 2]]), torch.tensor([[0, 2896, 0, 2928, 2]]).to(dtype)):
        expected = function(input.float(), boxes.float(), (1, 7)).to(dtype)
        assert function(input, boxes, (1, 7)).equal(expected)


@each_function
def test_a_list_holds_the_boxes_of_each_image(function):
    """bfloat16 cannot hold the numbers of the later images."""
    input = torch.arange(300.0).remainder(7).view(300, 1, 1, 1).expand(300, 5, 2, 2).bfloat16()
    boxes = [torch.tensor([[0.0, 0, 1, 1]] * (image % 3)).view(-1, 4).bfloat16() for image in range(300)]
    images = torch.arange(300).repeat_interleave(torch.arange(300) % 3)
    assert function(input, boxes, 1).equal(input[images, :, :1, :1])


@each_function
@pytest.mark.parametrize(
    "boxes", [torch.empty(0, 5), [], [torch.empty(0, 4)] * 2], ids=["rows", "list", "lists"]
)
def test_no_boxes_give_an_empty_result(function, boxes):
    pooled, gradient = differentiate(lambda x: function(x, boxes, (2, 3)), torch.ones(2, 5, 6, 6))
    assert pooled.shape == (0, 5, 2, 3) and gradient.equal(torch.zeros(2, 5, 6, 6))


@each_function
def test_an_empty_map_gives_zeros(function):
    boxes = torch.tensor([[0.0, 0, 0, 3, 3]])
    assert function(torch.ones(1, 2, 0, 4), boxes, 2).equal(torch.zeros(1, 2, 2, 2))
    assert function(torch.ones(1, 0, 4, 4), boxes, 2).shape == (1, 0, 2, 2)


@each_function
def test_bits_depend_on_neither_threads_nor_layout_nor_how_the_map_is_cut(function, monkeypatch):
    input = torch.randn(2, 70, 40, 50, generator=torch.Generator().manual_seed(0))
    boxes, threads = boxes_for(input.shape, 150), torch.get_num_threads()

    def results(input):
        return differentiate(lambda x: function(x, boxes, (9, 8)), input)

    expected = results(input)
    try:
        for count in (1, 2, 3, 7):
            torch.set_num_threads(count)
            assert all(map(torch.equal, results(input) + results(channels_last(input)), expected * 2))
    finally:
        torch.set_num_threads(threads)
    # Smaller stages make boxes be staged in small crowds, then alone, and then be pooled in place.
    for stage in (2**18, 2**15, 2**10):
        monkeypatch.setattr(forward, "STAGE_BYTES", stage)
        monkeypatch.setattr(backward, "STAGE_BYTES", stage * 4)
        dispatch.forget()
        assert all(map(torch.equal, results(input), expected))
    dispatch.forget()


@pytest.mark.parametrize("sizes", [(700,), (37, 90), (9, 11, 50)], ids=str)
def test_each_stretch_of_the_gradient_finds_boxes_of_every_height(sizes, monkeypatch):
    input = torch.ones(2, 5, *sizes, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    extents = torch.tensor(sizes[::-1])
    sides = extents ** torch.rand(300, len(sizes), generator=generator)
    lower = torch.rand(sides.shape, generator=generator) * (extents - sides / 2) - sides / 4
    boxes = torch.cat([(torch.arange(300) % 2)[:, None], lower, lower + sides], 1)
    monkeypatch.setattr(backward, "STAGE_BYTES", 512)
    gradients = []
    for backend in ("cpu", "torch"):
        monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
        gradients.append(differentiate(lambda x: flashpool.roi_align(x, boxes, 2, 1.0, 2), input)[1])
    dispatch.forget()
    torch.testing.assert_close(*gradients)


@each_function
def test_the_gradient_has_the_layout_of_the_map(function):
    input = channels_last(torch.ones(2, 5, 6, 7))
    pooled, gradient = differentiate(lambda x: function(x, boxes_for(input.shape, 3), 2), input)
    assert pooled.is_contiguous() and gradient.stride() == input.stride()


@each_function
def test_new_sizes_compile_nothing(function):
    rng = random.Random(0)

    def step(images, height, width, count, arrange):
        input = arrange(torch.ones(images, 70, height, width))
        boxes, bins, scale = boxes_for(input.shape, count), rng.randint(1, 14), rng.random()
        differentiate(lambda x: function(x, boxes, bins, scale), input)
        function(input, boxes, bins, scale)

    step(1, 5, 5, 1, torch.clone)
    compiles = launch._compile.cache_info().misses
    for _ in range(30):
        sizes = (rng.choice((1, rng.randint(2, most))) for most in (3, 90, 90, 200))
        step(*sizes, rng.choice((torch.clone, channels_last)))
    assert launch._compile.cache_info().misses == compiles


def test_backward_keeps_only_the_boxes_and_the_winners():
    input = torch.ones(2, 5, 30, 30, requires_grad=True)
    boxes = boxes_for(input.shape, 6)
    aligned, pooled = (flashpool.explain(function, input, boxes, 3) for function in FUNCTIONS)
    assert (
        (aligned.backend, aligned.kernel) == (pooled.backend, pooled.kernel) == ("cpu", "sort_boxes+regions")
    )
    assert (aligned.saved_bytes, pooled.saved_bytes) == (boxes.nbytes, boxes.nbytes + 6 * 5 * 3 * 3 * 4)


def test_modules_hold_the_arguments():
    input = torch.randn(2, 5, 8, 8)
    boxes = boxes_for(input.shape, 4)
    align, pool = flashpool.nn.RoIAlign((2, 3), 0.5, 2, aligned=True), flashpool.nn.RoIPool(2, 0.5)
    assert align(input, boxes).equal(flashpool.roi_align(input, boxes, (2, 3), 0.5, 2, True))
    assert pool(input, boxes).equal(flashpool.roi_pool(input, boxes, 2, 0.5))
    assert repr(pool) == "RoIPool(output_size=2, spatial_scale=0.5)"


def test_the_scratch_memory_of_very_many_bins_is_not_kept(monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", "cpu")
    monkeypatch.setattr(launch, "SCRATCH_KEPT_PER_THREAD", 2**10)
    monkeypatch.setattr(launch, "scratch", launch._Scratch())
    pooled = flashpool.roi_align(torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 3, 3]]), (1, 2**16))
    assert pooled.allclose(torch.ones(())) and len(launch.scratch._block) < 2**20
