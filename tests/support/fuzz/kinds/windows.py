"""The functions that PyTorch has too, and min pooling."""

from support.calls import Call
from support.draw import FAMILIES, block

__all__ = ["FAMILIES", "Call", "block"]
