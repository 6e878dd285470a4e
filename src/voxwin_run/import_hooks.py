"""Calls a function once a program has imported a module."""

import importlib.util
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def call_after_import(names: Collection[str], callback: Callable[[], None]) -> None:
    """Calls back once, when one of ``names`` has been imported and none is still being imported."""
    if any(name in sys.modules for name in names):  # A .pth file already imported it.
        callback()
    else:
        sys.meta_path.insert(0, _Finder(names, callback))


class _Finder:
    """Delegates to the other finders, and wraps the loaders that they return."""

    def __init__(self, names: Collection[str], callback: Callable[[], None]) -> None:
        self.names, self.callback = set(names), callback
        self.pending_names: set[str] = set()
        self.load_depth = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.names or name in self.pending_names:
            return None
        self.pending_names.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.pending_names.remove(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec, self)  # type: ignore[assignment]
        return spec

    def run_loader(self, loader: Any, module: ModuleType) -> None:
        self.load_depth += 1
        try:
            loader.exec_module(module)
        finally:
            self.load_depth -= 1
        if self.names and not self.load_depth:
            # The finder stays in sys.meta_path, which another thread may be iterating over.
            self.names.clear()
            self.callback()


class _Loader:
    """Proxies a loader until ``exec_module``, which a ``find_spec`` call alone never triggers."""

    def __init__(self, spec: ModuleSpec, finder: _Finder) -> None:
        self._spec, self._loader, self._finder = spec, spec.loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._finder.run_loader(self._loader, module)
