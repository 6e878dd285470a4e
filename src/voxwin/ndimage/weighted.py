"""Correlation, Gaussians, derivatives and means."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import hermite_e
from numpy.typing import ArrayLike

from voxwin.ndimage import arguments
from voxwin.ndimage.arguments import (
    ArgumentError,
    Ints,
    Modes,
    expand_per_axis,
    normalize_axes,
    normalize_axis,
)
from voxwin.ndimage.arrays import check_array
from voxwin.ndimage.dispatch import apply_filter
from voxwin.ndimage.operations import CombinedFilter, ComplexWeights, Correlation, Mean, Separable
from voxwin.runtime.memory import Array
from voxwin.shapes import MAX_INT32

Sigmas = float | Sequence[float]
Radii = int | Sequence[int | None] | None

MIN_SIGMA = 1e-15  # An axis with sigma <= this is not filtered.


def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """The weighted sum of each element's neighborhood along ``axis``."""
    x = check_array("input", input, True)
    return _apply_correlation(
        x, weights, output, mode, cval, origin, normalize_axis(axis, x.ndim), False
    )


def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """``correlate1d`` with the weights reversed, and not conjugated."""
    x = check_array("input", input, True)
    return _apply_correlation(
        x, weights, output, mode, cval, origin, normalize_axis(axis, x.ndim), True
    )


def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The weighted sum of each element's neighborhood. Taps with zero weight are skipped."""
    return _apply_correlation(
        check_array("input", input, True), weights, output, mode, cval, origin, axes, False
    )


def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """``correlate`` with the weights reversed, and not conjugated."""
    return _apply_correlation(
        check_array("input", input, True), weights, output, mode, cval, origin, axes, True
    )


