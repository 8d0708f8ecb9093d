"""The comparison of two implementations of a function."""

import math

import torch

CLEAR_ERRORS = (RuntimeError, TypeError, ValueError, IndexError)
# In torch 2.11 an infinite norm is always 1, so only the oracle can judge ours there.
TORCH_HAS_INFINITE_NORMS = torch.nn.functional.lp_pool1d(torch.tensor([[2.0]]), math.inf, 1).item() == 2


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def differentiate(function, input, seed=0):
    """The results and, for floats, the gradient under an uneven upstream one, exact in every dtype."""
    if not input.is_floating_point():
        return as_tuple(function(input))
    leaf = input.detach().requires_grad_()
    results = as_tuple(function(leaf))
    upstream = torch.randint(-8, 9, results[0].shape, generator=torch.Generator().manual_seed(seed)) / 4
    return *results, *torch.autograd.grad(results[0], leaf, upstream.to(results[0].dtype))


def assert_same(actual, expected, what="", exact=False):
    """Floats may differ by a rounding of their own dtype, unless `exact`."""
    for left, right in zip(as_tuple(actual), as_tuple(expected), strict=True):
        tolerance = 0 if exact or not left.is_floating_point() else max(torch.finfo(left.dtype).eps, 1e-5)
        tolerance = min(tolerance, 1e-11) if left.dtype is torch.float64 else tolerance
        right = right.to(left.dtype) if left.is_floating_point() else right
        torch.testing.assert_close(
            left, right, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{what}: {text}"
        )


def refusal(function, arguments):
    """The error that an invalid call raises, which must be of a type that callers expect."""
    try:
        function(**arguments)
    except CLEAR_ERRORS as error:
        return error
    raise AssertionError("an invalid call was accepted")


def compare(what, actual, expected, slack=0):
    """Equality, unless `slack` is a tensor of the error that each element may have before it is rounded."""
    actual, expected = actual.detach(), expected.detach()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{what}: wrong shape or dtype"
    right = (actual == expected) | (actual.isnan() & expected.isnan())
    if isinstance(slack, torch.Tensor) and not right.all():
        limits = torch.finfo(actual.dtype)
        # Clamping lets the largest finite number stand beside an infinity that rounding just reached.
        ours, theirs = (tensor.double().clamp(limits.min, limits.max) for tensor in (actual, expected))
        right |= (ours - theirs).abs() <= slack.nan_to_num(0, 0) + limits.eps * (theirs.abs() + limits.tiny)
    if not right.all():
        at = tuple((~right).nonzero()[0].tolist())
        raise AssertionError(
            f"{what}: {int((~right).sum())} of {right.numel()} wrong; at {at} "
            f"{actual[at].item()}, where {expected[at].item()} is due"
        )
