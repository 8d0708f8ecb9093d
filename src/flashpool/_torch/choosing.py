"""Chooses the set of kernels for an operation on tensors: the CPU's, Triton's, or PyTorch's own operators."""

import os
from collections.abc import Mapping
from types import ModuleType

import torch

from flashpool._core.contract import AnyOperation, AnyProblem, Declined, Plan
from flashpool._core.windows.operations import Operation
from flashpool._engine.dispatch import Choice, announce, warn
from flashpool._torch import cpu, decompositions, gpu, private, switch

KERNEL_SETS: dict[str, ModuleType] = {"cpu": cpu, "triton": gpu, "torch": decompositions}
"""By the names that `FLASHPOOL_BACKEND` and `explain` give them, in the order in which they are asked."""


class ForcedBackendDeclined(RuntimeError):
    @classmethod
    def of(cls, function: str, backend: str | None, reason: str) -> "ForcedBackendDeclined":
        return cls(f"{function}: FLASHPOOL_BACKEND is {backend!r}, but it declines the call: {reason}")


def leave_to_pytorch(function: str, cause: str) -> None:
    """Accounts for a call that no kernel can even be asked about."""
    forced = forced_backend()
    if forced not in (None, "torch"):
        raise ForcedBackendDeclined.of(function, forced, cause)
    declined = {} if forced else {name: cause for name in KERNEL_SETS if name != "torch"}
    warn(declined)
    announce(Choice(function, Operation.POOL, "torch", f"aten.{function}", declined))


def forced_backend() -> str | None:
    name = os.environ.get("FLASHPOOL_BACKEND") or None
    if name is not None and name not in KERNEL_SETS:
        raise ValueError(f"FLASHPOOL_BACKEND is {name!r}, but it must be one of {', '.join(KERNEL_SETS)}")
    return name


def is_left_to_pytorch(device: torch.device) -> bool:
    """Whether no kernel of ours has been tested on this kind of device, and the user has asked for none."""
    if device.type in ("cpu", "meta"):
        return False
    return not (forced_backend() or device.type in switch.accelerators() or gpu.is_proven(device))


def untested(device: torch.device) -> dict[str, str]:
    """The reasons of a `Choice` on a device that `is_left_to_pytorch`."""
    return {"triton": f"the kernels have not been tested on this kind of {device.type} device"}


def choose(
    function: str, operation: AnyOperation, problem: AnyProblem, refusals: Mapping[str, str] = {}
) -> tuple[Choice, Plan]:
    """`refusals` are the reasons of kernels that gave a plan, and then declined when it first ran."""
    if is_left_to_pytorch(problem.device):
        plan = decompositions.plan(operation, problem)
        return Choice(function, operation, "torch", plan.kernel, untested(problem.device), warns=False), plan
    forced = forced_backend()
    declined: dict[str, str] = {}
    for name in [forced] if forced else KERNEL_SETS:
        try:
            if name in refusals:
                raise Declined(refusals[name])
            if name != "torch" and private.MISSING:
                raise Declined(private.MISSING)
            plan = KERNEL_SETS[name].plan(operation, problem)
        except Declined as reason:
            declined[name] = str(reason)
        else:
            return Choice(function, operation, name, plan.kernel, declined), plan
    raise ForcedBackendDeclined.of(function, name, declined[name])
