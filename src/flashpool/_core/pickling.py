"""Pins the module by which a pickle names a definition. `flashpool._names` finds it from there."""

from typing import TypeVar

Definition = TypeVar("Definition")


def public(definition: Definition) -> Definition:
    definition.__module__ = "flashpool"
    return definition


def stored(definition: Definition) -> Definition:
    """For what is not public, but may be held in a user's pickle."""
    definition.__module__ = "flashpool._names"
    return definition
