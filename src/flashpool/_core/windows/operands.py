"""The arrays of the operations on windows. Saved graphs hold these names, so none may change."""

from flashpool._core.contract import Operand, Role

# The size of the input
INPUT = Operand("input", Role.DATA)
INPUT_GRADIENT = Operand("input_gradient", Role.DATA)
UNPOOLED = Operand("large", Role.DATA)

# The size of the output
POOLED = Operand("pooled", Role.DATA)
VALUES = Operand("values", Role.DATA)
GRADIENT = Operand("gradient", Role.DATA)
WINNERS = Operand("mask", Role.WINNERS)
INDICES = Operand("indices", Role.GUIDE)
LOCATED = Operand("located", Role.GUIDE)

SAVED = Operand("saved", Role.DATA, optional=True)
"""Stands for the winners, the input or nothing, as the reduction's `saves` says."""
STARTS = Operand("starts", Role.GUIDE, optional=True)
"""Where fractional windows start. Other windows have none."""
VALID = Operand("valid", Role.GUIDE, optional=True)
"""Which elements count: the caller's `mask`. Saved graphs have that name for the winners."""
