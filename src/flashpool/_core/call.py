"""A call as one value: groups of elements, a reduction, and the forms of the arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from flashpool._core.forms import Form
from flashpool._core.reductions import Reduction


class Call(NamedTuple):
    """It holds no array. A graph stores all of it but the forms, which it reads off its tensors."""

    function: str  # as errors name it
    groups: Any  # `Windows`, `Segments` or `Regions`
    reduction: Reduction
    forms: tuple[Form | None, ...] = ()  # of an operation's operands, with None for one that is absent

    def on(self, *forms: Form | None) -> "Call":
        return Call(self.function, self.groups, self.reduction, forms)

    def of(self, reduction: Reduction) -> "Call":
        """Another reduction over the same groups."""
        return Call(self.function, self.groups, reduction, self.forms)

    def over(self, **changes: Any) -> "Call":
        """The same reduction over groups that differ in these fields."""
        return Call(self.function, self.groups._replace(**changes), self.reduction, self.forms)


class Reading(NamedTuple):
    """What the arguments of a public function ask for."""

    call: Call
    operation: Any  # the `AnyOperation` that gives its result
    with_indices: bool = False  # the operation's second result is to be turned into indices
    converts: bool = False  # the input must be turned into another array first
    arrangement: Any = None  # the `Arrangement` of the view that the call is on, unless it is on the array


Read: TypeAlias = Callable[..., Reading]
"""Takes a public function's arguments as a tuple, and then the form of each of its arrays, or None."""
