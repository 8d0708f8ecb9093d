"""Tensors and arguments that PyTorch lets a program make, however seldom one does."""

import copy
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.comparing import assert_same

import flashpool
from flashpool import ops

SHAPE = 2, 3, 4, 4
WINDOW = 1, 1, 0, 1, False
image, winners = torch.ones(SHAPE), torch.arange(16).view(4, 4).repeat(2, 3, 1, 1)

READERS = {
    "input": (image, lambda x: flashpool.max_pool2d(x, 2)),
    "trained input": (image, lambda x: flashpool.avg_pool2d(x.requires_grad_(), 2)),
    "copied input": (image.mT, lambda x: flashpool.avg_pool2d(x, 2)),
    "converted input": (image, lambda x: flashpool.lp_pool2d(x, torch.inf, 2)),
    "fractional input": (image, lambda x: flashpool.fractional_max_pool2d(x, 2, 2)),
    "samples": (torch.zeros(2, 3, 2), lambda x: flashpool.fractional_max_pool2d(image, 2, 2, None, False, x)),
    "unpooled values": (image, lambda x: flashpool.max_unpool2d(x, winners, 1)),
    "unpooled indices": (winners, lambda x: flashpool.max_unpool2d(image, x, 1)),
    "explicit input": (image, lambda x: ops.max_pool2d_with_mask(x, 2)),
    "indices": (winners, lambda x: ops.max_pool2d_with_indices_backward(image, image, *WINDOW, x)),
    "out": (image, lambda x: ops.adaptive_avg_pool2d_backward(image, image, out=x)),
    "gradient": (image, lambda x: flashpool.avg_pool2d(image.clone().requires_grad_(), 1).backward(x)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("freed", [False, True])
def test_a_storage_that_no_longer_holds_its_tensor_is_refused(reader, offset, freed):
    model, read = READERS[reader]
    tensor = model.new_empty(offset + model.numel()).as_strided(model.shape, model.stride(), offset)
    tensor = tensor.copy_(model).detach()
    storage = tensor.untyped_storage()
    storage.resize_(0 if freed else storage.nbytes() - 1)
    with pytest.raises(RuntimeError, match=r"has a storage of \d+ bytes"):
        read(tensor)


def test_a_norm_refuses_a_saved_input_that_was_freed():
    input = torch.ones(SHAPE, requires_grad=True)
    norms = flashpool.lp_pool2d(input, 2, 2)
    input.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has a storage of 0 bytes"):
        norms.sum().backward()


def test_a_backward_operator_takes_a_freed_input():
    input = image.clone()
    input.untyped_storage().resize_(0)
    out = torch.empty(0)
    assert ops.max_pool2d_with_indices_backward(image, input, *WINDOW, winners, out=out).equal(image)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_learned_power_gets_its_gradient(shape):
    input, power = torch.rand(2, 3, 7, 8).requires_grad_(), torch.full(shape, 3.0, requires_grad=True)

    def run(module):
        norms = module.lp_pool2d(input, power, 3, 2, True)
        return norms, *torch.autograd.grad(norms.square().sum(), (input, power))

    def tangent(module):
        return torch.func.jvp(lambda p: module.lp_pool2d(input, p, 2), (power.detach(),), (power.detach(),))

    assert_same(run(flashpool), run(F))
    assert_same(tangent(flashpool), tangent(F))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("max_pool2d", (2, 2, 0, 1, False, numpy.False_)),
        ("adaptive_max_pool2d", (2, numpy.False_)),
        ("adaptive_avg_pool2d", (numpy.array([2, 3]),)),
        ("adaptive_avg_pool2d", (torch.tensor([2, 3]),)),
        ("adaptive_max_pool2d", (range(2, 4),)),
        ("fractional_max_pool2d", (2, None, numpy.array([0.5, 0.75]), numpy.False_, torch.zeros(2, 3, 2))),
    ],
)
def test_arrays_and_their_scalars_mean_what_they_do_to_pytorch(name, arguments):
    input = torch.randn(SHAPE)
    assert_same(getattr(flashpool, name)(input, *arguments), getattr(F, name)(input, *arguments))


def test_an_empty_batch_has_a_second_derivative_of_unpooling():
    values = torch.zeros(0, 3, 4, 4, requires_grad=True)
    unpooled = flashpool.max_unpool2d(values, winners[:0], 1)
    (first,) = torch.autograd.grad(unpooled.square().sum(), values, create_graph=True)
    assert torch.autograd.grad(first.sum(), values)[0].shape == values.shape


def test_an_explanation_can_be_copied_and_pickled():
    explanation = flashpool.explain(flashpool.max_pool2d, image, 2)
    assert explanation == copy.deepcopy(explanation) == pickle.loads(pickle.dumps(explanation))
