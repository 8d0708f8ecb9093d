"""Each kernel at sizes around its vectors, with all of its memory against protected pages.

A stray access ends the test run with a segmentation fault, and pytest's fault handler names the test.
"""

import ctypes
import math
import mmap
import pkgutil

import pytest
import torch
from catalogue import CATALOGUE
from contract import check

from flashpool._backends import cpu
from flashpool._backends.cpu import recipes, strategies
from flashpool._backends.cpu.jit import launch
from flashpool._backends.cpu.jit.instruction_sets import sets_of_host
from flashpool._backends.cpu.windows import recipe

protect = ctypes.CDLL(None).mprotect
protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded_bytes(size, at_end):
    """Poisoned bytes that start or end at a page which may be neither read nor written."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    block = torch.frombuffer(mmap.mmap(-1, inner + 2 * page), dtype=torch.uint8).fill_(0xFF)
    assert protect(block.data_ptr(), page, 0) == protect(block.data_ptr() + page + inner, page, 0) == 0
    start = page + inner - size if at_end else page
    return block[start : start + size]


@pytest.mark.parametrize("entry", CATALOGUE, ids=str)
def test_kernel_stays_inside_its_memory(entry, isa, tuned, monkeypatch):
    lanes, blocks = isa.lanes(entry.dtype), []
    sizes = (
        [1]
        if "+" in entry.kernel and "one" in entry.name
        else [1, lanes - 1, lanes, lanes + 1, 2 * lanes, 3 * lanes, 4 * lanes + 3, 8 * lanes, 24 * lanes - 1]
    )
    for size in sizes:
        problem = entry.problem(size, entry.dtype)
        plan = cpu.plan(entry.operation, problem)
        assert plan.kernel == entry.kernel, size
        for at_end in (False, True):

            def take(count, at_end=at_end):
                blocks.append(guarded_bytes(count, at_end))
                return blocks[-1]

            def allocate(slot, take=take):
                memory = take(math.prod(slot.shape) * slot.dtype.itemsize)
                return memory.view(slot.dtype).as_strided(slot.shape, slot.strides)

            def scratch(_, count, take=take):
                return (ctypes.c_char * count).from_address(take(count).data_ptr())

            monkeypatch.setattr(launch._Scratch, "take", scratch)
            monkeypatch.setattr(recipes, "_temporary", take)
            check(plan, entry.operation, problem, size, allocate, special=at_end and size % 2 == 1)
            blocks.clear()


def test_catalogue_reaches_every_strategy(tuned):

    modules = {f"{strategies.__name__}.{module.name}" for module in pkgutil.iter_modules(strategies.__path__)}
    launchers = {name for name in modules if hasattr(pkgutil.resolve_name(name), "launch")}
    found = [
        recipe(entry.operation, entry.problem(300, entry.dtype), sets_of_host()[0]) for entry in CATALOGUE
    ]
    assert {step.launch.generator.__module__ for each in found for step in each.steps} == launchers
