"""Pooling composed of PyTorch's own operators: the back end of last resort, and what saved graphs hold.

Each kind of group has a module of its name, with a `plan` and an `objection`.
"""

import importlib
from collections.abc import Sequence

import torch
from torch import Tensor

from flashpool._core.contract import AnyOperation, AnyProblem, Plan


def describe() -> dict[str, str]:
    return {"status": "usable", "version": torch.__version__}


def plan(operation: AnyOperation, problem: AnyProblem) -> Plan:
    found: Plan = importlib.import_module(f"{__name__}.{problem.groups}").plan(operation, problem)
    return found


def objection(
    function: str, operation: AnyOperation, problem: AnyProblem, operands: Sequence[Tensor]
) -> Exception:
    """The error for operands that a plan has objected to. A kernel only says that an entry is wrong."""
    module = importlib.import_module(f"{__name__}.{problem.groups}")
    error: Exception = module.objection(function, operation, problem, operands)
    return error
