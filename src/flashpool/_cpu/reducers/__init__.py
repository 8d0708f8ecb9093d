"""The reductions as vector code. Each is written once, and serves every kind of group."""

# Importing a module enters its reductions in the table.
from flashpool._cpu.reducers import (
    extremes,  # noqa: F401
    logsumexp,  # noqa: F401
    moments,  # noqa: F401
    norms,  # noqa: F401
    product,  # noqa: F401
    sums,  # noqa: F401
)
from flashpool._cpu.reducers.base import Place, Reducer, Request, State, join
from flashpool._cpu.reducers.options import reducers_for

__all__ = ["Place", "Reducer", "Request", "State", "join", "reducers_for"]
