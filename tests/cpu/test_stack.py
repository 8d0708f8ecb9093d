"""Calls and compiles need little of the stack. An overflow kills the process, so the test has its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from support.isolation import isolated

import flashpool

SMALL_STACK = 64 * 1024
# Unrolled windows spill registers, so these have the largest frames.
CALLS = [
    ("max_pool2d", (2, 4, 60, 300), torch.float32, (7, 1, 3)),
    ("avg_pool2d", (2, 4, 60, 300), torch.float64, (7, 4, 3)),
    ("max_pool3d", (1, 2, 9, 20, 130), torch.float32, (3, 1, 1)),
    ("adaptive_avg_pool2d", (2, 40, 33, 33), torch.float32, (6,)),
]


def values_and_gradient(function, input, arguments):
    values = function(input, *arguments)
    return values, *torch.autograd.grad(values, input, torch.ones_like(values))


@isolated(FLASHPOOL_BACKEND="cpu", FLASHPOOL_CACHE="off")
def test_a_small_stack_survives_the_first_compile_and_the_calls():
    threading.stack_size(SMALL_STACK)
    torch.set_num_threads(2)
    with ThreadPoolExecutor(1) as thread:
        for name, shape, dtype, arguments in CALLS:
            input = torch.randn(shape, dtype=dtype, requires_grad=True)
            expected = values_and_gradient(getattr(F, name), input, arguments)
            actual = thread.submit(values_and_gradient, getattr(flashpool, name), input, arguments)
            torch.testing.assert_close(actual.result(), expected)
    assert threading.stack_size() == SMALL_STACK
