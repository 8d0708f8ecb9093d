"""Runs a model through the `flashpool` back end and as it is, and compares all that a user could see."""

import copy
import logging
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

from flashpool._torch.models.compiling import watching
from flashpool._torch.models.rewrites import messages


class Model(nn.Module):
    """`forward(self, *inputs)`, with some layers as attributes."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


def trained_norm(rank, channels=6, **options):
    """A batch norm whose scales have both signs, and are 0 in two channels."""
    norm = getattr(nn, f"BatchNorm{rank}d")(channels, **options)
    with torch.no_grad():
        for tensor in (norm.weight, norm.bias, norm.running_mean):
            if tensor is not None:
                tensor.normal_()
        if norm.affine:
            norm.weight[:4] = torch.tensor([0.0, 0.0, -0.7, 1.3])
            norm.bias[:2] = torch.tensor([0.5, -0.5])
        if norm.track_running_stats:
            norm.running_var.uniform_(0.5, 2)
    return norm


def strides_of(tensor):
    """No step is taken along an axis of size 1."""
    return [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def observe(run, model, inputs):
    """The results, the inputs afterwards, every gradient, and the buffers."""
    leaves = [each.detach().clone().requires_grad_(each.is_floating_point()) for each in inputs]
    given = [leaf.clone() for leaf in leaves]
    torch.manual_seed(0)
    results = run(*given)
    results = list(results) if isinstance(results, (tuple, list)) else [results]
    varying, gradients = [each for each in results if each.requires_grad], ()
    if varying:
        wanted = [each for each in (*leaves, *model.parameters()) if each.requires_grad]
        upstream = [torch.randn(each.shape, device=each.device).to(each.dtype) for each in varying]
        gradients = torch.autograd.grad(varying, wanted, upstream, allow_unused=True)
    layouts = [strides_of(each) for each in results]
    return dict(
        results=results, layouts=layouts, inputs=given, gradients=gradients, buffers=list(model.buffers())
    )


@contextmanager
def failures():
    """Lists the errors for which the back end gave up on a graph, as it does without failing the compile."""
    errors, handler, log = [], logging.Handler(logging.WARNING), logging.getLogger("flashpool")
    handler.emit = lambda record: errors.append(record.exc_info[1])
    log.addHandler(handler)
    try:
        yield errors
    finally:
        log.removeHandler(handler)


@contextmanager
def as_if_large():
    """As for a large graph, segment pools sort their items, and messages are cut up for threads."""
    with mock.patch.object(messages, "SORTED_ITEMS", 0), mock.patch("flashpool._cpu.messages.SHARED_WORK", 0):
        yield


def rules_fired(model, *inputs, then=(), backend="flashpool", dynamic=None, tolerance=None):
    """Checks a model, or a function, and lists the rules that fired. `then` holds inputs for more calls."""
    if not isinstance(model, nn.Module):
        model = Model(lambda _, *given, function=model: function(*given))
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    compiled = torch.compile(twin, backend=backend, dynamic=dynamic)
    options = {} if tolerance is None else {"rtol": tolerance, "atol": tolerance}
    fired = []
    for given in (inputs, *then):
        with watching() as seen, failures() as errors:
            found = observe(compiled, twin, given)
        if errors:
            raise errors[0]
        torch.testing.assert_close(found, observe(model, model, given), equal_nan=True, **options)
        fired.append([rewrite.rule for rewrite in seen])
    assert fired.count(fired[0]) == len(fired)
    return fired[0]


def draw(*shape, dtype=torch.float64, channels_last=False):
    tensor = torch.randn(shape, dtype=dtype)
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor


def cases(quick, **functions):
    """Gives a test each of some functions by name. The first few are in the quick suite."""
    marked = [
        pytest.param(function, id=name, marks=[pytest.mark.slow] * (number >= quick))
        for number, (name, function) in enumerate(functions.items())
    ]
    return pytest.mark.parametrize("function", marked)
