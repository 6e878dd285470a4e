"""Minimum, maximum, median and rank filters."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voxwin.ndimage import arguments
from voxwin.ndimage.arguments import ArgumentError, Ints, Modes, normalize_axes, normalize_axis
from voxwin.ndimage.arrays import check_array
from voxwin.ndimage.dispatch import apply_filter
from voxwin.ndimage.operations import Extremum, Filter, NonFlatMorphology, RankFilter


def minimum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Any:
    """The minimum of ``size`` elements along ``axis``."""
    return _apply_extremum_1d("min", input, size, axis, output, mode, cval, origin)


def maximum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Any:
    """The maximum of ``size`` elements along ``axis``."""
    return _apply_extremum_1d("max", input, size, axis, output, mode, cval, origin)


def minimum_filter(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The minimum over a box of ``size``, or over ``footprint``."""
    x = check_array("input", input)
    warn_if_size_ignored(size, footprint)
    return apply_filter(
        make_extremum_filter("min", x, size, footprint, None, mode, cval, origin, axes), x, output
    )


def maximum_filter(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The maximum over a box of ``size``, or over ``footprint``."""
    x = check_array("input", input)
    warn_if_size_ignored(size, footprint)
    return apply_filter(
        make_extremum_filter("max", x, size, footprint, None, mode, cval, origin, axes), x, output
    )


def median_filter(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The median over a box or a footprint: the upper median if the element count is even."""
    warn_if_size_ignored(size, footprint)
    return _apply_rank(
        lambda tap_count: tap_count // 2, input, size, footprint, output, mode, cval, origin, axes
    )


def rank_filter(
    input: ArrayLike,
    rank: int,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The value at index ``rank`` of the sorted window: 0 is the minimum and -1 the maximum."""
    rank = arguments.check_integer("rank", rank)
    warn_if_size_ignored(size, footprint)
    return _apply_rank(
        lambda tap_count: rank, input, size, footprint, output, mode, cval, origin, axes
    )


def percentile_filter(
    input: ArrayLike,
    percentile: float,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The value at ``percentile`` of the window. A negative one counts down from 100."""
    percent = arguments.check_number("percentile", percentile)
    if not -100 <= percent <= 100:
        raise ArgumentError(f"percentile must be from -100 to 100, got {percentile!r}")
    percent += 100.0 * (percent < 0)
    warn_if_size_ignored(size, footprint)

    def compute_rank(tap_count: int) -> int:
        return min(int(tap_count * percent / 100), tap_count - 1)

    return _apply_rank(compute_rank, input, size, footprint, output, mode, cval, origin, axes)


def warn_if_size_ignored(size: Any, footprint: Any) -> None:
    if size is not None and footprint is not None:
        warnings.warn("size is ignored, since footprint is given", stacklevel=3)


def make_extremum_filter(
    kind: str,
    x: Any,
    size: Any,
    footprint: Any,
    structure: Any,
    mode: Modes,
    cval: Any,
    origin: Ints,
    axes: Any,
    flipped: bool = False,
) -> Filter:
    dims, cval = normalize_axes(axes, x.ndim), arguments.check_number("cval", cval)
    if structure is not None:
        structure = arguments.check_window_array("structure", structure, np.float64, len(dims))
        footprint = np.ones(structure.shape, bool) if footprint is None else footprint
    if footprint is not None:
        footprint = _check_footprint(footprint, len(dims))
        size = footprint.shape
    elif size is None:
        raise ArgumentError("size or footprint must be given")
    if structure is None and (footprint is None or footprint.all()):
        windows = arguments.make_box_windows(x.ndim, dims, size, mode, origin, flipped)
        return Extremum(windows, kind, None, cval)
    windows = arguments.make_footprint_windows(size, x.ndim, dims, mode, origin, flipped)
    footprint = arguments.expand_to_rank(footprint, x.ndim, dims, flipped)
    if structure is None:
        return Extremum(windows, kind, footprint, cval)
    if structure.shape != size:
        raise ArgumentError(f"structure must have footprint's shape {size}, got {structure.shape}")
    heights = arguments.expand_to_rank(
        structure if kind == "max" else -structure, x.ndim, dims, flipped
    )
    return NonFlatMorphology(windows, kind, footprint, heights, cval)


def _check_footprint(footprint: Any, count: int) -> Any:
    mask = arguments.check_window_array("footprint", footprint, bool, count)
    if not mask.any():
        raise ArgumentError("footprint must have at least one true element")
    return mask


def _apply_extremum_1d(
    kind: str, input: Any, size: Any, axis: Any, output: Any, mode: str, cval: Any, origin: int
) -> Any:
    x, size = check_array("input", input), arguments.check_integer("size", size, 1)
    windows = arguments.make_windows(x.ndim, [normalize_axis(axis, x.ndim)], [size], mode, origin)
    return apply_filter(
        Extremum(windows, kind, None, arguments.check_number("cval", cval)), x, output
    )


def _apply_rank(
    compute_rank: Callable[[int], int],
    input: Any,
    size: Any,
    footprint: Any,
    output: Any,
    mode: Modes,
    cval: Any,
    origin: Ints,
    axes: Any,
) -> Any:
    x, cval = check_array("input", input), arguments.check_number("cval", cval)
    dims = normalize_axes(axes, x.ndim)
    if footprint is not None:
        footprint = _check_footprint(footprint, len(dims))
        tap_count = int(np.count_nonzero(footprint))
    elif size is None:
        raise ArgumentError("size or footprint must be given")
    else:
        sizes = [
            arguments.check_integer("size", k, 1)
            for k in arguments.expand_per_axis("size", size, len(dims))
        ]
        tap_count = arguments.check_integer("the product of size", math.prod(sizes), 1)
        footprint = np.broadcast_to(True, sizes)
    rank = compute_rank(tap_count)
    if not -tap_count <= rank < tap_count:
        raise ArgumentError(f"rank must be from {-tap_count} to {tap_count - 1}, got {rank}")
    windows = arguments.make_footprint_windows(footprint.shape, x.ndim, dims, mode, origin, False)
    footprint, rank = arguments.expand_to_rank(footprint, x.ndim, dims), rank % tap_count
    if 0 < rank < tap_count - 1:
        return apply_filter(RankFilter(windows, footprint, rank, cval), x, output)
    sparse_footprint = None if tap_count == footprint.size else footprint
    return apply_filter(
        Extremum(windows, "max" if rank else "min", sparse_footprint, cval), x, output
    )
