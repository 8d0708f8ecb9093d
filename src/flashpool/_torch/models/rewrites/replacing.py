"""Puts a replacement in the place of a match, if `safety` finds nothing against it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from flashpool._torch.models.rewrites import forms, private, safety
from flashpool._torch.models.rewrites.matching import Match, New, Replacement, operands_of
from flashpool._torch.models.rewrites.program import Program
from flashpool._torch.models.rewrites.safety import Pairs, Unsafe
from flashpool._torch.models.rewrites.steps import Step


class _Trial:
    """Adds steps to the graph, which nothing reads yet."""

    def __init__(self, match: Match, removed: set[Step], operands: set[Step]) -> None:
        self.match, self.program, self.removed, self.operands = match, match.program, removed, operands
        self.added: list[Step] = []
        self.tracked = {source for step in match.steps for source in step.tracked}

    def add(self, new: Replacement, before: Step) -> Step:
        if isinstance(new, Step):
            return new

        def resolve(argument: Any) -> Any:
            argument = self._source_of(argument, before) if isinstance(argument, forms.SYMBOLS) else argument
            return self.add(argument, before).node if isinstance(argument, (New, Step)) else argument

        args, kwargs = map_aggregate((new.args, new.kwargs), resolve)
        try:
            step = self.program.add(before, self.match.root.mode, new.target, args, kwargs, self.tracked)
        except Exception as error:
            raise Unsafe(f"the replacement refuses its arguments: {error}") from error
        private.annotate(step.node, self.match.site.node, step.value)
        self.added.append(step)
        self.tracked |= {step} if step.requires_grad else set()
        return step

    def _source_of(self, number: Any, before: Step) -> Any:
        """Where the graph can get a symbolic number from."""
        formula = private.expression_of(number)
        if formula.is_number:
            return int(number) if isinstance(number, torch.SymInt) else float(number)

        def fits(other: Any) -> bool:
            return type(other) is type(number) and private.expression_of(other) == formula

        earlier = [step for step in self.program if step < before and step not in self.removed]
        for step in earlier:
            if fits(step.value):
                return step
        # Asking any other tensor than an operand may keep it in memory for longer.
        for step in sorted(earlier, key=lambda step: step not in self.operands):
            for axis, size in enumerate(step.shape if isinstance(step.value, Tensor) else ()):
                if fits(size):
                    return New("size", step, axis)
        raise Unsafe(f"no step gives the number {number}")

    def conform(self, result: Step) -> Step:
        """A step that is now skipped may have copied its input to the default layout."""
        root = self.match.root
        old = root.value
        if not (
            isinstance(old, Tensor) and result in self.added and forms.have_same_shape(result.value, old)
        ):
            return result
        if not forms.have_same_strides(result.value, old) and old.is_contiguous():
            result = self.add(New("contiguous", result), root)
        # Autograd refuses some writes to a view that was made without gradients.
        if private.is_view(result.value) and not private.is_view(old) and not root.requires_grad:
            result = self.add(New("detach", result), root)
        return result

    def stand_in(self, step: Step) -> Step | None:
        """A tensor without memory, for the users that ask a removed step only for its size or its dtype."""
        users = [user for user in self.program.users_of(step) if user not in self.removed]
        if not users:
            return None
        options = {"dtype": step.dtype, "device": step.value.device}
        empty = self.add(New(torch.empty_strided, tuple(step.shape), (0,) * step.ndim, **options), step)
        for user in users:
            answer = self.program.rerun(user, {step: empty.value})
            if not forms.have_same_form(answer.value, user.value):
                raise Unsafe(f"{user.node} depends on the strides of {step.node}")
        return empty

    def commit(self, result: Step, stand_ins: dict[Step, Step]) -> None:
        """Has the graph read the new steps, and drops the old."""
        program, root, removed = self.program, self.match.root, sorted(self.removed)
        for step in self.added:
            step.inherited_saves = [storage for old in removed for storage in _original_saves(old)]
        if result in self.added:  # Later steps were seen with the root's memory.
            for pair in zip(result.memory, root.memory, strict=True):
                program.memories.join(pair)
        for old, new in (stand_ins | {root: result}).items():
            program.redirect([user for user in program.users_of(old) if user not in removed], old, new)
        sources = [source for step in removed for source in program.inputs_of(step)]
        for step in reversed(removed):
            program.erase(step)
        program.erase_unused([*sources, *stand_ins.values()])


def replace(match: Match, replacement: Replacement, needs_kernel: bool) -> Pairs:
    """Raises `Unsafe`, and leaves the graph as it was, if it cannot."""
    program, root, operands = match.program, match.root, set(operands_of(replacement))
    safety.check_tensors(match.steps | operands, needs_kernel)
    removed = safety.removed_steps(match, operands)
    pairs = safety.check_order(match, removed, operands)
    trial = _Trial(match, removed, operands)
    try:
        result = trial.conform(trial.add(replacement, root))
        safety.check_result(match, operands, result, trial.added)
        safety.check_writes(program, removed, operands, trial.added)
        stand_ins = {step: trial.stand_in(step) for step in sorted(removed - {root})}
    except Unsafe:
        for step in reversed(trial.added):
            program.erase(step)
        raise
    trial.commit(result, {step: empty for step, empty in stand_ins.items() if empty is not None})
    return pairs


def _original_saves(step: Step) -> Iterable[Any]:
    return step.saves if step.inherited_saves is None else step.inherited_saves


def copy_exposed_saves(program: Program) -> None:
    """Has each new step save a copy of whatever might be overwritten before backward needs it.

    This comes after all the rules, since a later one may replace a step by one that saves less.
    """
    for step in [step for step in program if step.inherited_saves is not None]:
        if not (exposed := safety.exposed_saves(program, step)):
            continue
        for source in sorted(step.reads):
            if program.memory_of([source]) & exposed:
                copy = program.add(step, step.mode, "clone", [source.node], {}, step.tracked)
                program.redirect([step], source, copy)
        if not forms.have_same_form(program.rerun(step).value, step.value):
            raise Unsafe(f"{step.node} has other strides once it reads a copy")
        if program.memory_of([step]) & exposed:
            users = program.users_of(step)
            copy = program.add(next(program.after(step)), step.mode, "clone", [step.node], {}, {step})
            program.redirect(users, step, copy)
