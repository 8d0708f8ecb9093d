"""Runs a function when a module has been imported, without importing it."""

import importlib.util
import logging
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """Lets the other finders find one module, and has its loader call back after running it."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name, self._callback, self._is_finding = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[], object]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback()


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """If the callback fails, as on a private name that has gone, that must not fail anyone's import."""

    def attempt() -> None:
        try:
            callback()
        except Exception:
            logging.getLogger("flashpool").warning("flashpool could not extend %s", name, exc_info=True)

    if sys.modules.get(name):
        attempt()
    else:
        sys.meta_path.insert(0, _Watcher(name, attempt))
