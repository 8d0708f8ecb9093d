"""Tensors as the engine meets them in `pool` and `segment_pool`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashpool._core.call import Call, Read, Reading
from flashpool._core.contract import AnyOperation
from flashpool._core.dtypes import DType
from flashpool._core.forms import Form
from flashpool._engine.dispatch import backend_setting, isa_setting
from flashpool._engine.library import LIBRARIES, Library
from flashpool._engine.prepared import key_of, look_up
from flashpool._torch import choosing, decompositions, private
from flashpool._torch.operators import apply, on_operands
from flashpool._torch.prepared import PreparedTensors, Signature, form_from, place
from flashpool._torch.private import is_plain
from flashpool._torch.schemas import as_tensor, map_constants
from flashpool._torch.tensors import (
    DTYPES,
    TORCH_DTYPES,
    check_dense,
    check_plain_storage,
    dtype_of,
    form_of,
    widest_float,
)

_NAMES = {theirs: ours.name for theirs, ours in DTYPES.items()}


def _prepare(read: Read, arguments: Any, _: object, *signatures: Signature | None) -> PreparedTensors | None:
    reading = read(arguments, *[each and form_from("flashpool", each) for each in signatures])
    return None if reading.converts else PreparedTensors(reading)


class TensorLibrary(Library):
    array_type = Tensor

    def accept(self, function: str, name: str, value: Any) -> Tensor:
        if is_plain(value) and value.dtype in DTYPES:
            check_plain_storage(function, name, value)
        else:
            check_dense(function, name, value)
            dtype_of(function, value.dtype)
        return value  # type: ignore[no-any-return]

    def form(self, array: Tensor) -> Form:
        return form_of("flashpool", array)

    def default_float(self) -> str:
        return _NAMES[torch.get_default_dtype()]

    def find(self, read: Read, arguments: tuple[Any, ...], *arrays: Tensor | None) -> PreparedTensors | None:
        signatures: list[Signature | None] = []
        for each in arrays:
            if each is not None and not is_plain(each):
                return None
            signatures.append(
                None if each is None else (each.shape, each.stride(), each.dtype, each.is_cpu or place(each))
            )
        key, settings = key_of(arguments), (backend_setting(), isa_setting())
        return None if key is None else look_up(_prepare, read, key, settings, *signatures)

    def read(self, read: Read, arguments: tuple[Any, ...], *arrays: Tensor | None) -> Reading:
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            # Checks pass over sizes that are being traced, so they run first on numbers.
            with private.paused_trace():
                reading = super().read(read, arguments, *arrays)
                if not reading.converts:
                    reading.operation.resolve(reading.call)
        return super().read(read, arguments, *arrays)

    def compute(self, operation: AnyOperation, call: Call, *operands: Any) -> Any:
        if private.is_saving_graph() or private.MISSING:
            if private.MISSING:
                choosing.leave_to_pytorch(call.function, private.MISSING)
            return decompositions.record(operation, on_operands(call, operands), operands)
        if hasattr(operands[0], "device_mesh"):
            call = map_constants(call, lambda each: _beside(operands[0], as_tensor(each)))
        return apply(operation, call, *[_beside(operands[0], each) for each in operands])

    def can_look_at(self, array: Tensor) -> bool:
        return is_plain(array)

    def may_derive(self, array: Tensor) -> bool:
        """A tensor that is not plain may have a tangent."""
        if array.requires_grad and torch.is_grad_enabled():
            return True
        return not is_plain(array)

    def traced_constants(self, values: Sequence[Any]) -> list[Tensor | None] | None:
        tensors = [each for each in values if isinstance(each, Tensor)]
        if not torch.compiler.is_dynamo_compiling() and all(map(is_plain, tensors)):
            return None
        dtype = widest_float(tensors[0].device) if tensors else torch.float64
        return [None if each is None else torch.as_tensor(each, dtype=dtype).detach() for each in values]

    def promoted(self, first: Tensor, second: Tensor) -> DType | None:
        """Autocast leaves a model with floats of several widths."""
        if (
            first.is_floating_point()
            and second.is_floating_point()
            and torch.is_autocast_enabled(first.device.type)
        ):
            return DTYPES[torch.promote_types(first.dtype, second.dtype)]
        return None

    def segments_in(self, index: Tensor, mask: Tensor | None) -> Any:
        index = index if index.dtype.is_signed else index.long()  # Few operators take wide unsigned integers.
        if mask is None:
            largest, least = index.max(), 0
        else:
            largest, least = torch.where(mask, index.clamp(min=0), -1).max(), -1
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            return largest.long() + 1
        return torch.sym_max(largest.item(), least) + 1

    def cast(self, array: Tensor, dtype: DType) -> Tensor:
        return array.to(TORCH_DTYPES[dtype])

    def filled(self, array: Tensor, where: Tensor, value: float) -> Tensor:
        return array.masked_fill(where, value)

    def moved(self, array: Tensor, source: int, destination: int) -> Tensor:
        return array.movedim(source, destination)

    def broadcast(self, array: Tensor, shape: Sequence[int]) -> Tensor:
        return array.expand(*shape)

    def permuted(self, array: Tensor, order: Sequence[int]) -> Tensor:
        return array.permute(*order)

    def trues(self, beside: Tensor, shape: Sequence[int]) -> Tensor:
        return torch.ones(shape, dtype=torch.bool, device=beside.device)

    def as_pairs(self, array: Tensor) -> Tensor:
        return torch.view_as_real(array.resolve_conj())

    def from_pairs(self, array: Tensor) -> Tensor:
        return torch.view_as_complex(array.contiguous())


def _beside(input: Tensor, other: Tensor | None) -> Tensor | None:
    """A plain mask that goes with a DTensor counts as replicated."""
    if other is None or not hasattr(input, "device_mesh") or hasattr(other, "device_mesh"):
        return other
    from flashpool._torch.sharding import replicated

    return replicated(other, input.device_mesh)


TENSORS = TensorLibrary()
LIBRARIES.append(TENSORS)
