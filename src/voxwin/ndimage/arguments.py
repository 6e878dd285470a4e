"""Validates SciPy's arguments and converts them to one ``Window`` per axis."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxwin.arguments import as_array
from voxwin.ndimage.operations import UNIT_WINDOW, Window
from voxwin.runtime.memory import Array
from voxwin.shapes import MAX_INT32

type Ints = int | Sequence[int]
type Modes = str | Sequence[str]

BORDERS = {
    "reflect": "symmetric",
    "constant": "zeros",
    "nearest": "edge",
    "mirror": "reflect",
    "wrap": "wrap",
    "grid-mirror": "symmetric",
    "grid-constant": "zeros",
    "grid-wrap": "wrap",
}


class ArgumentError(ValueError, RuntimeError):
    """SciPy raises ``ValueError`` or ``RuntimeError``, so a caller may catch either."""


def check_integer(name: str, value: Any, minimum: int = -MAX_INT32) -> int:
    try:
        result = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not minimum <= result <= MAX_INT32:
        raise ArgumentError(f"{name} must be from {minimum} to {MAX_INT32}, got {result}")
    return result


def check_number(name: str, value: Any, allow_complex: bool = False) -> Any:
    """Return a Python scalar. Integers stay ``int``, since float64 would round large ones."""
    scalar = value.item() if hasattr(value, "item") and np.ndim(value) == 0 else value
    if isinstance(scalar, numbers.Integral) and abs(int(scalar)) < 2**64:
        return int(scalar)
    if isinstance(scalar, numbers.Real):
        return float(scalar)
    if not isinstance(scalar, numbers.Complex):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not allow_complex:
        raise ArgumentError(f"{name} must be real for this filter and input dtype, got {value!r}")
    return complex(scalar)


def is_sequence(value: Any) -> bool:
    return not isinstance(value, str) and np.iterable(value)


def expand_per_axis(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if is_sequence(value) else [value] * count
    if len(values) != count:
        raise ArgumentError(f"{name} must have one entry for each of {count} axes, got {value!r}")
    return values


def normalize_axis(axis: Any, rank: int, name: str = "axis") -> int:
    if not -rank <= check_integer(name, axis) < rank:
        raise np.exceptions.AxisError(axis, rank, name)
    return operator.index(axis) % rank


def normalize_axes(axes: Any, rank: int) -> list[int]:
    if axes is None:
        return list(range(rank))
    dims = [normalize_axis(axis, rank, "axes") for axis in (axes if is_sequence(axes) else [axes])]
    if len(set(dims)) < len(dims):
        raise ArgumentError(f"axes must not repeat, got {axes!r}")
    return dims


def normalize_box_sizes(size: Any, count: int) -> list[int]:
    """As in SciPy, ``size`` is truncated, and an axis with size 0 is not filtered."""
    sizes = [check_number("size", value) for value in expand_per_axis("size", size, count)]
    if not all([0 <= value <= MAX_INT32 for value in sizes]):
        raise ArgumentError(f"size must be from 0 to {MAX_INT32}, got {size!r}")
    return [max(int(value), 1) for value in sizes]


def make_windows(
    rank: int,
    dims: Sequence[int],
    sizes: Sequence[int],
    mode: Modes,
    origin: Ints = 0,
    flipped: bool = False,
) -> tuple[Window, ...]:
    """One window per axis. Convolution and dilation flip it about the output position."""
    result = [UNIT_WINDOW] * rank
    modes, origins = (
        expand_per_axis("mode", mode, len(dims)),
        expand_per_axis("origin", origin, len(dims)),
    )
    for dim, size, name, shift in zip(dims, sizes, modes, origins, strict=True):
        if not isinstance(name, str) or name not in BORDERS:
            raise ArgumentError(
                f"mode must be one of {', '.join(map(repr, BORDERS))}, got {name!r}"
            )
        before = size // 2 + check_integer("origin", shift)
        if not 0 <= before < size:
            raise ArgumentError(
                f"origin must be from {-(size // 2)} to {(size - 1) // 2} for a window of {size} "
                f"on axis {dim}, got {shift}"
            )
        result[dim] = Window(size, size - 1 - before if flipped else before, BORDERS[name])
    return tuple(result)


def make_box_windows(
    rank: int, dims: Sequence[int], size: Any, mode: Modes, origin: Ints, flipped: bool = False
) -> tuple[Window, ...]:
    """``origin`` is ignored on axes whose window size is 1."""
    sizes = normalize_box_sizes(size, len(dims))
    shifts = [
        check_integer("origin", shift) for shift in expand_per_axis("origin", origin, len(dims))
    ]
    shifts = [shift * (k > 1) for shift, k in zip(shifts, sizes, strict=True)]
    return make_windows(rank, dims, sizes, mode, shifts, flipped)


def check_window_array(name: str, value: Any, dtype: Any, count: int) -> Array:
    """Copy weights, a footprint or a structure, which needs one axis per filtered axis."""
    array = as_array(name, value)
    try:
        if array.dtype.kind in "SUmM" or (array.dtype.kind == "c" and dtype is np.float64):
            raise TypeError
        array = array.astype(dtype or (np.complex128 if array.dtype.kind == "c" else np.float64))
    except TypeError, ValueError:
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}") from None
    if array.ndim != count or not array.size:
        raise ArgumentError(f"{name} must be non-empty with {count} axes, got shape {array.shape}")
    return array


def expand_to_rank(array: Array, rank: int, dims: Sequence[int], flipped: bool = False) -> Array:
    """Insert unit axes so that the axes of ``array`` are at ``dims``."""
    array = np.flip(array) if flipped and array.ndim else array
    return np.expand_dims(array, tuple([dim for dim in range(rank) if dim not in dims]))


def make_footprint_windows(
    shape: Sequence[int], rank: int, dims: Sequence[int], mode: Modes, origin: Ints, flipped: bool
) -> tuple[Window, ...]:
    """As in SciPy, the axes of ``shape`` map to the filtered axes in ascending order.

    ``mode`` follows the order of ``dims``, as does ``origin`` unless every axis is filtered.
    """
    origins = expand_per_axis("origin", origin, len(dims))
    origins = [origins[dim] for dim in dims] if len(dims) == rank else origins
    sizes = [shape[sorted(dims).index(dim)] for dim in dims]
    return make_windows(rank, dims, sizes, mode, origins, flipped)
