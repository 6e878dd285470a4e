"""Pytree helpers for arrays in nested tuples, lists and dicts."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

type Path = tuple[Any, ...]


def flatten_with_paths(value: Any) -> dict[Path, Any]:
    """Map each leaf's key path to the leaf."""
    leaves: dict[Path, Any] = {}
    map_with_path(value, leaves.__setitem__)
    return leaves


def map_with_path(value: Any, fn: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Rebuild ``value`` with each leaf replaced by ``fn(path, leaf)``."""
    if isinstance(value, Mapping):
        mapped = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in value.items():
            mapped[key] = map_with_path(item, fn, (*path, key))
        return mapped
    if isinstance(value, tuple | list):
        items = [map_with_path(item, fn, (*path, i)) for i, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    return fn(path, value)


def format_path(name: str, path: Path) -> str:
    return name + "".join(f"[{key!r}]" for key in path)
