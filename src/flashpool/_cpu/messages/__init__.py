"""Messages on the CPU: `passes` go over the items, `rows` works out the terms of each, `tiles` those of many.

Nothing is sorted. The items are taken in their own order, and added to their rows in memory. So each sum has
the order that PyTorch's scatter gives it, on any number of threads.
"""

from flashpool._core.messages.message import OWN
from flashpool._core.messages.problem import MessageOperation, MessageProblem
from flashpool._cpu.messages.passes import Kernel, passes_of
from flashpool._cpu.recipes import Recipe, Step, Variant
from flashpool._jit.launch import Launch

SHARED_WORK = 4 * 2**20
"""From so many bytes of traffic on, threads repay the further passes that they need."""
ITEM_WORK = 32
"""What an item costs besides its rows, in bytes of traffic."""


def recipe(operation: MessageOperation, problem: MessageProblem, variant: Variant) -> Recipe:
    message, (operands, results) = problem.message, operation.slots(problem)
    widths = [rows.width for rows in (*message.operands, *(output.rows for output in message.outputs))]
    work = problem.counts[OWN] * (sum(widths) * problem.dtype.itemsize + ITEM_WORK)
    parts = variant.threads if work >= SHARED_WORK else 1
    passes = passes_of(message, parts > 1)
    # Threads wait for each other only at the end of a launch.
    kernels = [Kernel(message, problem.dtype, each) for each in (zip(passes) if parts > 1 else [passes])]
    launches = [Launch(kernel, parts, len(operands + results), parts, work) for kernel in kernels]  # type: ignore[arg-type]
    return Recipe(tuple(Step("messages", launch) for launch in launches))
