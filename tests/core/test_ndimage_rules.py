"""Guarantees of voxwin.ndimage beyond matching SciPy."""

import functools
import subprocess
import sys

import dask.array as da
import ml_dtypes
import nibabel
import numpy as np
import pytest
from portable import expect_interrupt

from voxwin import ndimage

CROSS = ndimage.generate_binary_structure(3, 1)
SMOOTHING = [
    functools.partial(ndimage.gaussian_filter, sigma=1.3),
    functools.partial(ndimage.gaussian_filter1d, sigma=40, axis=0),
    functools.partial(ndimage.correlate, weights=np.ones((3, 3, 3)) / 27),
    *[
        functools.partial(ndimage.uniform_filter, size=size)
        for size in (3, (1, 7, 190), (1, 1, 301))
    ],
]
CALLS = [
    *SMOOTHING,
    ndimage.sobel,
    ndimage.laplace,
    ndimage.binary_opening,
    functools.partial(ndimage.binary_dilation, iterations=2),
    functools.partial(ndimage.gaussian_gradient_magnitude, sigma=1),
    functools.partial(ndimage.maximum_filter, size=3),
    functools.partial(ndimage.median_filter, size=3),
    functools.partial(ndimage.grey_closing, footprint=CROSS),
    functools.partial(ndimage.grey_erosion, structure=CROSS / 3 + 0.1),
]
X = np.random.default_rng(0).integers(0, 90, (9, 11, 13)).astype(np.float32)


