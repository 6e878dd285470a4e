"""Masked elements are never read as data: pools skip them, and other functions raise."""

import dask.array as da
import numpy as np
import pytest
import reference
from core.operations import OPERATIONS, assert_close, assert_same, run_operation

import voxwin
import voxwin.dask

X = np.random.default_rng(0).standard_normal((1, 4, 8, 8), np.float32)
SIGNAL = np.ma.masked_equal([2.0, -9999, 4, 6], -9999)
MULTI_OPERAND_NAMES = ["conv", "conv_transpose", "max_unpool", "fold weights", "bias_add"]


def mask_last_element(array):
    array = np.ma.array(array, copy=True)
    array[(-1,) * array.ndim] = np.ma.masked
    return array


def expect_mask_error(name):
    return pytest.raises(ValueError, match=f"{name} has masked elements.*numpy.ma.filled")


@pytest.mark.parametrize("name", [name for name in OPERATIONS if "_pool" in name])
def test_pools_ignore_masked_elements(name):
    mask = X > 0
    results = [
        OPERATIONS[name](np.ma.array(np.where(mask, v, X), mask=mask), None) for v in (9, np.nan)
    ]
    assert_same(*[np.ma.filled(out, 7) for out in results])
    assert_close(np.ma.filled(OPERATIONS[name](np.ma.array(X), None), 7), run_operation(name, X))


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", ">f8"])
@pytest.mark.parametrize("border", [None, "zeros", "reflect"])
def test_pools_mask_windows_with_no_valid_element(dtype, border, rng):
    x = np.ma.array(
        rng.integers(0, 3, (2, 2, 6, 7)).astype(dtype), mask=rng.random((2, 2, 6, 7)) < 0.7
    )
    axes, mask_arguments = voxwin.shapes.resolve_axes((6, 7), 2, 1, 2), (border, False, x.mask)
    mean = reference.average_valid(x.data, axes, *mask_arguments)[0]
    for kind in ["avg", "max", "min", "median", *["mode"] * ("f" not in dtype)]:
        out = getattr(voxwin, f"{kind}_pool")(x, 2, 1, 2, border=border)
        expected = (
            mean if kind == "avg" else reference.select(x.data, axes, kind, *mask_arguments)[0]
        )
        assert out.dtype == getattr(voxwin, f"{kind}_pool")(x.data, 2).dtype
        assert_same(out.mask, np.isnan(mean))
        np.testing.assert_allclose(out.compressed(), expected[~out.mask].astype(out.dtype), 1e-6)


def test_unmasked_nan_propagates_unless_skip_nan():
    x = np.ma.array([np.nan, 1, 3, np.nan, 5, 5], mask=[0, 0, 1, 0, 1, 1])
    for pool in voxwin.max_pool, voxwin.median_pool, voxwin.avg_pool:
        assert str(pool(x, (2,))) == "[nan nan --]"
        assert str(pool(x, (2,), skip_nan=True)) == "[1.0 nan --]"


class NetCDFVariable:
    """Mimics the array interface of a netCDF variable."""

    shape, dtype, ndim = SIGNAL.shape, SIGNAL.dtype, 1

    def __getitem__(self, index):
        return SIGNAL[index]

    def __array__(self, dtype=None, copy=None):
        return SIGNAL


@pytest.mark.parametrize("name", [name for name in OPERATIONS if "_pool" not in name])
def test_non_pooling_functions_raise_only_if_elements_are_masked(name):
    with expect_mask_error("(x|patches)"):
        run_operation(name, mask_last_element(X))
    out = OPERATIONS[name](np.ma.array(X, mask=False), np.ma.asarray)
    assert type(out) is np.ndarray
    assert_same(out, run_operation(name, X))


@pytest.mark.parametrize("name", [*MULTI_OPERAND_NAMES, "neibs2images"])
def test_masked_secondary_operand_raises(name):
    with expect_mask_error("(weight|indices|weights|bias|neibs)"):
        OPERATIONS[name](X, mask_last_element)


@pytest.mark.parametrize("library", [voxwin, voxwin.dask])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_conv_rejects_masked_weight_or_bias(library, name):
    weight, bias = np.ones((4, 4, 1, 1)), np.ones(4)
    with expect_mask_error("weight"):
        getattr(library, name)(X, mask_last_element(weight), bias)
    with expect_mask_error("bias"):
        getattr(library, name)(X, weight, mask_last_element(bias))


@pytest.mark.parametrize(
    "x",
    [
        SIGNAL,
        list(SIGNAL),
        [SIGNAL.data, SIGNAL],
        ([SIGNAL], [SIGNAL]),
        NetCDFVariable(),
        [NetCDFVariable()],
        da.from_array(SIGNAL, 1),
        da.concatenate([da.ones(2), da.from_array(SIGNAL, 1)]),
        [da.from_array(SIGNAL, 3)],
    ],
    ids=lambda x: type(x).__name__,
)
@pytest.mark.filterwarnings("ignore:Warning. converting a masked element")
def test_mask_is_detected_in_any_container(x):
    window = (1,) * (len(np.shape(x)) - 1) + (2,)
    for out in voxwin.avg_pool(x, window), voxwin.dask.avg_pool(x, window).compute():
        assert out.ravel()[-2:].tolist() == [2, 5]
    with expect_mask_error("x"):
        voxwin.map_patches(abs, x, window)


@pytest.mark.parametrize("border", voxwin.shapes.BORDERS)
def test_dask_conv_rejects_masked_chunk(border):
    lazy = voxwin.dask.conv(
        da.from_array(mask_last_element(X), 3), X[..., :3, :3], None, 1, 1, border=border
    )
    with expect_mask_error("x"):
        lazy.blocks[0, 0, -1, -1].compute()


def test_map_patches_rejects_masked_result_weights_and_out():
    with expect_mask_error("fn's result"):
        voxwin.map_patches(np.ma.log, X, 4)
    with expect_mask_error("weights"):
        voxwin.map_patches(abs, X, 4, weights=mask_last_element(np.ones((4, 4))))
    with expect_mask_error("out"):
        voxwin.map_patches(abs, X, 4, out=mask_last_element(X))
