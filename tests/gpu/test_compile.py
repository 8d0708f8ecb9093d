"""Every kernel compiles for NVIDIA and AMD, in processes of their own since one that interprets cannot."""

import itertools
import pkgutil
from importlib import import_module
from unittest import mock

import torch
import triton
from gpu.ahead_of_time import compile_plan, usage_of
from support.gpu import cases
from support.isolation import isolated
from support.problems import make_problem

from flashpool._core.windows.operations import Operation
from flashpool._torch.gpu import kernels

POOL, MASK, BACKWARD = Operation.POOL, Operation.POOL_WITH_WINNERS, Operation.BACKWARD
LAST = {"layout": "channels_last"}

# Between them these reach every kernel,
EVERY_KERNEL = [
    (make_problem("max", (2, 3, 8, 16), 2, dtype=torch.bfloat16), [op for op in Operation if op is not POOL]),
    (make_problem("mean", (2, 8, 9, 9), outputs=2, dtype=torch.float16, **LAST), [POOL, BACKWARD]),
    (make_problem("norm", (2, 3, 64), 64, dtype=torch.float64, power=2.5), [BACKWARD]),
    (make_problem("mean", (2, 3, 33, 33), outputs=2), [BACKWARD]),
]
# and these the other branches that are decided at compile time.
OTHER_BRANCHES = [
    (make_problem("max", (1, 2, 7, 7), outputs=1), [BACKWARD]),
    (make_problem("min", (1, 2, 40, 40), 35, 1, 17), [MASK, BACKWARD, Operation.CHECK_WINNERS]),
    (make_problem("max", (1, 4, 9, 9), 2, outputs=5, result_layout="default", **LAST), [MASK, BACKWARD]),
    (make_problem("norm", (1, 2, 9), 2, power=-3.0), [BACKWARD]),
    (make_problem("norm", (1, 2, 900), 300, 1, dilation=2, **LAST), [BACKWARD]),
    (make_problem("mean", (1, 2, 9), 2, divisor=3), [POOL, BACKWARD]),
    (make_problem("mean", (1, 2, 9), 2, dtype=torch.int64), [POOL]),
    (make_problem("max", (1, 1, 2**31 + 8), outputs=1, dtype=torch.bool), [MASK]),
]


def launched_kernels():
    modules = [
        import_module(f"{kernels.__name__}.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)
    ]
    functions = [value for module in modules for value in vars(module).values()]
    with_grid = {each.__name__ for each in functions if "first_program" in getattr(each, "arg_names", ())}
    return with_grid - {"find_site", "first_elements"}


@cases(["sm_90", "gfx942"])
@isolated(TRITON_INTERPRET="0")
def test_every_kernel_compiles(case):
    compiled = [
        kernel
        for problem, operations in EVERY_KERNEL + (OTHER_BRANCHES if case == "sm_90" else [])
        for operation in operations
        for kernel in compile_plan(case, operation, problem)
    ]
    assert {kernel.name for kernel in compiled} == launched_kernels()
    assert all(kernel.asm["cubin" if case == "sm_90" else "hsaco"] for kernel in compiled)
    assert {kernel.name for kernel in compiled if "tt.atomic" in kernel.asm["ttir"]} == {"claim"}


@isolated(TRITON_INTERPRET="0")
def test_the_stem_moves_whole_vectors_and_new_sizes_compile_nothing():
    for operation, layout in ((POOL, "default"), (MASK, "channels_last"), (BACKWARD, "default")):
        (kernel,) = compile_plan(
            "sm_90", operation, make_problem("max", (8, 64, 112, 112), 3, 2, 1, layout=layout)
        )
        usage = usage_of(kernel)
        assert max(usage.stores if operation is BACKWARD else usage.loads) == 128
        assert usage.spilled_bytes == kernel.metadata.shared == 0 and usage.registers <= 128

    # The hook sees each kernel that would be compiled, and by returning True prevents it.
    sizes = list(itertools.product((1, 2, 16, 33), (9, 16, 47, 224), range(200, 232)))
    windows = ({"kernel": 3, "stride": 2, "padding": 1}, 3), ({"outputs": 1}, 12), ({"outputs": 7}, 20)
    for window, most in windows:
        with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", return_value=True) as hook:
            for batch, height, width in sizes:
                compile_plan("sm_90", MASK, make_problem("max", (batch, 64, height, width), **window))
        variants = {call.kwargs["key"] for call in hook.call_args_list}
        assert 0 < len(variants) <= most, (window, len(variants))


@isolated(TRITON_INTERPRET="0")
def test_the_means_gradient_stores_whole_vectors_on_odd_planes():
    for side, outputs in ((7, 1), (65, 6)):
        problem = make_problem("mean", (64, 512, side, side), outputs=outputs)
        usage = usage_of(compile_plan("sm_90", BACKWARD, problem)[-1])
        # A thread stores four vectors, and an H100 affords about 10 instructions for each byte.
        assert usage.stores[128] == 4 and usage.instructions < 10 * 4 * 16