@pytest.mark.parametrize("dtype", [*"?bBhHiIqQefd", ml_dtypes.bfloat16, "c8"])
def test_a_constant_image_stays_constant(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        values = [np.iinfo(dtype).max, np.iinfo(dtype).min, np.iinfo(dtype).max - 2, 77]
    else:
        values = [True] if dtype.kind == "b" else [0.1, -1234.567, ml_dtypes.finfo(dtype).max]
    for value in values:
        x = np.full((4, 5, 37), value, dtype)
        for smooth in SMOOTHING:
            np.testing.assert_array_equal(smooth(x), x, strict=True)
        assert not ndimage.sobel(x, axis=0).any() and not ndimage.laplace(x).any()
        assert not ndimage.gaussian_gradient_magnitude(x, 1.1).any()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize(
    "name, options, covered",
    [
        ("uniform_filter1d", {"size": 5}, range(398, 403)),
        ("uniform_filter1d", {"size": 401}, range(200, 601)),
        ("maximum_filter1d", {"size": 41}, range(380, 421)),
        ("maximum_filter", {"footprint": [[1, 0, 0, 1, 1]]}, [398, 399, 402]),
        ("correlate1d", {"weights": [1, 0, 1]}, [399, 401]),
        ("correlate", {"weights": [[1, 0, 1]]}, [399, 401]),
    ],
)
def test_outlier_affects_only_the_windows_that_cover_it(name, options, covered, value, dtype):
    x = np.random.default_rng(0).random((1, 900)).astype(dtype)
    baseline = getattr(ndimage, name)(x, **options)
    x[0, 400] = value
    changed = getattr(ndimage, name)(x, **options) != baseline
    assert np.flatnonzero(changed).tolist() == list(covered)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_grey_morphology_is_exact_for_64_bit_integers(dtype):
    small, offset = X.astype(dtype), dtype(np.iinfo(dtype).max - 100)
    for options in {"size": 3}, {"footprint": CROSS}, {"structure": -2 * ~CROSS}:
        for function in ndimage.grey_erosion, ndimage.grey_opening:
            expected = function(small + 4, **options) + offset
            np.testing.assert_array_equal(function(small + 4 + offset, **options), expected)
    result = ndimage.minimum_filter(small + offset, footprint=CROSS, mode="constant", cval=np.inf)
    np.testing.assert_array_equal(result, ndimage.minimum_filter(small, footprint=CROSS) + offset)


def test_negative_results_wrap_in_unsigned_types():
    assert ndimage.sobel(np.uint8([9, 5, 2])).tolist() == [252, 249, 253]


@pytest.mark.parametrize("call", CALLS)
def test_output_may_be_strided_aliased_or_empty(call):
    expected = call(X)
    for out in np.empty_like(expected, order="F"), np.empty((9, 11, 26), ">f4")[..., ::2]:
        assert call(X, output=out) is out
        np.testing.assert_array_equal(out, expected)
    x, y = X.copy(), X.copy()
    assert call(x, output=x) is x
    np.testing.assert_array_equal(x, expected)
    assert call(da.from_array(y, 5), output=y) is y
    np.testing.assert_array_equal(y, expected)
    assert call(X[:, :0]).shape == call(da.from_array(X[:, :0])).compute().shape == (9, 0, 13)


def test_filters_accept_scalars():
    for call in ndimage.laplace, ndimage.uniform_filter, ndimage.binary_dilation:
        assert call(np.float32(1)) == 1
    assert ndimage.median_filter(5, 3) == ndimage.gaussian_laplace(5, 1) == 5


@pytest.mark.parametrize("call", CALLS)
def test_filters_accept_nibabel_arrays(call, tmp_path):
    header = nibabel.Nifti1Header(endianness=">")
    nibabel.save(nibabel.Nifti1Image(X, np.eye(4), header), tmp_path / "scan.nii")
    proxy = nibabel.load(tmp_path / "scan.nii").dataobj
    for x in proxy, np.asanyarray(proxy):
        result = call(x)
        assert type(result) is np.ndarray and result.dtype.isnative
        np.testing.assert_allclose(result, call(X), rtol=0, atol=1e-6 * X.max())


@pytest.mark.parametrize("call", CALLS)
def test_masked_input_is_rejected(call):
    masked = np.ma.masked_less(X, 5)
    with pytest.raises(ValueError, match="input has masked elements"):
        call(masked)
    with pytest.raises(ValueError, match="input has masked elements"):
        call(da.from_array(masked, 5)).compute()


@pytest.mark.parametrize(
    "name, options, parameter",
    [
        ("gaussian_filter", {"sigma": -1}, "sigma"),
        ("gaussian_filter", {"sigma": np.nan}, "sigma"),
        ("gaussian_filter", {"sigma": 1e300}, "sigma"),
        ("gaussian_filter", {"sigma": (1, 2)}, "sigma"),
        ("gaussian_filter", {"sigma": 1, "order": -1}, "order"),
        ("gaussian_filter", {"sigma": 1, "radius": 1.5}, "radius"),
        ("gaussian_filter", {"sigma": 1, "truncate": "4"}, "truncate"),
        ("gaussian_filter", {"sigma": 1, "axes": (0, -3)}, "axes"),
        ("laplace", {"axes": 3}, "axes"),
        ("laplace", {"mode": "symmetric"}, "mode"),
        ("laplace", {"cval": 1j}, "cval"),
        ("laplace", {"output": np.empty(3)}, "output"),
        ("laplace", {"output": "text"}, "output"),
        ("laplace", {"output": np.broadcast_to(1.0, X.shape)}, "output"),
        ("laplace", {"input": [["a"]]}, "input"),
        ("sobel", {"axis": 3}, "axis"),
        ("correlate", {"weights": np.ones((3, 3))}, "weights"),
        ("correlate1d", {"weights": []}, "weights"),
        ("correlate1d", {"weights": [1j], "output": X.copy()}, "output"),
        ("convolve1d", {"weights": [1, 2], "origin": 1}, "origin"),
        ("uniform_filter", {"size": -3}, "size"),
        ("minimum_filter", {}, "size"),
        ("minimum_filter", {"footprint": CROSS & False}, "footprint"),
        ("minimum_filter", {"input": X * 1j, "size": 3}, "input"),
        ("median_filter", {"size": 2.5}, "size"),
        ("rank_filter", {"rank": 27, "size": 3}, "rank"),
        ("percentile_filter", {"percentile": 101, "size": 3}, "percentile"),
        ("grey_erosion", {"footprint": CROSS, "structure": np.ones((2, 2, 2))}, "structure"),
        ("binary_erosion", {"iterations": 1.5}, "iterations"),
        ("binary_erosion", {"mask": X[0]}, "mask"),
        ("binary_erosion", {"structure": CROSS[0]}, "structure"),
        (
            "binary_dilation",
            {"input": [1, 0], "structure": [1, 0, 1], "iterations": 0},
            "iterations",
        ),
    ],
)
def test_error_names_the_invalid_argument(name, options, parameter):
    with pytest.raises((TypeError, ValueError), match=parameter):
        getattr(ndimage, name)(**{"input": X, **options})


def test_maximum_filter_size_may_far_exceed_the_input():
    assert (ndimage.maximum_filter(X, 10**9, mode="wrap") == X.max()).all()


def test_sigint_interrupts_a_long_filter():
    x, weights = np.zeros((200, 200, 200)), np.ones((41, 41, 41))
    with expect_interrupt(delay=0.7):
        ndimage.correlate(x, weights, out := np.ones_like(x))
    assert out.mean() > 0.5


def test_neither_scipy_nor_dask_is_imported():
    code = "import sys, voxwin.ndimage as n; n.laplace([1])"
    code += "; assert not {'scipy', 'dask'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
