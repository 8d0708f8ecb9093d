"""Compiles kernels for a GPU that is not here, through the same launches that would run them.

As a script it prints the sm_90 registers, spills and access widths of the benchmark's workloads, or of those
that it is given by name: `PYTHONPATH=src:tests python tests/gpu/ahead_of_time.py resnet-stem`.

Loads should be 128 bits wide, unless in the default layout a row's length, or the distance between windows,
is no multiple of the vector. To keep up with its memory, an H100 can issue about 10 instructions for a byte.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import triton
from support.problems import torch_slots
from triton.backends.compiler import GPUTarget

import flashpool
from flashpool._bench.cases import WORKLOADS
from flashpool._engine import dispatch
from flashpool._torch import choosing
from flashpool._torch.gpu import launch, planner

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    loads: Counter  # instructions, by their width in bits
    stores: Counter
    instructions: int


@contextmanager
def compiling(target):
    """Makes every launch compile its kernel and add it to a list, and run nothing."""
    run, kernels = triton.JITFunction.run, []

    def warm_up(kernel, *arguments, **keywords):
        if keywords["warmup"]:
            kernels.append(run(kernel, *arguments, **keywords))

    # Triton keeps its target and its compiled kernels by device.
    driver = mock.Mock(get_current_target=lambda: TARGETS[target], get_current_device=lambda: target)
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", warm_up),
        mock.patch.dict(launch.OPTIONS, num_warps=launch.THREADS // TARGETS[target].warp_size),
        mock.patch.object(torch.Tensor, "item", return_value=0),
    ):
        yield kernels


def compile_plan(target, operation, problem):
    problem = problem._replace(device=torch.device("meta"))
    slots = itertools.chain(*torch_slots(operation, problem))
    tensors = [
        torch.empty_strided(slot.shape, slot.strides, dtype=slot.dtype, device="meta") for slot in slots
    ]
    with compiling(target) as kernels:
        planner.plan(operation, problem).run(*tensors)
    return kernels


def usage_of(kernel):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        report = subprocess.check_output([tool, "-res-usage", binary.name], text=True)
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, binary.name], text=True)
    instructions = len(re.findall(r"^\s+/\*\w{4,}\*/\s+(?!NOP)[@A-Z]", listing, re.MULTILINE))
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    loads, stores = (
        Counter(
            int(count or 1) * int(bits)
            for count, bits in re.findall(rf"\b{access}\.global(?:\.v(\d))?\.b(\d+)", kernel.asm["ptx"])
        )
        for access in ("ld", "st")
    )
    return Usage(registers, spilled, loads, stores, instructions)


def workload_kernels(name, dtype, layout):
    """The kernels of inference and training, at a batch that fills a GPU."""
    case = WORKLOADS[name]
    with mock.patch.object(choosing, "choose", wraps=choosing.choose) as choose:
        dispatch.forget()
        input = torch.zeros(1, *case.shape[1:], dtype=dtype)
        input = input if layout == "default" else input.movedim(1, -1).contiguous().movedim(-1, 1)
        with mock.patch.dict("os.environ", FLASHPOOL_BACKEND="torch"):
            for wants_gradient in (False, True):
                output = getattr(flashpool, case.operator)(
                    input.requires_grad_(wants_gradient), *case.arguments
                )
            output.backward(torch.zeros_like(output))
    batch = -(-200 * 2**20 // input.nbytes)
    for _, operation, problem in dict.fromkeys(call.args for call in choose.call_args_list):
        # A long grid launches one kernel several times.
        for kernel in dict.fromkeys(
            compile_plan("sm_90", operation, problem._replace(planes=(batch, problem.channels)))
        ):
            yield operation, kernel


if __name__ == "__main__":
    settings = itertools.product(
        sys.argv[1:] or WORKLOADS, (torch.float32, torch.bfloat16), ("default", "channels_last")
    )
    for setting in settings:
        for operation, kernel in workload_kernels(*setting):
            registers, spilled, loads, stores, instructions = usage_of(kernel)
            widths = f"loads {dict(loads)} stores {dict(stores)} instructions {instructions}"
            print(*setting, operation.value, kernel.name, f"registers {registers} spilled {spilled} {widths}")
