"""Memory that ends at protected pages, so that a stray access is a segmentation fault."""

import ctypes
import math
import mmap
from contextlib import contextmanager
from unittest import mock

import torch

from flashpool._backends.cpu import recipes
from flashpool._backends.cpu.jit import launch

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


@contextmanager
def guarded_memory(at_end):
    """Guards scratch memory and temporaries, and yields a function that allocates a slot likewise."""
    blocks = []

    def take(count):
        blocks.append(guarded_bytes(count, at_end))
        return blocks[-1]

    def allocate(slot):
        reach = sum((size - 1) * stride for size, stride in zip(slot.shape, slot.strides, strict=True))
        memory = take((reach + 1) * slot.dtype.itemsize if math.prod(slot.shape) else 0)
        return memory.view(slot.dtype).as_strided(slot.shape, slot.strides)

    def scratch(_, count):
        return (ctypes.c_char * count).from_address(take(count).data_ptr())

    with mock.patch.object(launch._Scratch, "take", scratch), mock.patch.object(recipes, "_temporary", take):
        yield allocate
