"""Where the CPU's kernels cannot run, calls still get right answers, with one warning that says why."""

import ctypes
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.isolation import isolated

# Linux 6.3's PR_SET_MDWE, by which a process gives up making memory executable, as hardened services do.
REFUSE_EXECUTABLE_MEMORY = (65, 1, 0, 0, 0)


def assert_falls_back_once(cause, known_before_a_compile=True):
    import flashpool

    input = torch.randn(2, 8, 40, 40, requires_grad=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for name, arguments in [
            ("max_pool2d", (3, 2, 1)),
            ("avg_pool2d", (2,)),
            ("adaptive_max_pool2d", (3,)),
        ]:
            ours, theirs = (getattr(module, name)(input, *arguments) for module in (flashpool, F))
            gradients = [torch.autograd.grad(values.square().sum(), input) for values in (ours, theirs)]
            torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]))
    assert [warning.category for warning in caught] == [flashpool.FallbackWarning], list(map(str, caught))
    assert cause in str(caught[0].message)
    assert flashpool.explain(flashpool.max_pool2d, input, 2).backend == "torch"
    if known_before_a_compile:
        assert cause in " ".join(flashpool._torch.cpu.describe().values())


@isolated()
def test_llvmlite_is_not_installed():
    sys.modules["llvmlite"] = None
    assert_falls_back_once("llvmlite")


@isolated()
def test_llvmlites_library_does_not_load():
    def refuse(event, arguments):
        if event == "ctypes.dlopen" and "llvmlite" in str(arguments[0]):
            raise OSError("libllvmlite.so: wrong ELF class")

    sys.addaudithook(refuse)
    assert_falls_back_once("llvmlite")


@isolated()
def test_pytorch_lacks_its_parallel_loop():
    def refuse(event, arguments):
        if event == "ctypes.dlsym" and arguments[1] == "torch_parallel_for":
            raise AttributeError("undefined symbol: torch_parallel_for")

    sys.addaudithook(refuse)
    assert_falls_back_once("torch_parallel_for")


@isolated()
def test_a_kernel_is_loaded_at_no_address():
    import llvmlite.binding

    llvmlite.binding.ExecutionEngine.get_function_address = lambda engine, name: 0
    assert_falls_back_once("could not load", known_before_a_compile=False)


def can_refuse_executable_memory():
    script = f"import ctypes, sys; sys.exit(ctypes.CDLL(None).prctl{REFUSE_EXECUTABLE_MEMORY})"
    return sys.platform == "linux" and subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.skipif(not can_refuse_executable_memory(), reason="needs Linux 6.3")
@isolated()
def test_memory_cannot_be_made_executable():
    ctypes.CDLL(None).prctl(*REFUSE_EXECUTABLE_MEMORY)
    assert_falls_back_once("executable")
