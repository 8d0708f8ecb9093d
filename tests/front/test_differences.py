"""The differences from PyTorch in docs/differences.md, on flashpool's kernels and on the fallback."""

import math

import pytest
import torch
from support import reference
from support.comparing import assert_same
from support.tensors import channels_last

import flashpool

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=[torch.Tensor.contiguous, channels_last])
def arrange(request):
    return request.param


def test_a_16_bit_mean_is_summed_in_float32(arrange):
    input = arrange(torch.full((1, 2, 8, 8, 16), 200, dtype=torch.bfloat16))
    assert flashpool.adaptive_avg_pool3d(input, (1, 1, 2)).unique().tolist() == [200]


@pytest.mark.parametrize("pool", [flashpool.adaptive_avg_pool2d, flashpool.adaptive_max_pool2d])
def test_a_16_bit_gradient_is_summed_in_float32(pool):
    input = torch.ones(1, 1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    assert torch.autograd.grad(pool(input, (16, 32)).sum(), input)[0].item() == 512


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float16, 200), (torch.float32, 1e20), (torch.float32, 1e-30), (torch.int64, 1)],
)
def test_a_norm_that_fits_is_right(dtype, scale):
    input = torch.tensor([[3 * scale, 4 * scale]], dtype=dtype)
    assert flashpool.lp_pool1d(input, 2, 2).item() == pytest.approx(5 * scale, rel=1e-6, abs=0)


def test_indices_of_windows_that_hold_only_minus_infinity(arrange):
    input = arrange(torch.full((1, 19, 4, 2, 2), -math.inf))
    assert flashpool.max_pool3d(input, 2, return_indices=True)[1].view(19, 2).tolist() == [[0, 8]] * 19


def test_a_window_with_no_real_element_is_refused():
    with pytest.raises(RuntimeError, match="real element"):
        flashpool.max_pool1d(torch.zeros(1, 2), 2, padding=1, dilation=3)


def test_padding_may_reach_half_the_dilated_kernel():
    assert flashpool.max_pool1d(torch.tensor([[3.0, 1, 4, 1, 5]]), 3, 1, 2, 2).tolist() == [[4, 1, 5, 1, 5]]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bool])
def test_integers_keep_their_dtype(dtype, arrange):
    input = arrange(torch.randint(3, (1, 3, 10, 14)).to(dtype))
    assert_same(flashpool.max_pool2d(input, 2), reference.max_pool2d(input, 2))
    assert_same(flashpool.max_pool1d(input[0], 2), reference.max_pool1d(input[0], 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_3d_means_take_16_bits_and_inputs_smaller_than_the_kernel(dtype):
    input = torch.full((1, 1, 2, 2, 2), 27, dtype=dtype)
    assert flashpool.avg_pool3d(input, 3, padding=1).item() == 8
    assert flashpool.lp_pool3d(input, 3, 2).item() == pytest.approx(54)


def test_spellings_that_a_sibling_accepts():
    assert flashpool.lp_pool1d(torch.tensor([[3.0, 4.0]]), 2, (2,)).item() == 5
    assert flashpool.fractional_max_pool2d(torch.zeros(1, 8, 8), 2, output_ratio=0.5).shape == (1, 4, 4)
    assert flashpool.fractional_max_pool3d(torch.zeros(1, 4, 4, 4), 2, 3).shape == (1, 3, 3, 3)
    assert flashpool.adaptive_avg_pool1d(torch.zeros(1, 5), (None,)).shape == (1, 5)
    unbatched = channels_last(torch.randn(2, 4, 4, 4))
    assert_same(flashpool.max_pool3d(unbatched, 2), reference.max_pool3d(unbatched, 2))


def test_batched_gradients_of_the_backward(arrange):
    input = arrange(torch.randn(1, 2, 4, 4)).requires_grad_()
    upstream, directions = torch.randn(1, 2, 2, 2, requires_grad=True), torch.randn(3, 1, 2, 4, 4)
    results = []
    for module in (flashpool, reference):
        gradient = torch.autograd.grad(module.max_pool2d(input, 2), input, upstream, create_graph=True)
        results.append(torch.autograd.grad(gradient, upstream, directions, is_grads_batched=True))
    assert_same(*results)


def test_a_power_or_a_fractional_kernel_of_zero_is_an_argument_error():
    with pytest.raises(ValueError, match="norm_type is 0"):
        flashpool.lp_pool1d(torch.ones(1, 4), 0, 2)
    with pytest.raises(RuntimeError, match="kernel_size is 0"):
        flashpool.fractional_max_pool2d(torch.ones(1, 4, 4), 0, 2)


def test_unpooling_is_deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        output = flashpool.max_unpool1d(torch.tensor([[1.0, 2.0]]), torch.tensor([[3, 3]]), 2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert output.tolist() == [[0, 0, 0, 2]]