def gaussian_filter1d(
    input: ArrayLike,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Any:
    """``gaussian_filter`` along one axis."""
    x = check_array("input", input, True)
    dims = [normalize_axis(axis, x.ndim)]
    return apply_filter(
        _make_gaussian(x, dims, sigma, order, mode, cval, truncate, radius), x, output
    )


def gaussian_filter(
    input: ArrayLike,
    sigma: Sigmas,
    order: Ints = 0,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Radii = None,
    axes: Ints | None = None,
) -> Any:
    """Convolve with a Gaussian or its derivative, out to ``radius`` or ``truncate * sigma``."""
    x = check_array("input", input, True)
    dims = normalize_axes(axes, x.ndim)
    return apply_filter(
        _make_gaussian(x, dims, sigma, order, mode, cval, truncate, radius), x, output
    )


def gaussian_laplace(
    input: ArrayLike,
    sigma: Sigmas,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    truncate: float = 4.0,
    radius: Radii = None,
) -> Any:
    """The sum of the Gaussian second derivatives along the axes."""
    return _apply_derivatives(2, input, sigma, output, mode, cval, axes, truncate, radius)


def gaussian_gradient_magnitude(
    input: ArrayLike,
    sigma: Sigmas,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
    truncate: float = 4.0,
    radius: Radii = None,
) -> Any:
    """The Euclidean norm of the Gaussian first derivatives along the axes."""
    return _apply_derivatives(1, input, sigma, output, mode, cval, axes, truncate, radius)


def sobel(
    input: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
) -> Any:
    """Correlate with ``[-1, 0, 1]`` along one axis, and ``[1, 2, 1]`` along the others."""
    return _apply_edge_filter([1, 2, 1], input, axis, output, mode, cval)


def prewitt(
    input: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
) -> Any:
    """Correlate with ``[-1, 0, 1]`` along one axis, and ``[1, 1, 1]`` along the others."""
    return _apply_edge_filter([1, 1, 1], input, axis, output, mode, cval)


def laplace(
    input: ArrayLike,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The sum of the second differences along the axes."""
    x = check_array("input", input, True)
    dims = normalize_axes(axes, x.ndim)
    distances = np.abs(np.indices([3] * len(dims)) - 1).sum(axis=0)
    weights = np.where(distances, distances == 1, -2.0 * len(dims) or 1.0)
    windows = arguments.make_windows(x.ndim, dims, weights.shape, mode)
    op = Correlation(windows, _check_cval(cval, x), arguments.expand_to_rank(weights, x.ndim, dims))
    return apply_filter(op, x, output)


def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """The mean of ``size`` elements along ``axis``."""
    x, size = check_array("input", input, True), arguments.check_integer("size", size, 1)
    windows = arguments.make_windows(x.ndim, [normalize_axis(axis, x.ndim)], [size], mode, origin)
    return apply_filter(Mean(windows, _check_cval(cval, x)), x, output)


def uniform_filter(
    input: ArrayLike,
    size: Ints = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The mean over a box of ``size``."""
    x = check_array("input", input, True)
    windows = arguments.make_box_windows(x.ndim, normalize_axes(axes, x.ndim), size, mode, origin)
    return apply_filter(Mean(windows, _check_cval(cval, x)), x, output)


def _check_cval(cval: Any, x: Any) -> Any:
    return arguments.check_number("cval", cval, x.dtype.kind == "c") * 1.0


def _apply_correlation(
    x: Any,
    weights: Any,
    output: Any,
    mode: Modes,
    cval: Any,
    origin: Ints,
    axes: Any,
    flipped: bool,
) -> Any:
    dims = normalize_axes(axes, x.ndim)
    weights = arguments.check_window_array("weights", weights, None, len(dims))
    constant = _check_cval(cval, x)
    windows = arguments.make_footprint_windows(weights.shape, x.ndim, dims, mode, origin, flipped)
    weights = arguments.expand_to_rank(weights, x.ndim, dims, flipped)

    def make_real_filter(part: Array) -> Separable | Correlation:
        if len(dims) == 1:
            return Separable(windows, constant, ((dims[0], part.ravel()),))
        return Correlation(windows, constant, part)

    if weights.dtype.kind != "c":
        return apply_filter(make_real_filter(weights), x, output)
    imag = weights.imag if flipped else -weights.imag
    return apply_filter(
        ComplexWeights(windows, make_real_filter(weights.real), make_real_filter(imag)),
        x,
        output,
        True,
    )


def _make_separable(
    x: Any, dims: Sequence[int], vectors: Sequence[Array | None], mode: Modes, cval: Any
) -> Separable:
    windows = arguments.make_windows(
        x.ndim, dims, [1 if w is None else len(w) for w in vectors], mode
    )
    passes = [(dim, w) for dim, w in zip(dims, vectors, strict=True) if w is not None]
    return Separable(windows, _check_cval(cval, x), tuple(passes))


def _apply_edge_filter(
    smoothing: list[int], input: Any, axis: int, output: Any, mode: Modes, cval: Any
) -> Any:
    x = check_array("input", input, True)
    derivative_dim, dims = normalize_axis(axis, x.ndim), range(x.ndim)
    vectors = [np.array([-1, 0, 1] if dim == derivative_dim else smoothing, float) for dim in dims]
    if x.ndim > 3:
        return apply_filter(_make_separable(x, dims, vectors, mode, cval), x, output)
    # One pass over at most 18 taps is faster than a pass along each axis.
    weights = functools.reduce(np.multiply.outer, vectors)
    windows = arguments.make_windows(x.ndim, dims, weights.shape, mode)
    return apply_filter(Correlation(windows, _check_cval(cval, x), weights), x, output)


def _make_gaussian(
    x: Any,
    dims: Sequence[int],
    sigma: Any,
    order: Any,
    mode: Modes,
    cval: Any,
    truncate: Any,
    radius: Any,
) -> Separable:
    params = {"sigma": sigma, "order": order, "radius": radius}
    axis_params = zip(
        *[expand_per_axis(name, value, len(dims)) for name, value in params.items()], strict=True
    )
    vectors = [_compute_gaussian_weights(truncate, *values) for values in axis_params]
    return _make_separable(x, dims, vectors, mode, cval)


def _compute_gaussian_weights(truncate: Any, sigma: Any, order: Any, radius: Any) -> Array | None:
    sigma, order = _check_nonnegative("sigma", sigma), _check_order(order)
    if radius is None:
        radius = int(min(_check_nonnegative("truncate", truncate) * sigma + 0.5, MAX_INT32))
    if arguments.check_integer("radius", radius, 0) > MAX_INT32 // 2:
        raise ArgumentError(
            f"radius, or sigma * truncate, must be at most {MAX_INT32 // 2}, "
            f"got radius={radius}, sigma={sigma}, truncate={truncate!r}"
        )
    if sigma <= MIN_SIGMA:
        return None
    offsets = np.arange(-int(radius), int(radius) + 1) / sigma
    kernel = np.exp(-0.5 * offsets**2)
    kernel /= kernel.sum()
    return (
        kernel * hermite_e.hermeval(offsets, [0] * order + [1]) / sigma**order if order else kernel
    )


def _check_order(order: Any) -> int:
    """Accept a float with an integer value, since SciPy accepts ``order=0.0``."""
    value = arguments.check_number("order", order)
    return arguments.check_integer("order", int(value) if value % 1 == 0 else order, 0)


def _check_nonnegative(name: str, value: Any) -> float:
    number = float(arguments.check_number(name, value))
    if not 0 <= number < math.inf:
        raise ArgumentError(f"{name} must be finite and not negative, got {value!r}")
    return number


def _apply_derivatives(
    order: int,
    input: Any,
    sigma: Any,
    output: Any,
    mode: Modes,
    cval: Any,
    axes: Any,
    truncate: Any,
    radius: Any,
) -> Any:
    """As in SciPy, the ``mode`` of an axis applies to every pass of that axis's derivative."""
    x = check_array("input", input, True)
    dims = normalize_axes(axes, x.ndim)
    # SciPy's gradient smooths along every axis, and its Laplacian only along the filtered axes.
    smoothed = list(range(x.ndim))
    if order == 2 and len(dims) < x.ndim:
        sigma_by_dim = dict(zip(dims, expand_per_axis("sigma", sigma, len(dims)), strict=True))
        sigma = [sigma_by_dim.get(dim, 0) for dim in smoothed]
    terms = [
        _make_gaussian(
            x, smoothed, sigma, [order * (i == dim) for i in smoothed], name, cval, truncate, radius
        )
        for dim, name in zip(dims, expand_per_axis("mode", mode, len(dims)), strict=True)
    ]
    if not terms:
        return apply_filter(_make_separable(x, [], [], mode, cval), x, output)
    return apply_filter(CombinedFilter(terms[0].windows, tuple(terms), order == 1), x, output)
