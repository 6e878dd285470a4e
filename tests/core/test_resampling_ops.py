"""The resampling ops, in cases that cannot be compared with PyTorch."""

import ml_dtypes
import numpy as np
import pytest
from core.operations import assert_same

from voxwin.ops import TABLE, Resampling
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Bins

MODES = ["nearest", "nearest-exact", "linear"]
NARROW_FLOATS = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


@pytest.mark.parametrize(
    "dtype", ["?", "i1", ">i2", "f2", *NARROW_FLOATS, "u8", "c8", "c16", "g", "G"]
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_nearest_repeats_any_dtype(rng, dtype, channels_last):
    x = rng.integers(0, 9, (2, 3, 3, 3)).astype(dtype)
    params = Resampling((Bins(3, 6), Bins(3, 123)), "nearest-exact", channels_last=channels_last)
    expected = x.repeat(2, 2 - channels_last).repeat(41, 3 - channels_last)
    assert_same(TABLE["resample"].run(params, [x])[0], expected.astype(x.dtype.newbyteorder("=")))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scale", [1e-300, 1e300, np.inf, np.nan, -1.0])
def test_resample_stays_in_bounds_for_any_scale(mode, scale):
    params = Resampling((Bins(5, 9), Bins(20, 33)), mode, scales=(scale, scale))
    (y,) = TABLE["resample"].run(params, [np.ones((1, 2, 5, 20))])
    np.testing.assert_allclose(y, 1)
    assert TABLE["resample_transpose"].run(params, [y])[0].sum() == pytest.approx(y.size)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("batch", "count"), [(0, 4), (2, 0)])
def test_empty_input_gives_zeros(mode, batch, count):
    params = Resampling((Bins(3, count),), mode)
    (y,) = TABLE["resample"].run(params, [np.ones((batch, 2, 3))])
    assert y.shape == (batch, 2, count)
    assert_same(TABLE["resample_transpose"].run(params, [y])[0], np.zeros((batch, 2, 3)))


@pytest.mark.parametrize("channels", [1, 3])
def test_resample_upsamples_long_signal_by_two(rng, channels):
    x = rng.normal(size=(1, 70_001, channels)).astype(np.float32)
    nearest = Resampling((Bins(70_001, 140_002),), channels_last=True)
    (y,) = TABLE["resample"].run(nearest, [x])
    assert_same(y, x.repeat(2, 1))
    assert_same(TABLE["resample_transpose"].run(nearest, [y])[0], 2 * x)
    (y,) = TABLE["resample"].run(nearest._replace(mode="linear"), [x])
    np.testing.assert_allclose(y[:, 1:-1:2], 0.75 * x[:, :-1] + 0.25 * x[:, 1:], atol=1e-6)


@pytest.mark.parametrize("name", ["resample", "resample_transpose"])
def test_resample_is_independent_of_thread_count(rng, name):
    params, op = Resampling((Bins(20, 45), Bins(31, 62), Bins(40, 77)), "linear"), TABLE[name]
    x = rng.normal(size=op.operands[0].shape(params, (1, 2)))
    assert_same(*[op.run(params, [x], settings=ThreadSettings(n))[0] for n in (1, 5)])


@pytest.mark.parametrize(
    ("params", "dtype", "message"),
    [
        (Resampling((Bins(3, 6),), "cubic"), "f4", "mode must be one of"),
        (Resampling((Bins(3, 6),), align_corners=True), "f4", "align_corners needs"),
        (Resampling((Bins(3, 6),), scales=(2.0, 2.0)), "f4", "scales must have 1"),
        (Resampling((Bins(3, 6),), "linear"), "u1", "must be a float"),
        (Resampling((Bins(0, 6),)), "f4", "must have size >= 1"),
        (Resampling((Bins(3, -1),)), "f4", "no possible window"),
    ],
)
def test_invalid_resample_error_names_the_cause(params, dtype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TABLE["resample"].run(params, [np.ones((1, 1, params.axes[0].size), dtype)])
