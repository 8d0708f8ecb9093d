"""The Triton kernels. Triton itself is imported by the first plan that needs it."""

import functools
import importlib
import os
import shutil
from types import ModuleType

import torch

from flashpool._core.contract import AnyOperation, AnyProblem, Declined, Plan
from flashpool._core.dtypes import COMPLEX, WIDE_UNSIGNED, DType
from flashpool._core.reductions import Max, Mean, Min, Norm
from flashpool._core.windows.operations import Operation
from flashpool._core.windows.problem import WindowProblem
from flashpool._torch import edges

# AMD's GPUs are "cuda" devices to PyTorch.
DEVICE_TYPES = ("cuda", "npu")
OLDEST_TRITON = "3.6"
PROVEN_CAPABILITIES: tuple[tuple[int, int], ...] = ()
"""Those of NVIDIA's GPUs on which `make gpu` has passed. Only they get these kernels unasked."""
OLDEST_CAPABILITY = (7, 0)
"""Before it there are no atomics with an ordering, which are all that Triton writes."""
REDUCTIONS = (Max, Min, Mean, Norm)


def _capability(device: torch.device) -> tuple[int, int] | None:
    """None unless the device is NVIDIA's."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None and torch.cuda.is_available()
    return torch.cuda.get_device_capability(device) if is_nvidia else None


def is_proven(device: torch.device) -> bool:
    return _capability(device) in PROVEN_CAPABILITIES


def plan(operation: AnyOperation, problem: AnyProblem) -> Plan:
    device = problem.device.type
    if device == "cpu" and not _takes_cpu_tensors():
        raise Declined("CPU tensors are taken only with TRITON_INTERPRET=1 and FLASHPOOL_BACKEND=triton")
    if device not in (*DEVICE_TYPES, "cpu"):
        raise Declined(f"the Triton kernels do not run on {device} devices")
    if not isinstance(problem, WindowProblem) or not isinstance(operation, Operation):
        raise Declined(f"there is no Triton kernel for {problem.kind}")
    if not isinstance(problem.reduction, REDUCTIONS):
        raise Declined(f"there is no Triton kernel for the reduction {problem.reduction.name}")
    if problem.reduction.omits:
        raise Declined("there is no Triton kernel that leaves elements out")
    if not problem.is_box:
        raise Declined("there is no Triton kernel for a footprint or weights")
    if problem.dtype in (*COMPLEX, *WIDE_UNSIGNED) or problem.pooled_dtype is not problem.dtype:
        raise Declined(f"there is no Triton kernel for this reduction of {problem.dtype}")
    if device == "npu" and problem.dtype in (DType.float64, DType.uint16):
        raise Declined(f"Ascend's Triton has no {problem.dtype}")
    if (capability := _capability(problem.device)) and capability < OLDEST_CAPABILITY:
        needed, found = (".".join(map(str, each)) for each in (OLDEST_CAPABILITY, capability))
        raise Declined(f"the kernels need compute capability {needed} or later, and this GPU has {found}")
    if problem.border is not None:
        return edges.plan_on_padded(plan, operation, problem)
    _import_triton()
    from flashpool._torch.gpu import planner

    if device == "cpu" and not planner.INTERPRETED:
        raise Declined("TRITON_INTERPRET=1 was set after Triton was imported")
    if not planner.INTERPRETED and (obstacle := _obstacle()):
        raise Declined(obstacle)
    return planner.plan(operation, problem.in_simplest_layout())


def describe() -> dict[str, str]:
    try:
        version = _import_triton().__version__
    except Declined as reason:
        return {"status": f"unavailable: {reason}"}
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type in DEVICE_TYPES:
        name, obstacle = torch.get_device_module(accelerator).get_device_name(), _obstacle()
        usable = "usable" if is_proven(accelerator) else "untested on this device, so used only if asked for"
        return {
            "status": f"unusable: {obstacle}" if obstacle else usable,
            "triton": version,
            "device": name,
        }
    return {"status": "interpreter" if _takes_cpu_tensors() else "no GPU", "triton": version}


@functools.cache
def _obstacle() -> str | None:
    """Why Triton cannot launch a kernel, if it cannot. It builds its way to the driver from C."""
    triton = _import_triton()
    # Part of that may be in Triton's cache already, so starting the driver does not prove that there is one.
    if not (triton.knobs.build.impl or "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))):
        return "Triton needs a C compiler, and none was found: install gcc or clang, or set CC"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # It reports a missing header, library or device each in its own way.
        return f"Triton cannot start its driver, which needs a C compiler and Python's headers ({error})"
    return None


def _takes_cpu_tensors() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and os.environ.get("FLASHPOOL_BACKEND") == "triton"


def _import_triton() -> ModuleType:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        raise Declined(f"Triton cannot be imported ({error})") from error
    if torch.torch_version.TorchVersion(triton.__version__) < OLDEST_TRITON:
        raise Declined(f"the kernels need Triton {OLDEST_TRITON} or later, and this is {triton.__version__}")
    return triton
