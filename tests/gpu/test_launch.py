"""What the driver is given, through Triton's real launcher and a stub in place of the GPU."""

import os
import warnings
from unittest import mock, skipIf

import torch
import triton
from gpu.stub_driver import stub_driver
from support.isolation import isolated
from support.problems import make_problem

import flashpool
from flashpool._core.windows.operations import Operation
from flashpool._torch import gpu
from flashpool._torch.gpu import planner


def without_a_gpu(test):
    """A real driver would be found in place of the stub."""
    return skipIf(torch.cuda.is_available(), "needs a machine with no GPU")(
        isolated(TRITON_INTERPRET="0")(test)
    )


@without_a_gpu
def test_later_calls_skip_tritons_look_up_and_still_mind_alignment_and_hooks():
    memory = torch.zeros(2 * 16 * 16 + 8)

    def pool(offset):
        input = memory[offset : offset + 2 * 16 * 16].view(1, 2, 16, 16)
        result = flashpool.max_pool2d(input, 2)
        assert record().pointers == [input.data_ptr(), result.data_ptr()]
        return record().function

    run = triton.JITFunction.run
    with stub_driver() as record, mock.patch.object(triton.JITFunction, "run", autospec=True) as look_up:
        look_up.side_effect = run
        aligned, unaligned = pool(0), pool(1)
        assert aligned != unaligned
        assert [pool(offset) for offset in (4, 3, 0, 1)] == [aligned, unaligned] * 2
        assert (look_up.call_count, record().launches) == (2, 6)

        seen = []
        triton.knobs.runtime.launch_enter_hook.add(seen.append)
        assert pool(0) == aligned and len(seen) == 1


@without_a_gpu
def test_a_long_grid_is_one_launch():
    problem = make_problem("mean", (4096, 2048, 7, 7), outputs=1)
    with stub_driver() as record:
        # The stub touches no memory, so the tensors need not have the problem's size.
        planner.plan(Operation.BACKWARD, problem).run(*torch.zeros(2, 4))
        assert record().launches == 1 and record().programs > 2**16


def assert_falls_back(cause):
    """A CPU tensor stands in for a GPU's: the CPU's kernels decline it, and Triton's are offered it."""
    input, plan = torch.randn(1, 2, 8, 8), gpu.plan

    def as_if_on_a_gpu(operation, problem):
        return plan(operation, problem._replace(device=torch.device("cuda")))

    with (
        mock.patch.object(gpu, "plan", as_if_on_a_gpu),
        mock.patch("flashpool._cpu._planner", return_value="not here"),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        assert flashpool.max_pool2d(input, 2).equal(torch.nn.functional.max_pool2d(input, 2))
    assert [warning.category for warning in caught] == [flashpool.FallbackWarning]
    assert cause in str(caught[0].message)


@without_a_gpu
def test_without_a_c_compiler_calls_fall_back_and_say_why():
    os.environ.pop("CC", None)
    os.environ["PATH"] = ""
    assert_falls_back("Triton needs a C compiler")


@without_a_gpu
def test_a_driver_that_does_not_start_is_a_reason_too():
    assert_falls_back("Triton cannot start its driver")
