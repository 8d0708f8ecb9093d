"""These tests use a GPU where there is one, and Triton's interpreter otherwise.

They import nothing from pytest, because `scripts/gpu_check` runs them on machines that lack it.

The interpreter serves one thread at a time. It truncates to bfloat16 where a GPU rounds, and gets bfloat16's
subnormal numbers wrong.
"""

import dataclasses
import os
import warnings
from contextlib import ExitStack, contextmanager
from unittest import SkipTest, mock

import torch

from flashpool._engine import dispatch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def cases(values):
    """Runs a test for each value, or each key of a dictionary, as its argument `case`."""

    def mark(test):
        test.cases = list(values)
        return test

    return mark


def slow(test):
    """Leaves a test out of `make test`."""
    test.is_slow = True
    return test


def need_gpu(gigabytes=0):
    if DEVICE == "cpu" or torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        raise SkipTest(f"needs a GPU with {gigabytes} GB free" if gigabytes else "needs a GPU")


@contextmanager
def on_triton():
    """Forces the Triton back end, and lists the kernels that run."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, FLASHPOOL_BACKEND="triton"))
        if DEVICE == "cpu":
            stack.enter_context(_quick_interpreter())
        yield stack.enter_context(dispatch.recording())


@contextmanager
def _quick_interpreter():
    """Saves most of the interpreter's time, which goes on two things that change no result.

    It computes an overflow check after each integer operation and then ignores it, and it sets up Triton's
    language again for each call that one of our functions makes to another.
    """
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    call = InterpretedFunction.__call__

    def call_directly(function, *arguments, **keywords):
        if function.fn.__module__.startswith("triton"):
            return call(function, *arguments, **keywords)
        return function.rewrite()(*arguments, **keywords)

    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter_builder, "options", options),
        mock.patch.object(InterpretedFunction, "__call__", call_directly),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # NumPy's, about NaN and infinity
    ):
        yield
