"""Calls and compiles need little of the stack. An overflow kills the process, so the test has its own."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.catalogue import CATALOGUE
from support.isolation import isolated

import flashpool
from flashpool._jit import compiler, instruction_sets, launch

SMALL_STACK, LARGEST_FRAME = 64 * 1024, 16 * 1024
# Unrolled windows spill registers, and the gradient of a large window's maximum keeps a long array.
CALLS = [
    ("max_pool2d", (2, 4, 60, 300), torch.float32, (7, 1, 3)),
    ("avg_pool2d", (2, 4, 60, 300), torch.float64, (7, 4, 3)),
    ("max_pool3d", (1, 2, 9, 20, 130), torch.float32, (3, 1, 1)),
    ("adaptive_max_pool2d", (2, 3, 130, 130), torch.float64, (5,)),
    ("adaptive_avg_pool2d", (2, 40, 33, 33), torch.float32, (6,)),
]


def values_and_gradient(function, input, arguments):
    values = function(input, *arguments)
    return values, *torch.autograd.grad(values, input, torch.ones_like(values))


@pytest.mark.slow
@pytest.mark.parametrize("entry", CATALOGUE, ids=str)
def test_a_kernels_frame_is_small(entry, tuned):
    """AVX-512 has the largest registers to spill."""
    widest = instruction_sets.sets_for("x86_64-unknown-linux-gnu", instruction_sets._LEVEL_4)[0]
    for step in entry.steps(widest):
        assembly = compiler.assembly(launch.text_of(step.launch, widest), widest)
        # A frame of many pages is made by a loop, whose end is in r11.
        assert sum(map(int, re.findall(r"subq\t\$(\d+), %r(?:sp|11)$", assembly, re.M))) <= LARGEST_FRAME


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
