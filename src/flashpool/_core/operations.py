"""The operations on windows, and their tensors. Saved graphs hold these names, so none may change."""

from flashpool._core.contract import AnyOperation, Operand, Purpose, Role

# The size of the input
INPUT = Operand("input", Role.DATA)
INPUT_GRADIENT = Operand("input_gradient", Role.DATA)
UNPOOLED = Operand("large", Role.DATA)

# The size of the output
POOLED = Operand("pooled", Role.DATA)
VALUES = Operand("values", Role.DATA)
GRADIENT = Operand("gradient", Role.DATA)
MASK = Operand("mask", Role.MASK)
INDICES = Operand("indices", Role.GUIDE)
LOCATED = Operand("located", Role.GUIDE)

SAVED = Operand("saved", Role.DATA, optional=True)
"""Stands for the mask, the input or nothing, as the reduction's `saves` says."""
STARTS = Operand("starts", Role.GUIDE, optional=True)
"""Where fractional windows start. Other windows have none."""
VALID = Operand("valid", Role.GUIDE, optional=True)
"""Which elements count: the caller's `mask`, under another name than the record of winners."""


class Operation(AnyOperation):
    POOL = "pool", Purpose.FORWARD, (INPUT, STARTS, VALID), (POOLED,)
    POOL_WITH_MASK = "pool_with_mask", Purpose.FORWARD, (INPUT, STARTS, VALID), (POOLED, MASK)
    BACKWARD = "backward", Purpose.BACKWARD, (GRADIENT, SAVED, STARTS), (INPUT_GRADIENT,)
    LOCATE = "locate", Purpose.AUXILIARY, (MASK, STARTS), (LOCATED,)
    # Objects to an entry that names no real element of its window.
    CHECK_MASK = "check_mask", Purpose.AUXILIARY, (MASK,), ()
    # Objects to an index outside its own window.
    ENCODE = "encode", Purpose.AUXILIARY, (INDICES,), (MASK,)
    # Objects to an index outside the plane.
    UNPOOL = "unpool", Purpose.FORWARD, (VALUES, INDICES), (UNPOOLED,)
    # An index outside the plane takes zero.
    TAKE = "take", Purpose.BACKWARD, (UNPOOLED, INDICES), (VALUES,)
