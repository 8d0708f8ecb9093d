"""The autograd function through which every operation gets its derivatives. Messages have their own."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.autograd import forward_ad

from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation
from flashpool._torch import private
from flashpool._torch.private import is_plain
from flashpool._torch.rules import RULES

_NO_GRADIENTS = (None,) * 8


def records_gradients() -> bool:
    """`enable_grad` inside inference mode sets the flag, but PyTorch's own operators still record nothing."""
    return is_grad_enabled() and not is_inference_mode_enabled()


def in_places(present: Sequence[bool], entries: Iterable[Any]) -> list[Any]:
    """The entries in the places that are present, with None in the others."""
    remaining = iter(entries)
    return [next(remaining) if is_present else None for is_present in present]


class Step(NamedTuple):
    """An operation as autograd records it."""

    operation: AnyOperation
    call: Call
    # Given the operands, it returns the results and what `Rules.saves` keeps.
    compute: Callable[..., tuple[Any, Iterable[Tensor | None]]]
    # The step of a prepared call keeps no None, and this says where the others belong. Its tensors are plain,
    # so no tangent will be asked of it.
    present: Sequence[bool] | None = None
    # Given a plain gradient and what was kept, it returns the first operand's gradient without a look-up.
    shortcut: Callable[..., Tensor] | None = None


class Differentiable(private.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, step: Step, *operands: Any) -> Any:
        ctx.step, (results, saved) = step, step.compute(*operands)
        if saved:
            ctx.save_for_backward(*saved)
        if step.present is None:
            ctx.save_for_forward(*saved)
        if step.present is None or type(results) is tuple:
            ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        """Autograd accepts more gradients than there are operands, if those are None."""
        if gradient is None:
            return _NO_GRADIENTS
        step, saved = ctx.step, ctx.saved_tensors
        if (
            step.shortcut
            and not is_grad_enabled()
            and is_plain(gradient)
            and (not saved or all(map(is_plain, saved)))
        ):
            return None, step.shortcut(gradient, *saved), *_NO_GRADIENTS
        if step.present is not None:
            saved = in_places(step.present, saved)
        transpose = RULES[step.operation].transpose
        found = transpose(step.operation, step.call, saved, gradient, ctx.needs_input_grad[1:])
        return None, *found, *_NO_GRADIENTS

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        operation, call, *_ = ctx.step
        # Autograd turns this off, which would hide the tangent's own tangents from an enclosing jvp.
        with private.set_forward_grad(True):
            saved = [each if each is None else _primal(each) for each in ctx.saved_tensors]
            tangent = RULES[operation].tangent(operation, call, saved, tangents)
        return tangent if len(operation.results) == 1 else (tangent, *[None] * (len(operation.results) - 1))


def _primal(tensor: Tensor) -> Tensor:
    return forward_ad.unpack_dual(tensor, level=0).primal if tensor.is_floating_point() else tensor


@functools.cache
def recorder(function: str) -> Callable[..., Any]:
    """Takes a `Step` and its operands. A `grad_fn` and its events in a profile are named after the class."""
    name = "Flash" + "".join(map(str.capitalize, function.split("_")))
    return type(name, (Differentiable,), {}).apply  # type: ignore[attr-defined, no-any-return]
