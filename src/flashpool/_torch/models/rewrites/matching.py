"""What a rule is made of: it looks at steps through a `Match`, and returns what is to stand for the last.

A rule says only that two computations are equal. Whether one may take the other's place is for `safety`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch.fx.node import map_aggregate

from flashpool._torch.models.rewrites.program import Program
from flashpool._torch.models.rewrites.recording import OperatorCall
from flashpool._torch.models.rewrites.steps import Step


class New:
    """A call that is to be added, of a function or of a method by its name.

    Its arguments are steps, numbers that may be symbols, constants, and other new calls.
    """

    def __init__(self, target: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs


Replacement: TypeAlias = New | Step


def operands_of(replacement: Replacement) -> Iterator[Step]:
    """The existing steps that it reads."""
    if isinstance(replacement, Step):
        yield replacement
        return
    leaves: list[Any] = []
    map_aggregate((replacement.args, replacement.kwargs), leaves.append)
    for leaf in leaves:
        if isinstance(leaf, (New, Step)):
            yield from operands_of(leaf)


class Match:
    """The steps that a rule relies on. Asking what a step does makes it one of them."""

    def __init__(self, program: Program, root: Step) -> None:
        self.program = program
        self.root = root  # the step whose result is replaced
        self.site = root  # the pooling, where `report` lists the rule
        self.inner_sites: list[Step] = []
        self.steps = {root}
        self.shared: set[Step] = set()

    def take(self, step: Step, shared: bool = False) -> None:
        """A rewrite is worth making only if a step is then no longer run, unless it may be `shared`."""
        taken = {step, step.first_of or step}
        self.steps |= taken
        self.shared |= taken if shared else set()

    def call(self, step: Any, *operators: Any, shared: bool = False) -> OperatorCall | None:
        """The call that gives a step's result, alone or first, if it is of one of these operators."""
        if isinstance(step, Step):
            for call in (step.first_of or step).calls:
                if call.operator in operators:
                    self.take(step, shared)
                    return call
        return None

    def arguments(self, step: Any, function: Any, shared: bool = False) -> dict[str, Any] | None:
        """Likewise for a step that an earlier rewrite made, by giving this function keyword arguments."""
        if not isinstance(step, Step) or step.node.target is not function:
            return None
        self.take(step, shared)
        return dict(self.program.arguments_of(step)[1])

    def again(self, step: Step, old: Step, new: Replacement) -> New:
        """A step of the match as it was written, with another input."""

        def swap(each: Any) -> Any:
            if isinstance(each, Step) and each is step.first_of:
                return self.again(each, old, new)
            return new if each is old else each

        args, kwargs = map_aggregate(self.program.arguments_of(step), swap)
        return New(step.node.target, *args, **kwargs)


Pattern: TypeAlias = Callable[[Match], Replacement | None]


class Rule(NamedTuple):
    name: str
    # They are tried in turn at each step, until one matches and is safe.
    patterns: Sequence[Pattern]
    # Only on the CPU have our kernels run on hardware, so only there does a rule bring them in.
    needs_kernel: bool = True
    # A rule whose match grows as far as it can must meet the last step of a match first.
    from_the_end: bool = False


def rule(function: Pattern, needs_kernel: bool = True) -> Rule:
    """A rule of one pattern, with the function's name."""
    return Rule(function.__name__, [function], needs_kernel)
