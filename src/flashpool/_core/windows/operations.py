"""The operations on windows. Saved graphs hold these names, so none may change."""

from flashpool._core.call import Call
from flashpool._core.contract import AnyOperation, Purpose, Role
from flashpool._core.dtypes import DType
from flashpool._core.forms import Form
from flashpool._core.windows import validation
from flashpool._core.windows.operands import (
    GRADIENT,
    INDICES,
    INPUT,
    INPUT_GRADIENT,
    LOCATED,
    POOLED,
    SAVED,
    STARTS,
    UNPOOLED,
    VALID,
    VALUES,
    WINNERS,
)
from flashpool._core.windows.problem import WindowProblem


class Operation(AnyOperation):
    POOL = "pool", Purpose.FORWARD, (INPUT, STARTS, VALID), (POOLED,)
    POOL_WITH_WINNERS = "pool_with_mask", Purpose.FORWARD, (INPUT, STARTS, VALID), (POOLED, WINNERS)
    BACKWARD = "backward", Purpose.BACKWARD, (GRADIENT, SAVED, STARTS, VALID), (INPUT_GRADIENT,)
    LOCATE = "locate", Purpose.AUXILIARY, (WINNERS, STARTS), (LOCATED,)
    # Reports an entry that names no real element of its window.
    CHECK_WINNERS = "check_mask", Purpose.AUXILIARY, (WINNERS,), ()
    # Reports an index outside its own window.
    ENCODE = "encode", Purpose.AUXILIARY, (INDICES,), (WINNERS,)
    # Reports an index outside the plane.
    UNPOOL = "unpool", Purpose.FORWARD, (VALUES, INDICES), (UNPOOLED,)
    # An index outside the plane takes zero.
    TAKE = "take", Purpose.BACKWARD, (UNPOOLED, INDICES), (VALUES,)

    def resolve(self, call: Call) -> WindowProblem:
        # The forms of absent operands at the end may be left out.
        has_valid = len(call.forms) == len(self.operands) and self.operands[-1] is VALID
        first, valid = call.forms[0], call.forms[-1] if has_valid else None
        assert first is not None
        if call.groups.padding_modes and VALID not in self.operands:
            raise ValueError(f"{call.function}: {self.value} takes no padding_mode")
        if self.operands[0].role is not Role.DATA:
            # A record of winners has one more dimension, for the bytes of an entry.
            shape = first.shape[:-1] if self.operands[0] is WINNERS else first.shape
            first = Form(shape, DType.float32, first.device)
        return validation.resolve(call, first, valid, self is Operation.BACKWARD, self is not Operation.POOL)
