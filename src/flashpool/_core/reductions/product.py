"""The product."""

from dataclasses import dataclass

from flashpool._core.forms import Array
from flashpool._core.reductions.base import Grouping, Jacobian, Reduction, Term
from flashpool._core.reductions.sums import Sum


@dataclass(frozen=True, kw_only=True)
class Product(Reduction):
    name = "prod"
    keeps_integers = True
    neutral = 1.0

    def jacobian(self, groups: Grouping, input: Array) -> Jacobian:
        """An element's slope is the product of the others. For a zero, that cannot be had by dividing.

        It is the product of what is not zero, times the other zeros. Those are kept as variables, since the
        second derivative needs them.
        """
        is_zero = input == 0
        rest, zeros, flags = (
            input.masked_fill(is_zero, 1),
            input.masked_fill(~is_zero, 0),
            is_zero.to(input.dtype),
        )
        of_rest, count, of_zeros = groups.reduce(Product(), rest), groups.total(flags), groups.total(zeros)
        one, two, more = (of_rest.masked_fill(~kept, 0) for kept in (count == 1, count == 2, count > 2))
        # With more zeros, this is 0 and so is its derivative. The next is NaN, where 0 might be wrong.
        unknown = of_zeros.masked_fill(count <= 2, 1).abs() ** 1.5
        terms = [
            Term(groups.result(), rest.reciprocal().masked_fill(is_zero, 0)),
            Term(one + two * of_zeros + more * unknown, flags),
            Term(-two, zeros),
        ]
        return Jacobian(Sum(), terms)
