"""Weighted filters preserve symmetry bitwise, ignore an offset, and pad the input with cval."""

import functools
from functools import partial

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

from voxwin import ndimage

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
SHAPES = [(301,), (37, 70), (12, 9, 140), (5, 6, 7, 8)]


def symmetrize(x, axes):
    for axis in axes:
        x = x + np.flip(x, axis)
    return x


def correlate_symmetric(x, **options):
    weights = np.random.default_rng(1).normal(size=(5, 3, 3, 3)[: x.ndim])
    return ndimage.correlate(x, symmetrize(weights, range(x.ndim)), **options)


SYMMETRIC_FILTERS = {
    "gaussian": partial(ndimage.gaussian_filter, sigma=1.3),
    "long gaussian": partial(ndimage.gaussian_filter, sigma=40),
    "second derivative": partial(ndimage.gaussian_filter, sigma=2, order=2),
    "gaussian_laplace": partial(ndimage.gaussian_laplace, sigma=1),
    "magnitude": partial(ndimage.gaussian_gradient_magnitude, sigma=1),
    "laplace": ndimage.laplace,
    "uniform": partial(ndimage.uniform_filter, size=5),
    "long uniform": partial(ndimage.uniform_filter1d, size=301),
    "window function": partial(
        ndimage.convolve1d, weights=np.sin(np.linspace(0.1, np.pi - 0.1, 9))
    ),
    "correlate": correlate_symmetric,
}


@pytest.mark.parametrize("name", SYMMETRIC_FILTERS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
def test_symmetric_filter_keeps_mirror_symmetry(name, shape, dtype, rng):
    for index, mode in enumerate(MODES):
        axis = index % len(shape)
        x = symmetrize(rng.uniform(0, 100, shape), [axis]).astype(dtype, order="CF"[index % 2])
        output = np.result_type(dtype, "f4")
        result = SYMMETRIC_FILTERS[name](x, mode=mode, cval=0.1, output=output)
        np.testing.assert_array_equal(result, np.flip(result, axis))


def test_gaussian_keeps_tied_maxima():
    x = np.float32([0, 0, 1, 1, 0, 0])
    line, image = ndimage.gaussian_filter1d(x, 1), ndimage.gaussian_filter(np.outer(x, x), 1)
    assert line.tolist() == line[::-1].tolist() and (image == image.max()).sum() == 4


def test_point_symmetric_weights_keep_point_symmetry(rng):
    x, weights = (symmetrize(rng.normal(size=shape), [(0, 1)]) for shape in [(20, 33), (3, 5)])
    result = ndimage.correlate(x, weights)
    np.testing.assert_array_equal(result, result[::-1, ::-1])


@pytest.mark.parametrize("axis", range(3))
def test_first_derivative_of_symmetric_data_is_antisymmetric(axis, rng):
    x = symmetrize(rng.random((11, 12, 13), np.float32), [axis])
    for result in (
        ndimage.sobel(x, axis),
        ndimage.gaussian_filter(x, 1.5, np.eye(3, dtype=int)[axis]),
    ):
        np.testing.assert_array_equal(result, -np.flip(result, axis))


@pytest.mark.parametrize("weights", [[0.25, 0.5, 0.25], [0.25, -0.5, 0.25], [-0.5, 0, 0.5]])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_paired_taps_neither_overflow_nor_turn_infinity_into_nan(weights, dtype):
    x = np.finfo(dtype).max * np.tile(dtype([1, 0.5, 1, -1, -0.5, -1, 0, 0]), 20)
    x[[20, 90]] = np.inf, np.nan
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1, "symmetric"), 3)
    expected = sum(windows[:, i] * dtype(weight) for i, weight in enumerate(weights) if weight)
    np.testing.assert_allclose(ndimage.correlate1d(x, weights), expected, rtol=1e-6)


DERIVATIVES = {
    **{
        f"gaussian {order}": partial(ndimage.gaussian_filter, sigma=2, order=order)
        for order in [(1, 0, 0), (0, 1, 0), (0, 0, 1), (2, 0, 1), (0, 3, 0)]
    },
    **{f"sobel {axis}": partial(ndimage.sobel, axis=axis) for axis in range(3)},
    "prewitt": ndimage.prewitt,
    "laplace": ndimage.laplace,
    "magnitude": partial(ndimage.gaussian_gradient_magnitude, sigma=1),
    "one-sided": partial(ndimage.correlate1d, weights=[-0.7, 0.9, -0.2]),
    "second difference": partial(ndimage.convolve1d, weights=[0.1, -0.2, 0.1], axis=0),
    "roberts": partial(ndimage.correlate, weights=[[[0.3, 0], [0, -0.3]]]),
    "irregular": partial(ndimage.convolve, weights=[[[0.1, 0.2], [0.4, -0.7]]]),
}


@pytest.mark.parametrize("name", DERIVATIVES)
@pytest.mark.parametrize(
    "dtype, offset",
    [
        ("u2", 60000),
        ("i4", -(2**30)),
        ("f2", 1900),
        ("f4", 2**24 - 100),
        ("f8", 2**52),
        ("i8", 2**62),
    ],
)
def test_derivative_ignores_an_offset(name, dtype, offset, rng):
    x = rng.integers(0, 100, (9, 10, 40))
    expected = DERIVATIVES[name](x.astype(dtype), output=np.float32)
    for order in "CF":
        result = DERIVATIVES[name]((x + offset).astype(dtype, order), output=np.float32)
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


def test_gaussian_derivative_is_accurate_at_a_large_offset():
    result = ndimage.gaussian_filter1d(np.uint16([60000, 60001, 60002]), 2, order=1, output="f4")
    np.testing.assert_allclose(result, [0.06745, 0.13490, 0.06745], rtol=0, atol=5e-6)


MULTI_PASS_FILTERS = [
    ("gaussian_filter", {"sigma": 1, "order": (1, 0, 0)}),
    ("gaussian_filter", {"sigma": (1, 13, 2), "order": (0, 1, 2)}),
    ("gaussian_gradient_magnitude", {"sigma": 1}),
    ("gaussian_laplace", {"sigma": 1}),
    *[(name, {"axis": axis}) for name in ("sobel", "prewitt") for axis in range(3)],
]


@pytest.mark.parametrize("name, options", MULTI_PASS_FILTERS)
def test_constant_mode_extends_the_input(name, options, rng):
    x, widths = rng.random((6, 7, 8)), [(5, 5), (53, 53), (9, 9)]
    inside = tuple(slice(before, -after) for before, after in widths)
    expected = getattr(scipy.ndimage, name)(np.pad(x, widths, constant_values=3), **options)[inside]
    function = functools.partial(getattr(ndimage, name), mode="constant", **options)
    for result in function(x, cval=3), function(da.from_array(x, 4), cval=3).compute():
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-12)
    if name != "gaussian_laplace":  # Its truncated weights do not sum to zero, as in SciPy.
        assert not function(np.full(x.shape, 0.1, np.float32), cval=0.1).any()


@pytest.mark.parametrize("order", [0.0, np.float32(0), False, (0.0, 0), np.zeros(2)])
def test_order_may_be_any_number_that_equals_an_integer(order, rng):
    x = rng.random((5, 6))
    np.testing.assert_array_equal(
        ndimage.gaussian_filter(x, 1, order), ndimage.gaussian_filter(x, 1)
    )
