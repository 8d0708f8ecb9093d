"""Launches a kernel without asking Triton to find it again.

Triton finds a compiled kernel by hashing and comparing all of its constants, which for ours takes ten times
as long as the launch. In a plan only the tensors' addresses change, so the kernel is kept by their alignment.
`CompiledKernel.run` is not documented, so tests/gpu/test_launch.py checks what reaches the driver.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.knobs import runtime

from flashpool._core.contract import Declined

POINTER_ALIGNMENT = 16
"""Triton compiles a variant for each pointer that is not a multiple of this."""

Addresses = list[int | None]


def launcher(kernel: Any, programs: int, arguments: tuple[Any, ...], **options: Any) -> Callable[..., None]:
    """A function of the kernel's tensors. Each call must have the same dtypes, and the same of them None."""
    through_triton = kernel[(programs,)]
    variants: dict[tuple[bool, ...], Callable[[Addresses], None] | None] = {}

    def launch(*tensors: torch.Tensor | None) -> None:
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        alignment = tuple([not address or not address % POINTER_ALIGNMENT for address in addresses])
        if alignment not in variants:
            variants[alignment] = _compile(kernel, programs, tensors, arguments, options)
        # A profiler such as Proton hooks Triton's launches, and must go on seeing them.
        hook, variant = runtime.launch_enter_hook, variants[alignment]
        if variant is None or getattr(hook, "calls", hook):
            through_triton(*tensors, *arguments, **options)
        else:
            variant(addresses)

    return launch


def _compile(
    kernel: Any, programs: int, tensors: tuple[Any, ...], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[[Addresses], None] | None:
    """None under Triton's interpreter. It is apart from the launch, whose errors are no reason to decline."""
    try:
        compiled = kernel.run(*tensors, *arguments, grid=(programs,), warmup=True, **options)
        # Binding loads the kernel, which fails if it needs more than the device has.
        return _bind(compiled, programs, arguments) if compiled else None
    except Exception as error:  # Each of Triton's stages and tools has errors of its own.
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise Declined(f"Triton cannot compile {kernel.__name__} for this device ({cause})") from error


def _bind(compiled: Any, programs: int, arguments: tuple[Any, ...]) -> Callable[[Addresses], None]:
    driver = triton.runtime.driver.active
    device, stream_of, run = driver.get_current_device(), driver.get_current_stream, compiled.run
    # The last three are the hooks before and after a launch, and what they are told.
    metadata = compiled.packed_metadata, None, None, None

    def launch(addresses: Addresses) -> None:
        # Naming `compiled` here keeps it alive, and with it the module that the driver has loaded.
        run(programs, 1, 1, stream_of(device), compiled.function, *metadata, *addresses, *arguments)

    return launch
