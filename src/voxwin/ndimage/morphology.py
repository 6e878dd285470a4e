"""Grey and binary erosion, dilation, opening and closing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voxwin.ndimage import arguments
from voxwin.ndimage.arguments import ArgumentError, Ints, Modes
from voxwin.ndimage.arrays import check_array
from voxwin.ndimage.dispatch import apply_filter
from voxwin.ndimage.operations import BinaryMorphology
from voxwin.ndimage.order_statistics import make_extremum_filter, warn_if_size_ignored
from voxwin.runtime.memory import Array

EROSION, DILATION, OPENING, CLOSING = ("min",), ("max",), ("min", "max"), ("max", "min")


def generate_binary_structure(rank: int, connectivity: int) -> Array:
    """Mark the elements of a size-3 cube that are off-center on at most ``connectivity`` axes."""
    rank, max_distance = (
        arguments.check_integer("rank", rank),
        arguments.check_number("connectivity", connectivity),
    )
    return np.asarray(np.abs(np.indices([3] * rank) - 1).sum(axis=0) <= max(max_distance, 1))


def grey_erosion(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The minimum of ``input - structure`` over the footprint."""
    warn_if_size_ignored(size, footprint)
    return _apply_grey(EROSION, input, size, footprint, structure, output, mode, cval, origin, axes)


def grey_dilation(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The maximum of ``input + structure`` over the mirrored footprint."""
    warn_if_size_ignored(size, footprint)
    return _apply_grey(
        DILATION, input, size, footprint, structure, output, mode, cval, origin, axes
    )


def grey_opening(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """An erosion and then a dilation."""
    warn_if_size_ignored(size, footprint)
    return _apply_grey(OPENING, input, size, footprint, structure, output, mode, cval, origin, axes)


def grey_closing(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    structure: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """A dilation and then an erosion."""
    warn_if_size_ignored(size, footprint)
    return _apply_grey(CLOSING, input, size, footprint, structure, output, mode, cval, origin, axes)


def binary_erosion(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Any = None,
    border_value: int = 0,
    origin: Ints = 0,
    brute_force: bool = False,
    *,
    axes: Ints | None = None,
) -> Any:
    """Whether all elements under ``structure`` are true.

    With ``iterations`` below 1 it repeats until nothing changes. Only elements where ``mask`` is
    true change. ``brute_force`` has no effect.
    """
    return _apply_binary(
        EROSION, input, structure, iterations, mask, output, border_value, origin, axes
    )


def binary_dilation(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Any = None,
    border_value: int = 0,
    origin: Ints = 0,
    brute_force: bool = False,
    *,
    axes: Ints | None = None,
) -> Any:
    """Whether any element under the mirrored ``structure`` is true. See ``binary_erosion``."""
    return _apply_binary(
        DILATION, input, structure, iterations, mask, output, border_value, origin, axes
    )


def binary_opening(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: Any = None,
    origin: Ints = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Ints | None = None,
) -> Any:
    """Erode ``iterations`` times, and then dilate ``iterations`` times."""
    return _apply_binary(
        OPENING, input, structure, iterations, mask, output, border_value, origin, axes
    )


def binary_closing(
    input: ArrayLike,
    structure: ArrayLike | None = None,
    iterations: int = 1,
    output: Any = None,
    origin: Ints = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Ints | None = None,
) -> Any:
    """Dilate ``iterations`` times, and then erode ``iterations`` times."""
    return _apply_binary(
        CLOSING, input, structure, iterations, mask, output, border_value, origin, axes
    )


def _apply_grey(
    kinds: Sequence[str],
    input: Any,
    size: Any,
    footprint: Any,
    structure: Any,
    output: Any,
    *options: Any,
) -> Any:
    x = check_array("input", input)
    if size is None and footprint is None and structure is None:
        raise ArgumentError("size, footprint or structure must be given")
    mode, cval, origin, axes = options
    for kind in kinds:
        op = make_extremum_filter(
            kind, x, size, footprint, structure, mode, cval, origin, axes, kind == "max"
        )
        x = apply_filter(op, x, output if kind == kinds[-1] else None)
    return x


def _apply_binary(
    kinds: Sequence[str],
    input: Any,
    structure: Any,
    iterations: Any,
    mask: Any,
    output: Any,
    border_value: Any,
    origin: Ints,
    axes: Any,
) -> Any:
    x, repeats = (
        check_array("input", input),
        max(arguments.check_integer("iterations", iterations), 0),
    )
    dims = arguments.normalize_axes(axes, x.ndim)
    fill = arguments.check_number("border_value", border_value)
    structure = generate_binary_structure(len(dims), 1) if structure is None else structure
    structure = arguments.check_window_array("structure", structure, bool, len(dims))
    masks = [] if mask is None else [check_array("mask", mask)]
    if masks and masks[0].shape != x.shape:
        raise ArgumentError(f"mask must have the input's shape {x.shape}, got {masks[0].shape}")
    # As in SciPy, the result is bool even if output names another dtype.
    if output is None or isinstance(output, str | type | np.dtype):
        output = bool
    for kind in kinds:
        flipped = kind == "max"
        windows = arguments.make_footprint_windows(
            structure.shape, x.ndim, dims, "constant", origin, flipped
        )
        footprint = arguments.expand_to_rank(structure, x.ndim, dims, flipped)
        op = BinaryMorphology(windows, kind, footprint, bool(fill), repeats)
        x = apply_filter(op, x, output if kind == kinds[-1] else bool, False, *masks)
    return x
