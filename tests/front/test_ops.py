"""`flashpool.ops`, its rules for `out=`, and `flashpool.ascend`."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import reference
from support.comparing import assert_same, differentiate
from support.tensors import channels_last, values

from flashpool import ascend, ops

WINDOW = 3, 2, 1, 1, True


@pytest.fixture(params=[(2, 3, 7, 9), (3, 7, 9), (2, 3, 4, 5, 6)], ids=str)
def shape(request):
    return request.param


@pytest.fixture(params=["default", "channels_last"])
def input(request, shape):
    input = values(math.prod(shape), torch.float32, "special", random.Random(str(shape))).view(shape)
    return channels_last(input, rank_of(input)) if request.param == "channels_last" else input


@pytest.fixture
def image():
    return torch.randn(2, 3, 6, 8)


def rank_of(input):
    return 3 if input.dim() == 5 else 2


def find(module, pattern, input):
    return getattr(module, pattern.format(f"{rank_of(input)}d"))


def gradient_of(pool, input, upstream):
    leaf = input.detach().requires_grad_()
    return torch.autograd.grad(pool(leaf), leaf, upstream)[0]


def test_max_backward_from_every_record_of_the_winners(input, backend):
    pool, forward = find(reference, "max_pool{}", input), find(ops, "max_pool{}_with_indices", input)
    values, indices = forward(input, *WINDOW)
    assert_same((values, indices), pool(input, *WINDOW, return_indices=True), exact=True)
    narrow = forward(input, *WINDOW, index_dtype=torch.int32)[1]
    masked, mask = find(ops, "max_pool{}_with_mask", input)(input, *WINDOW)
    assert (narrow.dtype, mask.dtype, mask.numel()) == (torch.int32, torch.uint8, values.numel())
    assert_same(masked, values, exact=True)
    records = [indices, narrow, mask, mask.contiguous()]
    records += [ascend.indices_to_mask(indices, 3)] if rank_of(input) == 2 else []
    upstream = torch.randn(values.shape)
    for record in records:
        gradient = find(ops, "max_pool{}_with_indices_backward", input)(
            upstream, input.to("meta"), *WINDOW, record
        )
        assert_same(gradient, gradient_of(lambda x: pool(x, *WINDOW), input, upstream))
        assert gradient.stride() == input.stride()


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
def test_adaptive_max(input, index_dtype):
    pool = find(reference, "adaptive_max_pool{}", input)
    values, indices = find(ops, "adaptive_max_pool{}", input)(input, 3, index_dtype=index_dtype)
    assert indices.dtype == index_dtype
    assert_same((values, indices.long()), pool(input, 3, True), exact=True)
    upstream = torch.randn(values.shape)
    gradient = find(ops, "adaptive_max_pool{}_backward", input)(upstream, input.to("meta"), indices)
    assert_same(gradient, gradient_of(lambda x: pool(x, 3), input, upstream))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("avg_pool{}", (3, 2, 1, True, False, None)),
        ("adaptive_avg_pool{}", (4,)),
        ("adaptive_avg_pool{}", (1,)),
    ],
)
def test_mean_backward(input, name, arguments):
    pool = find(reference, name, input)
    upstream = torch.randn_like(pool(input, *arguments))
    window = arguments if name == "avg_pool{}" else ()
    gradient = find(ops, name + "_backward", input)(upstream, input.to("meta"), *window)
    assert_same(gradient, gradient_of(lambda x: pool(x, *arguments), input, upstream))


@pytest.mark.parametrize("planes", [(), (2,), (2, 3), (2, 1, 3)])
def test_a_global_backward_takes_any_rank_and_divides_in_float32(planes):
    input = torch.empty(*planes, 29, 25, dtype=torch.float16, device="meta")
    upstream = torch.randn(*planes, 1, 1).half()
    expected, out = (upstream.float() / (29 * 25)).half().expand(input.shape), torch.empty(0).half()
    assert ops.adaptive_avg_pool2d_backward(upstream, input).equal(expected)
    assert ops.adaptive_avg_pool2d_backward(upstream, input, out=out) is out and out.equal(expected)


def test_a_mask_of_a_large_window_may_lie_at_an_odd_address(backend):
    input, window = torch.randn(1, 2, 20, 19), (17, 1, 0, 1, False)
    values, mask = ops.max_pool2d_with_mask(input, *window)
    shifted = torch.empty(mask.numel() + 1, dtype=torch.uint8)[1:].view(mask.shape)
    ops.max_pool2d_with_mask(input, *window, out=(values, shifted))
    gradient = ops.max_pool2d_with_indices_backward(values, input, *window, shifted)
    assert_same(gradient, gradient_of(lambda x: F.max_pool2d(x, *window), input, values))


def test_the_operators_are_differentiable(image):
    image = image.double().requires_grad_()
    values, indices = ops.max_pool2d_with_indices(image, *WINDOW)
    upstream = torch.randn_like(values, requires_grad=True)
    for function, argument in [
        (lambda x: ops.max_pool2d_with_mask(x, *WINDOW)[0], image),
        (lambda x: ops.adaptive_max_pool2d(x, 4, index_dtype=torch.int32)[0], image),
        (lambda g: ops.max_pool2d_with_indices_backward(g, image, *WINDOW, indices), upstream),
        (lambda g: ops.avg_pool2d_backward(g, image, 3, 2, 1, True, True, None), upstream),
        (lambda g: ops.adaptive_avg_pool2d_backward(g, image), upstream),
    ]:
        assert torch.autograd.gradcheck(function, argument, fast_mode=True, check_forward_ad=True)


def test_the_operators_compile(image):
    def step(input, out):
        values, indices = ops.max_pool2d_with_indices(input, *WINDOW, index_dtype=torch.int32)
        mask = ops.max_pool2d_with_mask(input, *WINDOW)[1]
        ops.max_pool2d_with_indices_backward(values, input, *WINDOW, mask, out=out)
        return out + ops.max_pool2d_with_indices_backward(values, input, *WINDOW, indices)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(image, torch.empty_like(image)).equal(step(image, torch.empty_like(image)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
def test_the_operators_trace(image):
    def step(input):
        values, mask = ops.max_pool2d_with_mask(input, *WINDOW)
        spread = ops.adaptive_avg_pool2d_backward(values, input)
        return spread + ops.max_pool2d_with_indices_backward(values, input, *WINDOW, mask)

    assert torch.jit.trace(step, image)(-image).equal(step(-image))


def test_neither_tensor_is_written_if_the_second_cannot_take_its_result(image):
    values = torch.zeros(2, 3, 3, 4)
    fixed = torch.frombuffer(bytearray(16), dtype=torch.int64)
    repeated = torch.zeros((), dtype=torch.int64).expand(values.shape)
    for out, text in [((values, fixed), "cannot grow"), ((torch._neg_view(values), repeated), "itself")]:
        with pytest.raises(RuntimeError, match=text):
            ops.max_pool2d_with_indices(image, 2, out=out)
    assert not values.any() and fixed.shape == (2,)


def test_the_forward_operators_export_as_pytorchs(image):
    class Model(torch.nn.Module):
        def forward(self, input):
            narrow = ops.max_pool2d_with_indices(input, *WINDOW, index_dtype=torch.int32)
            return *narrow, *ops.adaptive_max_pool2d(input, 4), ascend.npu_max_pool2d(input, 3, 2, 1)

    program = torch.export.export(Model(), (image,))
    assert "flashpool" not in program.graph_module.code
    assert_same(program.module()(image), Model()(image), exact=True)


def test_bad_winners_are_refused_before_out_is_touched(image, backend):
    values, indices = ops.max_pool2d_with_indices(image, *WINDOW)
    mask, out = ops.max_pool2d_with_mask(image, *WINDOW)[1], torch.full((3,), 7.0)
    strayed = indices.clone()
    strayed[1, 2, 0, 3] = 0
    for record, text in [
        (strayed, r"indices holds 0 at \(1, 2, 0, 3\), but an index must lie in its own window"),
        (indices + 2**32, "its own window"),
        (ascend.indices_to_mask(strayed, 3), "its own window"),
        (torch.zeros_like(mask), "a mask entry must point at a real element"),
        (torch.full_like(mask, 9), "a mask entry must point at a real element"),
        (indices[..., 1:], "indices has shape"),
        (mask[..., 0], "indices has shape"),
        (ascend.indices_to_mask(indices, 2), "indices has shape"),
        (indices.short(), "indices has dtype torch.int16"),
        (indices.to("meta"), "indices is on meta"),
    ]:
        with pytest.raises(RuntimeError, match=f"^max_pool2d_with_indices_backward: .*{text}"):
            ops.max_pool2d_with_indices_backward(values, image, *WINDOW, record, out=out)
    for upstream, text in [(values[1:], "grad_output has shape"), (values.double(), "grad_output has dtype")]:
        with pytest.raises(RuntimeError, match=text):
            ops.max_pool2d_with_indices_backward(upstream, image, *WINDOW, indices, out=out)
    assert out.tolist() == [7] * 3


def test_int32_indices_need_a_plane_that_they_can_count():
    input = torch.empty(1, 2**16, 2**15 + 1, device="meta")
    assert ops.adaptive_max_pool2d(input[..., 1:], 2, index_dtype=torch.int32)[1].dtype == torch.int32
    with pytest.raises(RuntimeError, match=r"int32, but .* more than 2\^31 elements"):
        ops.adaptive_max_pool2d(input, 2, index_dtype=torch.int32)


@pytest.mark.parametrize(
    "make",
    [
        lambda like: torch.empty_like(like),
        lambda like: like.new_empty(0),
        lambda like: like.new_empty(1000),
        lambda like: channels_last(like, rank_of(like)),
        lambda like: torch.stack([like, like], -1)[..., 1],
        lambda like: like.new_empty(like.numel() + 1)[1:].view(like.shape),
    ],
)
def test_out_of_any_form_is_filled_and_returned(input, make):
    pool, backward = (
        find(ops, name, input) for name in ("adaptive_max_pool{}", "adaptive_max_pool{}_backward")
    )
    values, indices = pool(input, 3, index_dtype=torch.int32)
    out, gradient = (make(values * 0), make(indices * 0)), make(torch.ones(input.shape))
    results = pool(input, 3, out=out)
    assert results[0] is out[0] and results[1] is out[1]
    assert_same(out, (values, indices), exact=True)
    assert backward(values, input, indices, out=gradient) is gradient
    assert_same(gradient, backward(values, input, indices), exact=True)


def test_a_strided_out_leaves_its_gaps_alone_and_may_interleave_with_the_input(image):
    both = torch.stack([image, torch.zeros_like(image)], -1)
    ops.max_pool2d_with_indices(both[..., 0], 3, 1, 1, out=(both[..., 1], torch.empty(0).long()))
    assert both[..., 0].equal(image) and both[..., 1].equal(F.max_pool2d(image, 3, 1, 1))


def test_a_bad_out_is_refused_and_nothing_is_written(image):
    original, values, indices = image.clone(), torch.zeros(2), torch.zeros(2, dtype=torch.int64)
    shared = torch.zeros(2, 3, 3, 4)
    for out, error, text in [
        (values, TypeError, "must be a pair"),
        ((values, None), TypeError, "must be a tensor"),
        (
            (values.double(), indices),
            RuntimeError,
            "out has dtype torch.float64, but it must be torch.float32",
        ),
        ((values, indices.short()), RuntimeError, "indices in out is torch.int16"),
        ((values, indices.to("meta")), RuntimeError, "out is on meta"),
        ((image[:, :, :3, :4], indices), RuntimeError, "may not overlap an input"),
        ((image, indices), RuntimeError, "may not overlap an input"),
        ((image.view(-1)[:0], indices), RuntimeError, "may not overlap an input"),
        ((torch.from_numpy(image.numpy())[:, :, 3:, 4:], indices), RuntimeError, "may not overlap an input"),
        ((values[:1].expand(shared.shape), indices), RuntimeError, "may not overlap itself"),
        ((shared.as_strided(shared.shape, (7, 5, 3, 2)), indices), RuntimeError, "may not overlap itself"),
        ((shared, shared.view(torch.int32)), RuntimeError, "the tensors in out share memory"),
        ((torch.zeros(2, requires_grad=True), indices), RuntimeError, "no derivative"),
    ]:
        with pytest.raises(error, match=f"^max_pool2d_with_indices: .*{text}"):
            ops.max_pool2d_with_indices(image, 2, out=out)
    with pytest.raises(RuntimeError, match=r"must be torch\.int32"):
        ops.max_pool2d_with_indices(image, 2, index_dtype=torch.int32, out=(values, indices))
    assert image.equal(original) and values.tolist() == indices.tolist() == [0, 0] and not shared.any()


def test_autograd_notices_a_write_to_out(image):
    out = torch.ones(2, 3, 3, 4)
    product = out * torch.ones((), requires_grad=True)
    ops.max_pool2d_with_indices(image, 2, out=(out, torch.empty(0).long()))
    with pytest.raises(RuntimeError, match="inplace"):
        product.sum().backward()


def test_ascends_buffer_begins_with_little_endian_indices():
    input = torch.tensor([3.0, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3]).view(1, 1, 4, 4)
    mask = ascend.indices_to_mask(ops.max_pool2d_with_indices(input, 2)[1], 2)
    assert (mask.shape, mask.dtype) == ((1, 1, 4, 64), torch.int8)
    assert mask.flatten().tolist() == [5, 0, 0, 0, 7, 0, 0, 0, 12, 0, 0, 0, 14] + [0] * 243


@pytest.mark.parametrize("planes", [(2, 3), (3,), (0, 3)])
def test_ascends_buffer_converts_back_whatever_its_unused_part_holds(planes):
    indices = channels_last(torch.randint(2**31, (*planes, 5, 7)), 2)
    mask = ascend.indices_to_mask(indices, (1, 2))
    assert mask.shape == (*planes, 2, 128)
    mask.view(-1)[4 * indices.numel() :] = -1
    shifted = torch.cat([mask.new_zeros(1), mask.flatten()])[1:].view(mask.shape)
    assert_same(ascend.mask_to_indices(shifted, (5, 7)), indices)


@pytest.mark.parametrize("winners", ["random", "first tap"])
def test_an_older_chips_bit_mask_is_refused(winners):
    """It has a row for each tap, with a bit for each window that the tap wins."""
    taps = torch.randint(4, (2, 3, 1, 256), generator=torch.Generator().manual_seed(0)) * (
        winners == "random"
    )
    bits = (taps == torch.arange(4)[:, None]).view(2, 3, 4, 32, 8)
    mask = F.pad((bits << torch.arange(8)).sum(-1), (0, 512)).to(torch.int8)
    with pytest.raises(RuntimeError, match=r"mask_to_indices: mask holds -\d+, .* bit mask of an older chip"):
        ascend.mask_to_indices(mask, (16, 16))
    with pytest.raises((RuntimeError, IndexError), match="max_pool2d_with_indices_backward: "):
        gradient, input = torch.ones(2, 3, 16, 16), torch.ones(2, 3, 32, 32)
        ops.max_pool2d_with_indices_backward(gradient, input, 2, 2, 0, 1, False, mask)


def test_ascends_converters_give_shapes_for_meta_tensors():
    mask = ascend.indices_to_mask(torch.empty(2, 3, 5, 7, dtype=torch.int64, device="meta"), (1, 2))
    assert (mask.shape, mask.is_meta) == ((2, 3, 2, 128), True)
    assert ascend.mask_to_indices(mask, (5, 7)).shape == (2, 3, 5, 7)


def test_ascends_converters_refuse_what_they_cannot_hold():
    indices = torch.zeros(1, 1, 2, 2, dtype=torch.int64)
    mask = ascend.indices_to_mask(indices, 2)
    for call, text in [
        (lambda: ascend.indices_to_mask(indices, 1), "1x1.* bit order"),
        (lambda: ascend.mask_to_indices(mask[:, :, :1], (2, 2)), "1x1.* bit order"),
        (lambda: ascend.indices_to_mask(indices + 2**31, 2), "holds 2147483648"),
        (lambda: ascend.indices_to_mask(indices.float(), 2), "dtype"),
        (lambda: ascend.mask_to_indices(mask, (5, 5)), "mask has shape"),
        (lambda: ascend.mask_to_indices(mask.byte(), (2, 2)), "dtype"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            call()


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 1, 0)])
def test_npu_max_pool2d_is_differentiable_and_keeps_the_layout(window):
    input = channels_last(torch.randn(1, 1030, 2, 3, dtype=torch.float64))
    ours = differentiate(lambda x: ascend.npu_max_pool2d(x, *window), input)
    assert_same(ours, differentiate(lambda x: F.max_pool2d(x, *window), input))
    assert ours[0].stride(1) == 1
