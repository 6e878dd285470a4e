"""Argument handling shared by the NumPy API: array conversion, mask checks and caching."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from voxwin.runtime.memory import Array

_SCALAR_TYPES = frozenset({int, str, bool, type(None)})
_NUMBER_TYPES = (int, float, complex, np.generic)
_INT_TYPES = frozenset({int})


def as_array(name: str, value: Any) -> Array:
    """``numpy.asarray(value)``, but raise if an element is masked."""
    if type(value) is np.ndarray:
        return value
    array = as_array_or_masked(value)
    check_unmasked(name, array)
    return np.asarray(array)


def as_array_or_masked(value: Any) -> Array:
    """Convert to an ndarray, or to a masked array if ``value`` is or contains one."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, Sequence) and _is_nested(value):
        items = [as_array_or_masked(item) for item in value]
        array = np.asarray([np.asarray(item) for item in items])
        if not any(map(is_masked, items)):
            return array
        return np.ma.MaskedArray(array, np.asarray([np.ma.getmaskarray(item) for item in items]))
    if hasattr(value, "__dask_graph__"):
        value = value.compute()  # converting would drop the chunks' masks
    array = np.asanyarray(value)
    return array if is_masked(array) else np.asarray(array)


def is_masked(value: Any) -> bool:
    """Whether ``value`` is a masked array. Does not import ``numpy.ma``."""
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def is_lazy_array(value: Any) -> bool:
    """Whether ``value`` is another library's array, possibly on disk, that is read by slicing."""
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__getitem__"):
        return False
    return isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape")


def read_corner(value: Any) -> Array:
    """Read a few elements of a lazy array. If it is scaled, their dtype is not ``value.dtype``."""
    return np.asarray(value[(slice(2),) * len(value.shape)])


def is_tensor(value: Any) -> bool:
    """Whether ``value`` is a torch tensor. Does not import torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def check_unmasked(name: str, value: Any) -> None:
    """Raise if an element is masked in an array, or in nested sequences of arrays."""
    if "numpy.ma" in sys.modules and _has_masked_element(value):
        raise ValueError(
            f"{name} has masked elements, which would be read as data. Fill them first, "
            "as with numpy.ma.filled(array, numpy.nan) or numpy.ma.filled(array, 0)"
        )


def _has_masked_element(value: Any) -> bool:
    if isinstance(value, np.ma.MaskedArray):
        return value.dtype.names is None and bool(np.ma.is_masked(value))
    return (
        isinstance(value, Sequence) and _is_nested(value) and any(map(_has_masked_element, value))
    )


def _is_nested(values: Sequence[Any]) -> bool:
    if isinstance(values, str | bytes | memoryview) or hasattr(values, "__array__"):
        return False
    return not all(issubclass(item_type, _NUMBER_TYPES) for item_type in set(map(type, values)))


def is_unbatched(rank: int, window: Any) -> bool:
    """Whether an array has only spatial axes: one for each entry of ``window``."""
    return isinstance(window, (tuple, list)) and len(window) == rank and 1 <= rank <= 3


def cache_shape_rule[**P, T](rule: Callable[P, T]) -> Callable[P, T]:
    """Cache ``rule``, whose first argument is a shape. It is slower than a small kernel."""
    cached: Any = functools.lru_cache(maxsize=2**12, typed=True)(rule)

    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        # Inside a tuple, cache keys equate 2.0 with 2 and True with 1, which would skip checks.
        for value in (*args[1:], *kwargs.values()):
            if type(value) not in _SCALAR_TYPES and not _has_only_ints(value):
                return rule(*args, **kwargs)
        return cached(*args, **kwargs)

    return wrapper


def _has_only_ints(value: Any) -> bool:
    if type(value) is not tuple:
        return type(value) is int
    return _INT_TYPES.issuperset(map(type, value)) or all(map(_has_only_ints, value))
