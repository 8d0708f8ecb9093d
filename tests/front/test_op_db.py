"""PyTorch's own samples and error inputs. Importing them freezes flags, so they get their own process."""

import warnings

import pytest
import torch
from support.comparing import as_tuple, assert_same, differentiate
from support.isolation import isolated


def check_sample(function, info, sample):
    def run(pool):
        def seeded(input):
            torch.manual_seed(0)
            return pool(input, *sample.args, **sample.kwargs)

        return seeded

    what = f"{info.name} {sample.input.shape} {sample.input.stride()} {sample.args} {sample.kwargs}"
    ours, theirs = run(function), run(getattr(torch.nn.functional, function.__name__))
    for left, right in zip(as_tuple(ours(sample.input)), as_tuple(theirs(sample.input)), strict=True):
        assert (left.shape, left.stride(), left.dtype) == (right.shape, right.stride(), right.dtype), what
        assert_same(left, right, what)
    assert_same(differentiate(ours, sample.input), differentiate(theirs, sample.input), what)


def max_pool_backward(input, *arguments, **keywords):
    """What op_db's entry for the backward operator computes, on flashpool's."""
    from flashpool import ops

    window = [keywords[name] for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]
    values, indices = ops.max_pool2d_with_indices(input, *window)
    return ops.max_pool2d_with_indices_backward(torch.ones_like(values), input, *window, indices)


@pytest.mark.slow
@isolated(FLASHPOOL_BACKEND="cpu")
def test_every_sample_and_error_input():
    from torch.testing._internal.common_methods_invocations import op_db

    import flashpool

    warnings.simplefilter("error", flashpool.FallbackWarning)
    samples = errors = 0
    for info in (info for info in op_db if "pool" in info.name):
        if info.name == "max_pool2d_with_indices_backward":
            for sample in info.sample_inputs("cpu", torch.float32):
                ours, theirs = (
                    f(sample.input, *sample.args, **sample.kwargs) for f in (max_pool_backward, info.op)
                )
                assert ours.equal(theirs) and ours.stride() == theirs.stride(), sample
                samples += 1
            continue
        function = getattr(flashpool, info.name.removeprefix("nn.functional."))
        for sample in info.sample_inputs("cpu", torch.float32):
            check_sample(function, info, sample)
            samples += 1
        for error in info.error_inputs("cpu") if info.error_inputs_func else ():
            sample = error.sample_input
            try:
                function(sample.input, *sample.args, **sample.kwargs)
            except error.error_type:
                errors += 1
            else:
                raise AssertionError(f"{info.name} accepted {sample}")
    assert samples > 3000 and errors > 50
