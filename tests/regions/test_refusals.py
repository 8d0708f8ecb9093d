"""Bad input to `roi_align` and `roi_pool` gets an error that names its cause."""

import math
from unittest import mock

import pytest
import torch

import flashpool

MAP, BOXES = torch.ones(2, 5, 6, 6), torch.tensor([[0.0, 1, 1, 4, 4]] * 3)
each_function = pytest.mark.parametrize("name", ["roi_align", "roi_pool"])


@each_function
@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("image", [2, -1, 1e30, math.inf, math.nan])
def test_an_image_outside_the_batch_is_named_by_its_row(name, backend, image, monkeypatch):
    monkeypatch.setenv("FLASHPOOL_BACKEND", backend)
    boxes = BOXES.clone()
    boxes[1:, 0] = image
    for input in (MAP, MAP.clone().requires_grad_()):
        with pytest.raises(IndexError, match=f"{name}: row 1 of boxes .* images 0 to 1"):
            getattr(flashpool, name)(input, boxes, 2)


@each_function
@pytest.mark.parametrize(
    "changes, error, words",
    [
        (dict(input=MAP[:0]), IndexError, "row 0 of boxes"),
        (dict(boxes=[BOXES[:, 1:]] * 3), IndexError, r"row 0 of boxes\[2\]"),
        (dict(boxes=BOXES[:, 1:]), RuntimeError, r"shape \(3, 4\).*row.*\(image, x1, y1, x2, y2\)"),
        (dict(boxes=BOXES[0]), RuntimeError, r"boxes has shape \(5,\)"),
        (
            dict(boxes=[BOXES[:, 1:], BOXES]),
            RuntimeError,
            r"boxes\[1\] has shape \(3, 5\).*\(x1, y1, x2, y2\)",
        ),
        (dict(boxes=BOXES.tolist()), TypeError, r"boxes\[0\] is .* must be a tensor"),
        (dict(boxes=None), TypeError, "boxes is None"),
        (dict(boxes=BOXES.long()), RuntimeError, "boxes has dtype torch.int64"),
        (dict(boxes=BOXES.double()), RuntimeError, "boxes has dtype torch.float64"),
        (dict(boxes=BOXES.to("meta")), RuntimeError, "boxes is on meta"),
        (dict(boxes=BOXES.to_sparse()), NotImplementedError, "boxes is of torch.sparse_coo"),
        (dict(input=MAP.long()), NotImplementedError, "input has dtype int64"),
        (dict(input=MAP[0, 0]), RuntimeError, r"input has shape \(6, 6\)"),
        (dict(input=None), TypeError, "input is None"),
        (dict(output_size=-1), RuntimeError, "output_size is -1"),
        (dict(output_size=(2, 2, 2)), RuntimeError, r"output_size is \(2, 2, 2\)"),
        (dict(output_size=2.5), TypeError, "output_size is 2.5"),
        (dict(output_size=True), TypeError, "output_size is True"),
        (dict(output_size=2**20), RuntimeError, "cannot be allocated"),
        (
            dict(output_size=2**24, input=MAP[:, :1].expand(2, 2**14, 6, 6)),
            RuntimeError,
            "cannot be allocated",
        ),
        (
            dict(output_size=2**24, input=MAP[:, :1].expand(2, 2**16, 6, 6), boxes=[]),
            RuntimeError,
            "too large",
        ),
        (dict(output_size=2**29), RuntimeError, "output_size is .* at most 16777216 bins"),
        (dict(output_size=(1, 10**8)), RuntimeError, "output_size is .* at most 16777216 bins"),
        (dict(output_size=2**40), RuntimeError, "output_size is"),
        (dict(spatial_scale="half"), TypeError, "spatial_scale is 'half'"),
        (dict(spatial_scale=math.nan), ValueError, "spatial_scale is nan"),
    ],
)
def test_a_bad_argument_is_named(name, changes, error, words):
    with pytest.raises(error, match=f"{name}: .*{words}"):
        getattr(flashpool, name)(**dict(input=MAP, boxes=BOXES, output_size=2) | changes)


@pytest.mark.parametrize(
    "name, value", [("sampling_ratio", 1.5), ("sampling_ratio", 10**9), ("aligned", "no")]
)
def test_a_bad_way_to_sample_is_named(name, value):
    with pytest.raises((TypeError, RuntimeError), match=f"roi_align: {name} is"):
        flashpool.roi_align(MAP, BOXES, 2, **{name: value})


@each_function
def test_a_lack_of_scratch_memory_is_named(name):
    lack = mock.patch("flashpool._jit.launch._Scratch.take", side_effect=MemoryError)
    with lack, pytest.raises(RuntimeError, match=f"{name}: the call's scratch memory"):
        getattr(flashpool, name)(MAP, BOXES, (2, 3))


def test_roi_pool_takes_only_maps():
    with pytest.raises(RuntimeError, match=r"must be \(N, C, H, W\)"):
        flashpool.roi_pool(MAP[0], BOXES[:, :3], 2)


@each_function
@pytest.mark.parametrize("freed", [0, 1], ids=["input", "boxes"])
def test_a_freed_storage_is_not_read(name, freed):
    tensors = MAP.clone(), BOXES.clone()
    getattr(flashpool, name)(*tensors, 2)
    tensors[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or resized"):
        getattr(flashpool, name)(*tensors, 2)


@each_function
def test_boxes_that_changed_before_backward_are_noticed(name):
    input, boxes = MAP.clone().requires_grad_(), BOXES.clone()
    pooled = getattr(flashpool, name)(input, boxes, 2)
    boxes.data[2, 0] = 9
    with pytest.raises(IndexError, match="row 2 of boxes"):
        pooled.sum().backward()


@pytest.mark.parametrize(
    "changes",
    [
        dict(shape=[2, 5, 60, 60]),
        dict(shape=[2, 5, 6]),
        dict(bins=[2, -2]),
        dict(reduction="min"),
        dict(samples=-3),
    ],
    ids=str,
)
def test_an_operator_does_not_trust_its_settings(changes):
    settings = dict(function="roi_align", reduction="mean", bins=[2, 2], scale=1.0, samples=2, aligned=False)
    settings |= dict(shape=[2, 5, 6, 6], channels_last=False)
    assert torch.ops.flashpool.pool_regions(MAP, BOXES, **settings).shape == (3, 5, 2, 2)
    with pytest.raises((RuntimeError, ValueError), match="roi_align: "):
        torch.ops.flashpool.pool_regions(MAP, BOXES, **settings | changes)
