"""PyTorch's own samples for its pooling modules, from the installed wheel."""

import pytest
import torch

import flashpool

pytestmark = pytest.mark.filterwarnings("error::flashpool.FallbackWarning")

NAMES = [name for name in flashpool.nn.__all__ if hasattr(torch.nn, name) and "Unpool" not in name]


@pytest.fixture(scope="module")
def infos():
    from torch.testing._internal.common_modules import module_db

    return {info.module_cls.__name__: info for info in module_db}


def run(module, input):
    """The results, and the gradient for uneven weights."""
    torch.manual_seed(0)  # Fractional pooling draws its windows.
    results = module(input)
    results = results if isinstance(results, tuple) else (results,)
    weights = torch.randn(results[0].shape, dtype=input.dtype)
    return results, torch.autograd.grad(results[0], input, weights)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, infos):
    info = infos[name]
    samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=True)
    assert samples
    for sample in samples:
        built, (input,) = sample.constructor_input, sample.forward_input.args
        ours = getattr(flashpool.nn, name)(*built.args, **built.kwargs)
        pytorchs = info.module_cls(*built.args, **built.kwargs)
        (results, gradient), (wanted, wanted_gradient) = run(ours, input), run(pytorchs, input)
        torch.testing.assert_close(results, wanted, check_stride=True, equal_nan=True)
        if name.startswith("LPPool"):
            # At a fractional power, PyTorch gives NaN to a negative element that no window holds.
            _, slopes = run(pytorchs, torch.ones_like(input).requires_grad_())
            wanted_gradient = wanted_gradient.where(slopes != 0, 0)
        torch.testing.assert_close(gradient, wanted_gradient, equal_nan=True)
