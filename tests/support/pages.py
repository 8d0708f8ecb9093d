"""Memory that ends at protected pages, so that a stray access is a segmentation fault."""

import ctypes
import math
import mmap
import sys
from contextlib import contextmanager
from unittest import mock

import torch

from flashpool._cpu import recipes
from flashpool._jit import launch


def protect(address, size):
    """Forbids reading and writing."""
    place = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*place, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(*place, 0) == 0


def guarded_bytes(size, at_end):
    """Poisoned bytes that start or end at a page which may be neither read nor written."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    block = torch.frombuffer(mmap.mmap(-1, inner + 2 * page), dtype=torch.uint8).fill_(0xFF)
    protect(block.data_ptr(), page)
    protect(block.data_ptr() + page + inner, page)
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

    def scratch(_, count, workers):
        return (ctypes.c_char * count).from_address(take(count).data_ptr())

    def temporary(host, size, usual=recipes._temporary):
        block = take(size)
        return block if torch.is_tensor(usual(host, 0)) else block.numpy()

    with (
        mock.patch.object(launch._Scratch, "take", scratch),
        mock.patch.object(recipes, "_temporary", temporary),
    ):
        yield allocate
