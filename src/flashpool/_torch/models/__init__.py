"""The ways to reach a whole model without changing its code."""
