"""Tensors that hold one number for each row, as an index or weights do, however they were spread out."""

from collections.abc import Sequence
from typing import Any

import torch

from flashpool._torch.models.rewrites.forms import are_equal, holds
from flashpool._torch.models.rewrites.matching import Match
from flashpool._torch.models.rewrites.program import Program
from flashpool._torch.models.rewrites.steps import Step, runs


def without(numbers: Sequence[Any], axis: int) -> list[Any]:
    return [*numbers[:axis], *numbers[axis + 1 :]]


def is_vector(step: Step, axis: int) -> bool:
    """Whether every other axis has size 1."""
    return all(holds(size == 1) for size in without(step.shape, axis))


def _varies_only_along(step: Step, axis: int) -> bool:
    others = zip(without(step.shape, axis), without(step.value.stride(), axis), strict=True)
    return all(holds(size == 1) or holds(stride == 0) for size, stride in others)


def _places(step: Step) -> list[Any]:
    """The offset of the first entry, and then the size and stride of each axis along which entries differ."""
    axes = zip(step.shape, step.value.stride(), strict=True)
    varying = [(size, stride) for size, stride in axes if not (holds(size == 1) or holds(stride == 0))]
    return [step.value.storage_offset(), *(number for axis in varying for number in axis)]


def _have_same_entries(left: Step, right: Step) -> bool:
    """Whether they lie in the same places, as the `edges[1]` of one layer and that of the next do."""
    is_same_storage = left.memory == right.memory and left.dtype is right.dtype
    return is_same_storage and are_equal(_places(left), _places(right))


def are_same_vectors(left: Step, right: Step) -> bool:
    return _have_same_entries(left, right) and holds(left.value.numel() == right.value.numel())


def earliest_like(program: Program, vector: Step) -> Step:
    """Each layer takes `edges[1]` anew. On a small graph those calls count, so the first serves for all."""
    siblings = program.users_of(vector.viewed) if vector.viewed else []
    views = [each for each in siblings if each.viewed is vector.viewed and each.mode == vector.mode]
    alike = [
        each for each in views if runs(each, (torch.ops.aten.select,)) and are_same_vectors(each, vector)
    ]
    return min([vector, *(each for each in alike if are_equal(each.shape, vector.shape))])


def vector_behind(match: Match, step: Step, axis: int) -> Step | None:
    """For a tensor that repeats one number along each row: a tensor of just those numbers."""
    if not _varies_only_along(step, axis):
        return _behind_repeat(match, step, axis)
    # Views of an index are skipped to save their calls. Those of weights may be shared, with their gradients.
    while (source := step.viewed) and not (step.requires_grad and is_vector(step, axis)):
        as_long = [each for each in range(source.ndim) if holds(source.shape[each] == step.shape[axis])]
        source_axis = next((each for each in as_long if _varies_only_along(source, each)), None)
        if source_axis is None or source.ndim > step.ndim or not _have_same_entries(source, step):
            break
        match.take(step)
        step, axis = source, source_axis
    return step if is_vector(step, axis) else None


def _behind_repeat(match: Match, step: Step, axis: int) -> Step | None:
    call = match.call(step, torch.ops.aten.repeat, shared=True)
    if call is None or not holds(call["repeats"][axis] == 1):
        return None
    source_axis = axis - (step.ndim - call["self"].ndim)
    return vector_behind(match, call["self"], source_axis) if source_axis >= 0 else None
