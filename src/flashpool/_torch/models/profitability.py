"""Which of PyTorch's calls are worth taking over.

Coming from the dispatcher into Python costs a call a fixed time, so it gains only if PyTorch's own kernel
would take longer than that. This is estimated and never timed: the answer decides how a result is rounded,
and so must be the same in every run.
"""

import math
from typing import NamedTuple

from flashpool._core.forms import Layout
from flashpool._core.windows.problem import WindowProblem
from flashpool._engine import dispatch
from flashpool._torch.prepared import PreparedTensors


class Device(NamedTuple):
    key: str
    smallest: int  # the fewest elements of an input that is looked at


# The figure for GPUs is an estimate: a launch from Python takes about as long as reading that much.
DEVICES = {"cpu": Device("CPU", 2**14), "cuda": Device("CUDA", 2**22), "npu": Device("PrivateUse1", 2**22)}
FEWEST_ELEMENTS = min(device.smallest for device in DEVICES.values())

# The unit of cost is a step: one element read by one of PyTorch's scalar loops on the CPU.
STEPS_TO_BREAK_EVEN = 32_000
STEPS_TO_BREAK_EVEN_IN_TRAINING = 48_000
STEPS_TO_BEGIN_A_MEAN = 7
STEPS_TO_BEGIN_A_MAXIMUM = 14  # Its first comparisons are branches that the processor cannot predict.
SLOWDOWN_IN_16_BITS = 3  # PyTorch converts such elements one by one.
# A vector loop of PyTorch's reads about ten elements in a step, and we save only a part of that time.
READS_IN_A_VECTOR_STEP = 16
LONGEST_SLOW_PLANE = 64
"""PyTorch's mean of a longer plane is at the speed of memory, so there is nothing to gain at any size."""


def is_large(prepared: PreparedTensors, training: bool) -> bool:
    problem: WindowProblem = prepared.problem
    if problem.device.type != "cpu":
        return math.prod(problem.planes) * problem.input_plane >= DEVICES[problem.device.type].smallest
    needed = STEPS_TO_BREAK_EVEN_IN_TRAINING if training else STEPS_TO_BREAK_EVEN
    return _scalar_steps(problem) >= needed * _reads_in_a_step(prepared, training)


@dispatch.cached
def gains(prepared: PreparedTensors, training: bool) -> bool:
    # The second question compiles the kernels.
    return is_large(prepared, training) and prepared.uses_own_kernels(training)


def _scalar_steps(problem: WindowProblem) -> int:
    windows = math.prod(problem.planes) * problem.output_plane
    start = STEPS_TO_BEGIN_A_MAXIMUM if problem.reduction.selects else STEPS_TO_BEGIN_A_MEAN
    slowdown = SLOWDOWN_IN_16_BITS if problem.dtype.itemsize == 2 else 1
    return slowdown * windows * (start + math.prod([axis.longest for axis in problem.axes]))


def _reads_in_a_step(prepared: PreparedTensors, training: bool) -> float:
    """PyTorch has vector code for three kinds of call."""
    problem = prepared.problem
    if "adaptive_avg" in prepared.call.function and problem.output_plane == 1:
        # It runs `mean`, which is quick. Its backward is not.
        if training:
            return 2
        is_long = problem.layout is not Layout.CHANNELS_LAST and problem.input_plane > LONGEST_SLOW_PLANE
        return math.inf if is_long and problem.dtype.itemsize > 2 else 6 * READS_IN_A_VECTOR_STEP
    if prepared.call.function == "max_pool1d" and not (training or prepared.reading.with_indices):
        return 3 * READS_IN_A_VECTOR_STEP
    return min(problem.channels, READS_IN_A_VECTOR_STEP) if problem.layout is Layout.CHANNELS_LAST else 1
