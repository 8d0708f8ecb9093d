"""The product and its gradient. Floats are multiplied in float64, and integers wrap around in int64."""

from dataclasses import dataclass

from flashpool._core import reductions
from flashpool._core.dtypes import DType
from flashpool._cpu.reducers.base import Place, Reducer, Request, Signature, SpreadTwo, State, implements
from flashpool._jit.floats import convert
from flashpool._jit.values import Value, Width, constant, where


@dataclass(frozen=True)
class Product(Reducer):
    result: DType

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (), (self.result,))

    def identity(self, width: Width) -> State:
        return (constant(1, self.lane, width),)

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return (earlier[0] * later[0],)


@dataclass(frozen=True)
class WeighFactors(Reducer):
    """A state is the product of the elements that are not zero, and the number of those that are.

    It leaves what each of the former gets once it is divided by that element, and what a zero gets.
    """

    @property
    def signature(self) -> Signature:
        return Signature((self.dtype,), (self.dtype,), self.members)

    @property
    def members(self) -> tuple[DType, ...]:
        return self.lane, self.lane

    def identity(self, width: Width) -> State:
        return constant(1, self.lane, width), constant(0, self.lane, width)

    def lift(self, *values: Value) -> State:
        element = convert(values[0], self.lane)
        one = constant(1, self.lane, element.width)
        return where(element == 0.0, one, element), where(element == 0.0, one, 0.0)

    def combine(self, earlier: State, later: State, ordered: bool = True) -> State:
        return earlier[0] * later[0], earlier[1] + later[1]

    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        weight, zeros = state[0] * convert(companions[0], self.lane), state[1]
        is_nan = weight != weight  # No number of zeros undoes that.
        return where((zeros == 0.0) | is_nan, weight, 0.0), where((zeros == 1.0) | is_nan, weight, 0.0)


@dataclass(frozen=True)
class SpreadFactors(SpreadTwo):
    def finalize(self, state: State, target: Place, *companions: Value) -> tuple[Value, ...]:
        (dividend, of_zero), element = state, convert(companions[0], self.lane)
        # An element that is in no group gets 0, even if it is NaN.
        return (where(element == 0.0, of_zero, where(dividend == 0.0, 0.0, dividend / element)),)


@implements(reductions.Product)
def _product(request: Request) -> tuple[Reducer, ...]:
    types = request.dtype, DType.float64 if request.result_dtype.is_floating_point else DType.int64
    return (
        (WeighFactors(*types), SpreadFactors(*types))
        if request.backward
        else (Product(*types, request.result_dtype),)
    )
