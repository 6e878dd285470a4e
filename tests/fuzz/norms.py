"""Fuzz tests of norms and their gradients."""

import math

import ml_dtypes
import numpy as np
import pointwise_reference as reference

from fuzz.generators import WIDTHS, choose, draw_layouts, randomize_storage
from voxwin import primitives
from voxwin.plans.pointwise.norms import Statistics

FLOAT_TYPES = [np.dtype(name) for name in ("f4", "f4", "f4", "f8", "f2", ml_dtypes.bfloat16)]


def randomize_view(rng, values, channels_last):
    """Like ``randomize_storage``, with bfloat16 support. Sometimes a slice of a larger array."""
    if rng.random() < 0.1:
        return np.pad(values, 1)[(slice(1, -1),) * values.ndim]
    return randomize_storage(rng, values.view(f"u{values.itemsize}"), channels_last).view(
        values.dtype
    )


def assert_rounded(actual, expected, scale=0):
    """Within a few roundings of the largest term, and finite at the same indices."""
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), is_finite)
    actual, expected, dtype = actual[is_finite], expected[is_finite], actual.dtype
    magnitude = max(np.abs(expected).max(initial=0), scale)
    atol = (1e-12 if dtype == np.float64 else 1e-6) * magnitude
    if dtype.itemsize == 2:
        info = ml_dtypes.finfo(dtype)
        atol = atol + float(info.eps) / 2 * np.abs(expected) + float(info.smallest_subnormal)
    assert (np.abs(actual.astype(np.float64) - expected) <= atol).all()


def insert_special(rng, values):
    if rng.random() < 0.1:
        values.flat[rng.integers(values.size)] = choose(rng, [np.nan, np.inf, -np.inf])
    return values


def compute_max_finite(values):
    values = reference.widen(values)
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def draw_shape(rng):
    while True:
        sizes = [choose(rng, WIDTHS[: choose(rng, [6, 21])]) for _ in range(rng.integers(4))]
        batch = choose(rng, [1, 1, 2, 3, 9] if sizes else WIDTHS)
        shape = (batch, choose(rng, [*WIDTHS, 1, 3, 300, 1100]), *sizes)
        if math.prod(shape) <= 40_000:
            return shape


@np.errstate(all="ignore")
def check_norm(rng, arrays):
    shape, dtype, eps = draw_shape(rng), choose(rng, FLOAT_TYPES), choose(rng, [1e-5, 1e-3])
    channels, compute_dtype = shape[1], np.dtype("f8" if dtype == np.float64 else "f4")
    groups = choose(rng, [channels, choose(rng, [g for g in range(1, 41) if channels % g == 0])])
    params = Statistics(groups, rng.random() < 0.5, rng.random() < 0.3)
    center, std = choose(rng, [(0, 1), (3, 2), (1000, 0.1) if dtype == np.float32 else (20, 1)])
    x = insert_special(rng, rng.normal(center, std, shape).astype(dtype))
    dy = insert_special(rng, rng.normal(0.5, 1, shape).astype(dtype))
    weight, bias = (
        rng.normal(size=2 * channels).astype(choose(rng, [dtype, compute_dtype]))[::2]
        if is_present
        else None
        for is_present in rng.random(2) < 0.7
    )
    source_last, out_last = draw_layouts(rng)
    out = arrays.allocate(shape, dtype, out_last)
    mean, variance = reference.compute_moments(x, groups, params.across_batch)
    if params.is_precomputed:
        moments = [rng.normal(center, std, mean.shape), rng.uniform(0.5, 2, mean.shape)]
        moments = [*[moment.astype(compute_dtype) for moment in moments], None]
        mean, variance = map(reference.widen, moments[:2])
    else:
        moments = [arrays.empty(mean.shape, compute_dtype) for _ in range(3)]

    primitives.normalize(
        randomize_view(rng, x, source_last), weight, bias, out, moments, params, eps
    )
    rstd = 1 / np.sqrt(variance + eps)
    # The mean of float64 data is itself rounded, with an error that grows with its magnitude.
    gain = (1 if weight is None else compute_max_finite(weight)) * max(compute_max_finite(rstd), 1)
    assert_rounded(
        out, reference.normalize(x, weight, bias, mean, variance, eps), gain * (dtype == "f8")
    )
    if not params.is_precomputed:
        assert_rounded(moments[0], mean, std)
        assert_rounded(moments[1], variance)
        assert_rounded(moments[2], rstd)

    dx = arrays.allocate(shape, dtype, out_last) if rng.random() < 0.8 else None
    gradients = [
        dx,
        arrays.empty((channels,), compute_dtype),
        arrays.empty((channels,), compute_dtype),
    ]
    operands = (
        randomize_view(rng, dy, out_last),
        randomize_view(rng, x, source_last),
        weight,
        moments[0],
    )
    primitives.compute_norm_gradient(
        *operands, moments[1 if params.is_precomputed else 2], gradients, params, eps
    )
    expected_gradients = reference.compute_norm_gradients(
        dy, x, weight, mean, variance, eps, params.is_precomputed
    )
    scales = compute_max_finite(dy) * np.array([gain, max(gain, 1), 1])
    for actual, expected, scale in zip(gradients, expected_gradients, scales, strict=True):
        if actual is not None:
            assert_rounded(actual, expected, scale)
