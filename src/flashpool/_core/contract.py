"""What the engine and a set of kernels agree on, whatever is being pooled.

An operation names its arrays, and resolves a call into a problem, which gives each name a shape, strides and
a dtype. Allocation, derivatives and sharding are all worked out from those two. A set of kernels is handed
both, and answers with a `Plan` or raises `Declined`.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple, Protocol, Self, TypeAlias

from flashpool._core.call import Call
from flashpool._core.dtypes import DType
from flashpool._core.forms import Device
from flashpool._core.reductions import Reduction


class Role(Enum):
    """What an array's numbers mean."""

    DATA = "data"  # values or gradients. Only these have derivatives
    WINNERS = "winners"  # the winner of each window: see `WinnerFormat`
    GUIDE = "guide"  # where to look: indices, the starts of windows, boxes. A kernel never trusts them


class Operand(NamedTuple):
    """An array that an operation takes or returns. The name is the one in the operator's schema."""

    name: str
    role: Role
    optional: bool = False


class Purpose(Enum):
    """How `explain` and the profiler present an operation."""

    FORWARD = "forward"
    BACKWARD = "backward"
    AUXILIARY = "auxiliary"


class Slot(NamedTuple):
    """The form in which a kernel takes one array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    operand: Operand

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Slots: TypeAlias = tuple[tuple[Slot, ...], tuple[Slot, ...]]
"""Those of the operands, then those of the results."""


class AnyOperation(Enum):
    """The base of each kind of group's list of operations. A member's value is its operator's name."""

    def __new__(cls, name: str, *_: object) -> Self:
        member = object.__new__(cls)
        member._value_ = name
        return member

    def __init__(self, _: str, purpose: Purpose, operands: Sequence[Operand], results: Sequence[Operand]):
        self.purpose, self.operands, self.results = purpose, operands, results  # type: ignore[misc]

    def resolve(self, call: Call) -> "AnyProblem":
        """Validates a call on this operation's operands. While a graph is compiled, sizes may be symbols."""
        raise NotImplementedError

    def slots(self, problem: "AnyProblem") -> Slots:
        """In the operation's own order, without the arrays that the problem lacks."""
        operands = [problem.slot(operand) for operand in self.operands]
        results = [problem.slot(result) for result in self.results]
        return (
            tuple([slot for slot in operands if slot is not None]),
            tuple([slot for slot in results if slot is not None]),
        )


class AnyProblem(Protocol):
    """A validated call with all its sizes worked out. It is hashable, and holds no array."""

    @property
    def kind(self) -> str:
        """Such as "windows". A set of kernels has a module of that name."""

    @property
    def reduction(self) -> Reduction: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def device(self) -> Device: ...

    def slot(self, operand: Operand) -> Slot | None:
        """None for an optional array that this problem lacks."""

    def filler(self, result: Slot) -> float:
        """What a result holds if an operand has no elements, in which case no kernel is asked."""


Run: TypeAlias = Callable[..., bool | None]


class Plan(NamedTuple):
    """A set of kernels' answer to a problem that it accepts.

    `run` takes the operands and then the results, each in the form of its slot and none empty. It writes
    every element of the results, and returns True if it has found a wrong index. Whatever the operands hold,
    it touches no memory outside them.

    `restride` is asked before a first operand with other strides is copied. It returns a `run` that reads
    such an operand where it lies, or None.
    """

    kernel: str
    run: Run
    restride: Callable[[tuple[int, ...]], Run | None] | None = None


class Declined(Exception):
    """Raised by `plan(operation, problem)` for a valid problem that those kernels do not take.

    A plan whose kernel is compiled as it first runs raises this too, if that fails.
    """
