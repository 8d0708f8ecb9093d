"""Launches a kernel without asking Triton to find it again.

Triton finds a compiled kernel by hashing and comparing all of its constants, which for ours takes ten times
as long as the launch. In a plan only the tensors' addresses change, so the kernel is kept by their alignment.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.knobs import runtime

POINTER_ALIGNMENT = 16
"""Triton compiles a variant for each pointer that is not a multiple of this."""

Addresses = list[int | None]


def launcher(kernel: Any, programs: int, arguments: tuple[Any, ...], **options: Any) -> Callable[..., None]:
    """A function of the kernel's tensors. Each call must have the same dtypes, and the same of them None."""
    through_triton = kernel[(programs,)]
    variants: dict[tuple[bool, ...], Callable[[Addresses], None]] = {}

    def launch(*tensors: torch.Tensor | None) -> None:
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        alignment = tuple([not address or not address % POINTER_ALIGNMENT for address in addresses])
        # A profiler such as Proton hooks Triton's launches, and must go on seeing them.
        hook = runtime.launch_enter_hook
        if alignment in variants and not getattr(hook, "calls", hook):
            variants[alignment](addresses)
        # Triton's interpreter compiles nothing, and returns nothing.
        elif compiled := through_triton(*tensors, *arguments, **options):
            variants[alignment] = _bind(compiled, programs, arguments)

    return launch


def _bind(compiled: Any, programs: int, arguments: tuple[Any, ...]) -> Callable[[Addresses], None]:
    driver = triton.runtime.driver.active
    device, stream_of, run = driver.get_current_device(), driver.get_current_stream, compiled.run
    # The last three are the hooks before and after a launch, and what they are told.
    metadata = compiled.packed_metadata, None, None, None

    def launch(addresses: Addresses) -> None:
        # Naming `compiled` here keeps it alive, and with it the module that the driver has loaded.
        run(programs, 1, 1, stream_of(device), compiled.function, *metadata, *addresses, *arguments)

    return launch
