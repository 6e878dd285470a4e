import ml_dtypes
import numpy as np
import pytest
from core.operations import assert_close, assert_same

import voxwin

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
NARROW_FLOATS = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
ORDERED_DTYPES = [np.bool, *INTEGERS, *NARROW_FLOATS, np.float32, np.float64]
ALL_DTYPES = [*ORDERED_DTYPES, np.longdouble, np.complex64, np.complex128, np.clongdouble]


def draw_array(rng, dtype, shape=(2, 3, 6, 40)):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    x = rng.normal(size=shape).astype(dtype)
    return x + 1j * x[::-1] if dtype.kind == "c" else x


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_patches_are_exact_copies(rng, dtype):
    x = draw_array(rng, dtype)
    indices = np.arange(x.size).reshape(x.shape)
    for extract in (
        lambda a: voxwin.unfold(a, 3, 2, 1, border="edge"),
        lambda a: voxwin.unfold(a, 2, channels_last=True),
        lambda a: voxwin.images2neibs(a, 2),
        lambda a: voxwin.extract_image_patches(a, 2, 1, 2, "valid"),
    ):
        assert_same(extract(x), x.ravel()[extract(indices)])
    assert_same(voxwin.neibs2images(voxwin.images2neibs(x, (3, 4)), (3, 4), x.shape), x)


@pytest.mark.parametrize("dtype", ORDERED_DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_selection_keeps_the_dtype(rng, dtype):
    x = draw_array(rng, dtype)
    ordered = np.sort(x.reshape(2, 3, 6, 10, 4), axis=-1)
    for pool, rank in (voxwin.max_pool, 3), (voxwin.min_pool, 0), (voxwin.median_pool, 1):
        assert_same(pool(x, (1, 4)), ordered[..., rank])
    values, indices = voxwin.max_pool(x, 1, return_indices=True)
    assert_same(voxwin.max_unpool(values, indices, 1), x)


@pytest.mark.parametrize("dtype", [np.bool, *INTEGERS], ids=str)
def test_integers_promote_to_wide_enough_float(rng, dtype):
    x = draw_array(rng, dtype)
    wide = x.astype(np.float32 if x.itemsize <= 2 else np.float64)
    assert_same(voxwin.avg_pool(x, 1), wide)
    assert_same(voxwin.global_avg_pool(x), voxwin.global_avg_pool(wide))
    assert_same(voxwin.lp_pool(x, 1, 1), np.abs(wide))
    assert_same(voxwin.fold(x, (6, 40), 1, reduce="mean"), wide)
    assert_same(voxwin.conv(x, np.ones((3, 1, 1, 1), dtype), groups=3), wide)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_floats_are_computed_in_float32(dtype):
    ones = np.ones((1, 1, 4096), dtype)  # a sum in either dtype would stop growing by 2048
    total = np.full((1, 1, 1), 4096, dtype)
    assert_same(voxwin.avg_pool(ones, 4096, divisor_override=1), total)
    assert_same(voxwin.lp_pool(ones, 1, 4096), total)
    assert_same(voxwin.conv(ones, ones), total)
    assert_same(
        voxwin.fold(ones.reshape(1, 4096, 1), 1, 4096, 1, ((0, 4095),), border="edge"), total
    )


@pytest.mark.parametrize(
    ("x", "weight", "bias", "result"),
    [
        (np.float32, np.float64, np.float32, np.float64),
        (np.float32, np.float32, np.float64, np.float64),
        (np.uint8, np.float32, np.float32, np.float32),
        (np.int32, np.float32, np.float32, np.float64),
        (np.uint8, np.float16, np.float16, np.float32),
        (np.float16, ml_dtypes.bfloat16, np.float16, np.float32),
        (np.float16, np.float16, np.float16, np.float16),
    ],
)
def test_conv_promotes_to_widest_float(x, weight, bias, result):
    arrays = np.ones((1, 1, 1), x), np.ones((1, 1, 1), weight), np.ones(1, bias)
    assert_same(voxwin.conv(*arrays), np.full((1, 1, 1), 2, result))
    assert_same(voxwin.conv_transpose(*arrays), np.full((1, 1, 1), 2, result))


@pytest.mark.parametrize("dtype", [np.bool, *[t for t in INTEGERS if t.itemsize < 8]], ids=str)
def test_fold_of_narrow_integers_does_not_overflow(dtype):
    max_value = True if dtype is np.bool else np.iinfo(dtype).max
    out = voxwin.fold(np.full((2, 3), max_value, dtype), 4, (2,))
    assert out.tolist() == [max_value, 2 * max_value, 2 * max_value, max_value]
    assert out.dtype == np.ones(1, dtype).sum().dtype


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("weights", [None, "hann"])
def test_fold_inverts_unfold_of_complex_data(rng, dtype, weights):
    x = draw_array(rng, dtype)
    out = voxwin.fold(voxwin.unfold(x, 3), x.shape[2:], 3, reduce="mean", weights=weights)
    assert out.dtype == dtype
    assert_close(out, x)


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS[:2], np.float32, np.float64, ">f4", np.int32])
@pytest.mark.parametrize("channels_last", [False, True])
def test_large_bias_add_matches_numpy(rng, dtype, channels_last):
    x, bias = draw_array(rng, dtype, (3, 19, 70, 19))[:, :, ::-1], draw_array(rng, dtype, 19)
    expected = x + (bias if channels_last else bias[:, None, None])
    assert_same(voxwin.bias_add(x, bias, channels_last=channels_last), expected)
