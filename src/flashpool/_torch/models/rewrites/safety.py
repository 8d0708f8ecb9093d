"""Decides whether anything could tell that a match was replaced. No rule has a say in this.

The replacement runs at the place of the match's root. So the other steps' work moves there, and some of their
results and writes never come to be.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import product

from torch import Tensor

from flashpool._torch.models.rewrites import forms, private
from flashpool._torch.models.rewrites.matching import Match
from flashpool._torch.models.rewrites.program import Program
from flashpool._torch.models.rewrites.steps import Step, requires_grad
from flashpool._torch.private import tensors_in

Pairs = set[tuple[Step, Step]]
"""Inputs of the graph that must not overlap in memory, which can be checked only when it runs."""


class Unsafe(Exception):
    """Says why a match is left as it is."""


def check_tensors(steps: Iterable[Step], needs_kernel: bool) -> None:
    for step in steps:
        for tensor in tensors_in(private.example_of(step.node)):
            if not forms.is_ordinary(tensor):
                raise Unsafe(f"{step.node} is empty, or not an ordinary dense tensor")
            if needs_kernel and tensor.device.type != "cpu":
                raise Unsafe(f"{step.node} is not on the CPU")


def removed_steps(match: Match, operands: set[Step]) -> set[Step]:
    """The steps of a match that nothing needs once it is replaced. The others must be free to stay."""
    removed = {match.root}
    for step in sorted(match.steps - removed, reverse=True):
        if step.mode != match.root.mode:
            raise Unsafe(f"autocast or gradients are switched after {step.node}")
        if step.is_random or step.is_opaque:
            raise Unsafe(f"{step.node} cannot be run at another time")
        if step not in operands and removed.issuperset(match.program.readers_of(step)):
            removed.add(step)
        elif not (step in match.shared or step.viewed):
            raise Unsafe(f"{step.node} would be computed twice")
        elif (step.requires_grad or requires_grad(step.value)) and _is_seen_outside(match, step):
            raise Unsafe(f"{step.node} has other readers, and its gradient would lack the match's part")
    return removed


def _is_seen_outside(match: Match, step: Step) -> bool:
    program = match.program
    has_other_readers = not match.steps.issuperset(program.readers_of(step))
    return has_other_readers or _is_write_seen(program, step, _written(program, [step]))


def check_order(match: Match, removed: set[Step], operands: set[Step]) -> Pairs:
    """No step that stays may write what an earlier one of the match used, or use what that wrote."""
    program, pairs = match.program, Pairs()
    for step in match.steps - {match.root}:
        others = [other for other in program.after(step, match.root) if other not in removed]
        pairs |= _check_unwritten(program, [step, *step.reads], others)
        if step not in removed:
            pairs |= _check_unwritten(program, [each for each in operands if each < step], [step])
        elif step.writes:
            used = program.memory_of(source for other in others for source in other.reads)
            pairs |= _check_apart(program, program.memories.of(step.writes), used)
    return pairs


def could_share(program: Program, tensors: Iterable[Step], first: Step, last: Step) -> bool:
    """Whether what one step works out from these tensors would be allowed to serve a later one."""
    try:
        _check_unwritten(program, tensors, program.after(first, last))
    except Unsafe:
        return False
    return first.mode == last.mode


def _check_unwritten(program: Program, tensors: Iterable[Step], by: Iterable[Step]) -> Pairs:
    return _check_apart(program, _written(program, by), program.memory_of(tensors))


def _check_apart(program: Program, written: set[Hashable], used: set[Hashable]) -> Pairs:
    if written & used:
        raise Unsafe("a write comes between its steps")
    outside = program.outside_memory() if written and used else {}
    writers, users = (
        [step for each in memory for step in outside.get(each, ())] for memory in (written, used)
    )
    pairs = set(product(writers, users))
    if not all(program.is_real_input(step) for pair in pairs for step in pair):
        raise Unsafe("a write between its steps may reach memory from outside the graph")
    return pairs


def check_result(match: Match, operands: set[Step], result: Step, added: Sequence[Step]) -> None:
    program, root = match.program, match.root
    if not forms.have_same_form(result.value, root.value):
        raise Unsafe("the result has another dtype, shape or strides")
    if result.requires_grad != root.requires_grad and result in added:
        raise Unsafe("only one of the results has a gradient")
    if any(step.is_random for step in added) != root.is_random:
        raise Unsafe("it draws other random numbers")
    # A root that worked in place on a result of the match shares memory with nothing that is still there.
    given = program.memory_of(operands) - _dropped_writes(program, match.steps, added)
    if program.memory_of([result]) & given != program.memory_of([root]) & given:
        raise Unsafe("only one of the results shares memory with an operand")
    if (
        result in added
        and isinstance(root.value, Tensor)
        and root.requires_grad
        and _is_bypassed(program, root, result)
    ):
        raise Unsafe("only one of the results is a view, and a write would reach the other's gradient")


def _is_bypassed(program: Program, root: Step, result: Step) -> bool:
    """After a write, autograd ties each view to its base, past any view that lies between them."""
    if private.is_view(root.value) == private.is_view(result.value):
        return False
    memory = program.memory_of([root])
    has_view = any(program.memory_of([user]) & memory and not user.writes for user in program.users_of(root))
    return has_view and bool(memory & _written(program, program))


def _written(program: Program, steps: Iterable[Step]) -> set[Hashable]:
    return program.memories.of(storage for step in steps for storage in step.writes)


def _dropped_writes(program: Program, old: Iterable[Step], added: Sequence[Step]) -> set[Hashable]:
    return _written(program, old) - _written(program, added)


def check_writes(program: Program, removed: set[Step], operands: set[Step], added: Sequence[Step]) -> None:
    """The replacement may add no write, and leave one out only if all that saw it are gone."""
    if _written(program, added) & program.memory_of(operands) - _written(program, removed):
        raise Unsafe("the replacement writes to an operand")
    dropped = _dropped_writes(program, removed, added)
    for writer in removed:
        if _is_write_seen(program, writer, _written(program, [writer]) & dropped, added):
            raise Unsafe(f"the write of {writer.node} would be missed")


def _is_write_seen(
    program: Program, writer: Step, memory: set[Hashable], ignored: Sequence[Step] = ()
) -> bool:
    """Whether a write to this memory can be seen otherwise than through the writer's own result."""
    if not memory:
        return False
    later = (step for step in program.after(writer) if step not in ignored)
    older = [source for step in later for source in step.reads if source < writer]
    return bool(memory & (program.memory_of(older) | program.outside_memory().keys()))


def exposed_saves(program: Program, step: Step) -> set[Hashable]:
    """What a new step saves for backward that the old ones did not, and that may be written to before then.

    The caller is free to write to any input or output. What inference mode has made cannot be saved at all.
    """
    saved = program.memories.of(step.saves) - program.memories.of(step.inherited_saves or ())
    if not saved:
        return saved
    later = list(program.after(step))
    returned = program.memory_of(later[-1].reads)
    unsavable = program.memory_of(each for each in program if each.mode.inference)
    return saved & (program.outside_memory().keys() | returned | _written(program, later) | unsavable)
