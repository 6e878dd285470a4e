"""Fuzz tests of pools and filters, and of the ops that compute their gradients."""

import math

import ml_dtypes
import numpy as np
import reference

from fuzz.generators import (
    FLOATS,
    INTEGERS,
    WIDTHS,
    assert_close,
    choose,
    draw_axes,
    draw_layouts,
    draw_values,
    insert_specials,
    randomize_storage,
)
from voxwin import dtypes, primitives, shapes

HALF_TYPES = [np.float16, ml_dtypes.bfloat16]
REAL_TYPES = [*FLOATS * 3, *HALF_TYPES * 2, *INTEGERS, "?"]


def widen_half(array):
    """The reference takes 16-bit floats as float32."""
    return array.astype(np.float32) if array.dtype in HALF_TYPES else array


def draw_input(rng, shape, dtype, channels_last):
    values = insert_specials(rng, draw_values(rng, shape, "f4" if dtype in HALF_TYPES else dtype))
    return randomize_bit_storage(rng, values.astype(dtype), channels_last)


def randomize_bit_storage(rng, values, channels_last):
    bits = values.view(f"u{values.itemsize}")  # as_strided loses the dtypes of ml_dtypes
    return randomize_storage(rng, bits, channels_last).view(values.dtype)


def allocate_buffer(arrays, shape, dtype, channels_last):
    return arrays.allocate(shape, f"u{np.dtype(dtype).itemsize}", channels_last).view(dtype)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(widen_half(actual), widen_half(expected))


@np.errstate(over="ignore", invalid="ignore")
def assert_sum_close(actual, expected, min_scale=1):
    """A 16-bit result must be a float32 sum within tolerance, rounded once."""
    if actual.dtype not in HALF_TYPES:
        return assert_close(actual, expected, min_scale)
    atol = 1e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=min_scale)
    low, high = [widen_half((expected + offset).astype(actual.dtype)) for offset in (-atol, atol)]
    assert_equal(actual, np.clip(widen_half(actual), low, high))
    np.testing.assert_array_equal(np.isnan(widen_half(actual)), np.isnan(expected))


def draw_pooling(rng, adaptive):
    planes = int(rng.integers(1, 4)), choose(rng, WIDTHS[: choose(rng, [4, 21])])
    axes = draw_axes(rng, 200_000 // math.prod(planes), choose(rng, shapes.ROUNDINGS))
    if adaptive and rng.random() < 0.25:
        max_counts = [choose(rng, [2, 3, a.size + 3]) if rng.random() < 0.7 else 2 for a in axes]
        axes = tuple(
            shapes.Bins(a.size, int(rng.integers(1, m)))
            for a, m in zip(axes, max_counts, strict=True)
        )
    return axes, (*planes, *[a.size for a in axes]), (*planes, *[a.count for a in axes])


def check_selection(rng, arrays):
    kind = choose(rng, ["max", "max", "min", "median"])
    axes, shape, dst_shape = draw_pooling(rng, kind != "median")
    dtype, (source_last, out_last) = choose(rng, REAL_TYPES), draw_layouts(rng)
    x = draw_input(rng, shape, dtype, source_last)
    values, argmax = reference.select(widen_half(x), axes, kind)
    index_last = out_last ^ (rng.random() < 0.1)
    for indices in (None, arrays.allocate(dst_shape, choose(rng, ["i4", "i8"]), index_last)):
        out = allocate_buffer(arrays, dst_shape, dtype, out_last)
        primitives.select(x, out, indices, axes, kind)
        assert_equal(out, values)
    assert_equal(indices, argmax)
    last_writes = arrays.allocate(dst_shape, indices.dtype, out_last)
    primitives.mask_overwritten_indices(indices, last_writes, math.prod(shape[2:]))
    assert_equal(last_writes, reference.drop_overwritten_indices(argmax))
    gathered = allocate_buffer(arrays, dst_shape, dtype, out_last)
    primitives.gather(x, indices, gathered)
    assert_equal(gathered, reference.gather(x, argmax))
    scattered, hint = (
        allocate_buffer(arrays, shape, dtype, source_last),
        choose(rng, [axes, axes, None]),
    )
    primitives.scatter(gathered, indices, scattered, hint, add=False)
    is_selected = reference.scatter(np.ones(dst_shape), argmax, shape[2:]) > 0
    assert_equal(scattered, np.where(is_selected, x, x.dtype.type(0)))
    # Integers whose sums are exact in float32, but not in 16 bits.
    integers = (
        (64 * rng.standard_normal(dst_shape))
        .round()
        .astype(choose(rng, [*FLOATS, *HALF_TYPES, "i2"]))
    )
    dy = randomize_bit_storage(rng, integers, out_last)
    dx = allocate_buffer(
        arrays, shape, dtypes.get_float_dtypes("dy", dy.dtype).result_dtype, source_last
    )
    primitives.scatter(dy, indices, dx, hint)
    assert_equal(dx, reference.scatter(dy.astype("f4"), argmax, shape[2:]).astype(dx.dtype))


def check_average(rng, arrays):
    axes, shape, dst_shape = draw_pooling(rng, True)
    dtype, (source_last, out_last) = choose(rng, REAL_TYPES), draw_layouts(rng)
    arguments = choose(rng, [(False, None), (True, None), (False, 1), (False, -3)])
    for name, source, result in (("average", shape, dst_shape), ("spread", dst_shape, shape)):
        x = draw_input(rng, source, dtype, source_last)
        out = allocate_buffer(
            arrays, result, dtypes.get_float_dtypes("x", x.dtype).result_dtype, out_last
        )
        getattr(primitives, name)(x, out, axes, *arguments)
        with np.errstate(invalid="ignore"):
            assert_sum_close(out, getattr(reference, name)(x, axes, *arguments), compute_scale(x))


def compute_scale(x):
    """Signed integers may cancel, so their tolerance scales with the input."""
    return max(np.abs(x.astype("f8")).max(), 1) if x.dtype.kind == "i" else 1


def check_filters(rng, arrays):
    axes, shape, dst_shape = draw_pooling(rng, False)
    dtype, (source_last, out_last) = choose(rng, REAL_TYPES), draw_layouts(rng)
    x, border = draw_input(rng, shape, dtype, source_last), choose(rng, shapes.BORDERS)
    kind, out = choose(rng, ["max", "min"]), allocate_buffer(arrays, dst_shape, dtype, out_last)
    primitives.select(x, out, None, axes, kind, border=border)
    assert_equal(out, reference.pool_with_border(widen_half(x), axes, kind, border))
    out = allocate_buffer(
        arrays, dst_shape, dtypes.get_float_dtypes("x", x.dtype).result_dtype, out_last
    )
    primitives.average(x, out, axes, border=border)
    with np.errstate(invalid="ignore"):
        assert_sum_close(out, reference.pool_with_border(x, axes, "mean", border), compute_scale(x))
