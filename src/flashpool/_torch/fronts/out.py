"""The rules for `out=`, all of which are checked before anything is written."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashpool._core.arguments import describe
from flashpool._core.call import Call
from flashpool._core.contract import Slot
from flashpool._core.windows.operations import Operation
from flashpool._torch import operators
from flashpool._torch.launcher import fits
from flashpool._torch.private import is_plain, storage_address
from flashpool._torch.tensors import TORCH_DTYPES, check_dense, check_storage


class Extent(NamedTuple):
    """The bytes that a tensor's elements take up. The last dimension runs over one element."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, resized: Slot | None = None) -> "Extent":
        shape, strides = (tensor.shape, tensor.stride()) if resized is None else resized[:2]
        width = tensor.element_size()
        # An empty tensor has no address of its own, but would grow from its place in its storage.
        address = storage_address(tensor) + int(tensor.storage_offset()) * width
        return cls(address, (*shape, width), (*(stride * width for stride in strides), 1))

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.address
        return (
            self.address + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        )

    def within(self, marks: Tensor, origin: int) -> Tensor:
        return marks.as_strided(self.shape, self.strides, self.address - origin)

    def meets(self, other: "Extent") -> bool:
        if max(self.address, other.address) >= min(self.end, other.end):
            return False
        # Slices of one tensor can interleave without sharing an element, so the bytes are marked one by one.
        origin = min(self.address, other.address)
        marks = torch.zeros(max(self.end, other.end) - origin, dtype=torch.bool, device="cpu")
        self.within(marks, origin).fill_(True)
        return bool(other.within(marks, origin).any())

    def repeats(self) -> bool:
        """Whether two elements share memory."""
        reach, nested = 1, True
        for step, size in sorted(zip(self.strides, self.shape, strict=True)):
            nested &= size == 1 or step >= reach
            reach += (size - 1) * step
        if nested or 0 in self.shape:
            return False
        marks = torch.zeros(self.end - self.address, dtype=torch.bool, device="cpu")
        return self.within(marks, self.address).fill_(True).numel() != int(marks.count_nonzero())


def unpack(function: str, out: Any, count: int) -> tuple[Tensor, ...]:
    if count == 2 and not (isinstance(out, (tuple, list)) and len(out) == 2):
        raise TypeError(f"{function}: out is {describe(out)}, but it must be a pair of tensors")
    targets = tuple(out) if count == 2 else (out,)
    for target in targets:
        check_dense(function, "out", target)
    return targets


def check(function: str, targets: Sequence[Tensor], slots: Sequence[Slot], **inputs: Tensor) -> None:
    """The first input is the one whose values are used, and says where the results must be."""
    source = next(iter(inputs.values()))
    for target, slot in zip(targets, slots, strict=True):
        if target.dtype != (dtype := TORCH_DTYPES[slot.dtype]):
            raise RuntimeError(f"{function}: out has dtype {target.dtype}, but it must be {dtype}")
        if target.device != source.device:
            raise RuntimeError(f"{function}: out is on {target.device}, but it must be on {source.device}")
    check_storage(function, next(iter(inputs)), source)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (source, *targets)):
        raise RuntimeError(f"{function}: out is given and a tensor requires grad, but out= has no derivative")
    plain = [(target, slot) for target, slot in zip(targets, slots, strict=True) if is_plain(target)]
    if plain:
        written = [_extent(function, target, slot) for target, slot in plain]
        _check_overlap(function, [target for target, _ in plain], written, inputs)


def _extent(function: str, target: Tensor, slot: Slot) -> Extent:
    """What writing a result would change, if the target can take it."""
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{function}: out is an inference tensor, but inference mode is off")
    storage = target.untyped_storage()
    start = storage.data_ptr()  # This also gives a copy-on-write target memory of its own.
    if target.shape == slot.shape:
        check_storage(function, "out", target)
        return Extent.of(target)
    extent = Extent.of(target, slot)
    if extent.end > start + storage.nbytes() and not storage.resizable():
        raise RuntimeError(
            f"{function}: out has shape {tuple(target.shape)}, but it must be {slot.shape}, "
            "as its storage cannot grow"
        )
    return extent


def _check_overlap(
    function: str, targets: Sequence[Tensor], written: Sequence[Extent], inputs: dict[str, Tensor]
) -> None:
    def meet(left: Tensor, first: Extent, right: Tensor, second: Extent) -> bool:
        # Resizing moves a storage that is too small, so it never grows into a neighbour.
        return _share_storage(left, right) and first.meets(second)

    pairs = list(zip(targets, written, strict=True))
    for target, extent in pairs:
        if extent.repeats():
            raise RuntimeError(
                f"{function}: out has strides {target.stride()}, but it may not overlap itself"
            )
        for name, tensor in inputs.items():
            if is_plain(tensor) and meet(target, extent, tensor, Extent.of(tensor)):
                raise RuntimeError(
                    f"{function}: out shares memory with {name}, but it may not overlap an input"
                )
    if any(meet(*first, *second) for first, second in combinations(pairs, 2)):
        raise RuntimeError(f"{function}: the tensors in out share memory, but they may not overlap")


def _share_storage(left: Tensor, right: Tensor) -> bool:
    first, second = left.untyped_storage(), right.untyped_storage()
    starts = storage_address(left), storage_address(right)
    end = min(starts[0] + first.nbytes(), starts[1] + second.nbytes())
    return first is second or (left.device == right.device and max(starts) < end)


def apply_into(
    targets: Sequence[Tensor | None], operation: Operation, call: Call, *operands: Any
) -> list[Tensor]:
    """Runs an operation into checked targets. A result whose target is None gets a new tensor."""
    present = [tensor for tensor in operands if tensor is not None]
    if not all(tensor is None or is_plain(tensor) for tensor in (*present, *targets)):
        results = operators.apply(operation, call, *operands)
        return list(map(deliver, targets, results if len(targets) > 1 else [results]))
    launcher = operators.launcher_for(operation, call, (*operands, None)[: len(operation.operands)])
    places = []
    for target, slot, allocate in zip(targets, launcher.result_slots, launcher.allocators, strict=True):
        if target is not None and target.shape != slot.shape:
            target.resize_(slot.shape).as_strided_(slot.shape, slot.strides)
        places.append(target if target is not None and fits(target, slot) else allocate())
    return list(map(deliver, targets, launcher.write(present, places)))


def deliver(target: Tensor | None, result: Tensor) -> Tensor:
    if target is None:
        return result
    if target is result:
        # A kernel's writes are invisible to autograd, which may have saved the old contents.
        torch.autograd.graph.increment_version(target)
        return target
    return (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
