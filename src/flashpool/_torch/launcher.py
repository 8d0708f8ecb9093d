"""The launcher of tensors: on the CPU kernels, on Triton's, or on PyTorch's own operators."""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation, Declined, Plan, Purpose, Role, Run, Slot
from flashpool._core.forms import same_places
from flashpool._engine import dispatch
from flashpool._engine.dispatch import Choice, backend_setting, isa_setting
from flashpool._engine.launcher import Launcher, new_launcher
from flashpool._torch import choosing, cpu, decompositions, private
from flashpool._torch.switch import accelerators
from flashpool._torch.tensors import TORCH_DTYPES, check_storage

DOUBTFUL_BYTES = 2**32
"""From this size on, a result's allocation is tried before any time is spent on its plan."""


def launcher_of(operation: AnyOperation, call: Call) -> "TensorLauncher":
    return _launcher(operation, call, backend_setting(), isa_setting(), accelerators())


@dispatch.cached
def _launcher(operation: AnyOperation, call: Call, *settings: object) -> "TensorLauncher":
    return new_launcher(TensorLauncher, operation, call)


def fits(tensor: Tensor, slot: Slot) -> bool:
    """Whether a tensor of the slot's shape and dtype lies in memory as the slot does."""
    return same_places(slot.shape, slot.strides, tensor.stride()) and _is_aligned(tensor, slot)


def _is_aligned(tensor: Tensor, slot: Slot) -> bool:
    """A wide entry of a record of winners is read as one integer."""
    return slot.operand.role is not Role.WINNERS or tensor.storage_offset() % slot.shape[-1] == 0


class TensorLauncher(Launcher):
    is_profiling = staticmethod(private.is_profiling)

    def __init__(self, operation: AnyOperation, call: Call) -> None:
        super().__init__(operation, call)
        self.device = self.problem.device
        self._expected = [(*slot[:2], TORCH_DTYPES[slot.dtype]) for slot in self.operand_slots]
        if self.plan.kernel != "empty":
            self.run = {"torch": self._fall_back, "triton": self._compile_and_run}.get(
                self.choice.backend, self.run
            )

    def choose(self) -> tuple[Choice, Plan]:
        for slot in self.result_slots:
            self._try_allocating(slot)
        return choosing.choose(self.function, self.operation, self.problem)

    def without_kernel(self) -> tuple[Choice, Plan]:
        choice, plan = super().without_kernel()
        return choice._replace(backend=choosing.forced_backend() or choice.backend), plan

    def allocator(self, slot: Slot) -> Callable[[], Tensor]:
        device = self.problem.device
        if device.type == "cpu" and not private.MISSING:
            return cpu.allocator(*slot[:3])
        return partial(torch.empty_strided, *slot[:2], dtype=TORCH_DTYPES[slot.dtype], device=device)

    def copy(self, array: Tensor, slot: Slot) -> Tensor:
        return self.allocator(slot)().copy_(array.detach())

    def are_ready(self, operands: Sequence[Tensor]) -> bool:
        for tensor, (shape, strides, dtype) in zip(operands, self._expected):  # noqa: B905
            if not (
                tensor.shape == shape
                and tensor.stride() == strides
                and tensor.dtype is dtype
                and tensor.device == self.device
                # A record of winners is bytes, which must be aligned.
                and not ((offset := tensor.storage_offset()) and dtype is torch.uint8)
                and tensor.nbytes + offset * dtype.itemsize <= tensor.untyped_storage().nbytes()
            ):
                return False
        return True

    def checked_strides(self, array: Tensor, slot: Slot) -> tuple[int, ...] | None:
        # The caller's tensors were checked earlier, but a hook may have replaced a saved one since.
        dtype = TORCH_DTYPES[slot.dtype]
        if array.shape != slot.shape or array.dtype is not dtype or array.device != self.device:
            raise RuntimeError(
                f"{self.function}: an operand is {array.dtype} of shape {tuple(array.shape)} on "
                f"{array.device}, but it must be {dtype} of shape {slot.shape} on {self.device}"
            )
        check_storage(self.function, "an operand", array)
        return array.stride() if _is_aligned(array, slot) else None

    def index_error(self, operands: Sequence[Tensor]) -> Exception:
        return decompositions.index_error(self.function, self.operation, self.problem, operands)

    def watched(self, run: Run, *arrays: Tensor) -> bool | None:
        suffix = {Purpose.FORWARD: "", Purpose.BACKWARD: "_backward"}.get(self.operation.purpose)
        suffix = f"_{self.operation.value}" if suffix is None else suffix
        with private.profiler_range(f"flashpool::{self.function.removesuffix(suffix)}{suffix}"):
            return super().watched(run, *arrays)

    def _try_allocating(self, slot: Slot) -> None:
        if slot.nbytes < DOUBTFUL_BYTES:
            return
        try:
            torch.UntypedStorage(min(slot.nbytes, sys.maxsize), device=self.problem.device)
        except RuntimeError as error:
            message = f"a result of shape {slot.shape} needs {slot.nbytes:,} bytes, which cannot be allocated"
            raise type(error)(f"{self.function}: {message}") from error

    def _compile_and_run(self, *tensors: Tensor) -> bool | None:
        """Triton compiles a kernel when it first meets its tensors, so only then can it decline."""
        try:
            return self.plan.run(*tensors)
        except Declined as reason:
            refusal = {self.choice.backend: str(reason)}
        self.choice, self.plan = choosing.choose(self.function, self.operation, self.problem, refusal)
        self.run = self._fall_back
        dispatch.announce(self.choice)
        return self.run(*tensors)

    def _fall_back(self, *tensors: Tensor) -> bool | None:
        if self.choice.warns:
            dispatch.warn(self.choice.declined)
        try:
            return self.plan.run(*tensors)
        except (NotImplementedError, TypeError):  # TypeError is how MPS refuses float64.
            if self.device.type == "cpu":
                raise
        cause = f"it lacks an operator for {self.problem.dtype}, so calls are copied to the host"
        dispatch.warn({self.device.type: cause})
        on_host = [tensor.cpu() for tensor in tensors]
        has_wrong_index = self.plan.run(*on_host)
        for index in range(len(self.operand_slots), len(tensors)):
            tensors[index].copy_(on_host[index])
        return has_wrong_index
