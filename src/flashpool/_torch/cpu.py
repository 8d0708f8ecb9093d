"""The CPU kernels on tensors: PyTorch lends them its allocator and its threads."""

import ctypes
import functools
import sys
from collections.abc import Callable

import torch

from flashpool import _cpu
from flashpool._core.contract import AnyOperation, AnyProblem, Declined, Plan
from flashpool._core.dtypes import DType
from flashpool._cpu.host import Host
from flashpool._jit.threads import ThreadPool
from flashpool._torch import private
from flashpool._torch.tensors import TORCH_DTYPES


def allocator(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Callable[[], torch.Tensor]:
    return functools.partial(private.empty_on_cpu, shape, strides, TORCH_DTYPES[dtype])


@functools.cache
def host() -> Host:
    # A library's handle also finds the symbols of those that it depends on, except on Windows.
    library = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    try:
        parallel_for = ctypes.cast(ctypes.CDLL(library).torch_parallel_for, ctypes.c_void_p).value
    except (AttributeError, OSError) as error:
        raise Declined(f"torch_parallel_for was not found in {library}: {error}") from error
    if not parallel_for:
        raise Declined(f"torch_parallel_for has no address in {library}")
    return Host(private.address_to_read, allocator, ThreadPool(torch.get_num_threads, lambda _: parallel_for))


def plan(operation: AnyOperation, problem: AnyProblem) -> Plan:
    return _cpu.plan(operation, problem, host())


def describe() -> dict[str, str]:
    try:
        host()
    except Declined as reason:
        return {"status": f"unusable: {reason}"}
    return _cpu.describe()
