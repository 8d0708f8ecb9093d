"""Divides a test's cases between `make test` and `make test-all`."""

import pytest


def quick_first(count, values):
    """The values as parameters, of which all but the first `count` are slow."""
    return [
        pytest.param(value, marks=[pytest.mark.slow] * (number >= count))
        for number, value in enumerate(values)
    ]
