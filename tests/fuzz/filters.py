"""Fuzz tests of footprint and separable filters on unbatched arrays."""

import functools
import math

import numpy as np

from fuzz.generators import INTEGERS, WIDTHS, choose, draw_values, insert_specials
from voxwin import shapes
from voxwin.primitives.filters import filter_footprint, filter_separable
from voxwin.shapes import Axis


def draw_axes(rng, windows):
    while True:
        rank = choose(rng, [1, 2, 2, 3, 3, 3, 4, 5])
        sizes = [choose(rng, WIDTHS[: choose(rng, [6, 21])]) for _ in range(rank)]
        sizes[-1] *= choose(rng, [1, 1, 5])
        window = [choose(rng, windows) for _ in sizes]
        if math.prod(sizes) * math.prod(window) <= 400_000 and math.prod(window) <= 400:
            before = [int(rng.integers(k)) for k in window]
            per_axis = zip(sizes, window, before, strict=True)
            return [Axis(n, k, 1, 1, b, k - 1 - b, n) for n, k, b in per_axis]


def draw_arrays(rng, arrays, axes, dtype, out_dtype):
    shape = [axis.size for axis in axes]
    order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
    x = arrays.empty(shape, dtype, order)
    x[...] = draw_values(rng, shape, dtype)
    return x, arrays.empty(shape, out_dtype, order if rng.random() < 0.8 else None)


def gather_footprint(x, footprint, axes, borders, fill):
    """The input elements under ``footprint``, for every output position."""
    for dim, (axis, border) in enumerate(zip(axes, borders, strict=True)):
        widths = [(axis.before, axis.after) if i == dim else (0, 0) for i in range(x.ndim)]
        if border == "zeros":
            x = np.pad(x, widths, constant_values=fill)
        else:
            x = np.pad(x, widths, border)
    views = np.lib.stride_tricks.sliding_window_view(x, footprint.shape)
    return views[..., footprint]


def draw_footprint(rng, axes):
    window = [axis.window for axis in axes]
    distances = sum(
        (i - (k - 1) / 2) ** 2 / k**2 for i, k in zip(np.indices(window), window, strict=True)
    )
    footprint = choose(rng, [distances <= 0.25, distances >= 0.1, rng.random(window) < 0.5])
    footprint.flat[rng.integers(footprint.size)] = True
    return footprint


def draw_symmetries(rng, weights):
    """``weights`` made symmetric or antisymmetric along random axes, and sometimes zero-sum."""
    for _ in range(rng.integers(4)):
        flipped = np.flip(weights, tuple(np.flatnonzero(rng.random(weights.ndim) < 0.5)))
        combined = weights + choose(rng, [1, 1, -1]) * flipped
        weights = combined if combined.any() else weights
    if weights.size > 2 and rng.random() < 0.3:
        centered = weights.copy()
        centered.flat[weights.size // 2] -= weights.sum()
        weights = centered if centered.any() else weights
    return weights


def check_sum(rng, arrays, axes, weights, run_filter):
    """Integer weights on small integers give exact sums in any order."""
    fits_float32 = 200 * np.abs(weights).sum() < 2**24
    compute_dtype = np.dtype(choose(rng, ["f4", "f8"]) if fits_float32 else "f8")
    dtypes = (
        choose(rng, ["i1", "u2", "f4", "f8"]),
        choose(rng, [compute_dtype, compute_dtype, "u1", "i2", "i4", "u4"]),
    )
    x, out = draw_arrays(rng, arrays, axes, *dtypes)
    x[...] = rng.integers(0, choose(rng, [2, 100]), x.shape)
    if x.dtype.kind == out.dtype.kind == "f":
        x[rng.random(x.shape) < 0.003] = np.nan
    borders = [choose(rng, shapes.BORDERS) for _ in axes]
    run_filter(x, out, borders, 3, compute_dtype)
    sums = gather_footprint(x.astype(float), weights != 0, axes, borders, 3) @ weights[weights != 0]
    expected = sums if out.dtype.kind == "f" else sums.astype(np.int64).astype(out.dtype)
    np.testing.assert_array_equal(out, expected)


def check_footprint(rng, arrays):
    axes = draw_axes(rng, [1, 1, 2, 3, 3, 5, 7, 11, 31])
    footprint, dtype = draw_footprint(rng, axes), np.dtype(choose(rng, [*INTEGERS, "f4", "f8"]))
    x, out = draw_arrays(rng, arrays, axes, dtype, dtype)
    x[...] = insert_specials(rng, x)
    kind, borders = choose(rng, ["max", "min"]), [choose(rng, shapes.BORDERS) for _ in axes]
    heights = draw_values(rng, footprint.shape, dtype) if rng.random() < 0.3 else None
    filter_footprint(x, out, kind, footprint, heights, axes, borders, 5, dtype)
    taps = gather_footprint(x, footprint, axes, borders, 5)
    taps = taps if heights is None else taps + heights[footprint]
    np.testing.assert_array_equal(out, getattr(taps, kind)(axis=-1))
    weights = draw_symmetries(rng, rng.choice([-2.0, 1.0, 3.0], footprint.shape) * footprint)
    footprint = weights != 0

    def run_filter(x, out, *arguments):
        filter_footprint(x, out, "sum", footprint, weights, axes, *arguments)

    check_sum(rng, arrays, axes, weights, run_filter)


def check_separable(rng, arrays):
    axes = draw_axes(rng, [1, 1, 2, 3, 3, 5, 9, 21, 150])
    vectors = [rng.choice([-1.0, 0, 2], axis.window) for axis in axes]
    for vector in vectors:
        vector[rng.integers(len(vector))] = 1
    vectors = [draw_symmetries(rng, vector) if len(vector) > 1 else vector for vector in vectors]

    def run_filter(x, out, *arguments):
        filter_separable(
            x, out, "sum", [v if len(v) > 1 else None for v in vectors], axes, *arguments
        )

    check_sum(rng, arrays, axes, functools.reduce(np.multiply.outer, vectors), run_filter)
    dtype, kind = np.dtype(choose(rng, [*INTEGERS, "f4"])), choose(rng, ["max", "min"])
    x, out = draw_arrays(rng, arrays, axes, dtype, dtype)
    borders, box = [choose(rng, shapes.BORDERS) for _ in axes], np.ones([*map(len, vectors)], bool)
    filter_separable(x, out, kind, [None] * x.ndim, axes, borders, 5, dtype)
    np.testing.assert_array_equal(
        out, getattr(gather_footprint(x, box, axes, borders, 5), kind)(axis=-1)
    )
