"""Epilogue activations, over the full range of each float dtype."""

import numpy as np
import pytest
from fuzz.fusion import apply_pointwise

from voxwin import primitives
from voxwin.primitives import ACTIVATIONS, Epilogue, Pointwise, Source


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 5e-7), (np.float64, 2e-15)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_matches_formula(activation, dtype, tolerance):
    magnitudes = np.r_[
        0, np.geomspace(1e-12, 1e12, 4001), np.linspace(0, 110, 4001), np.inf, np.nan
    ]
    x, pointwise = (
        np.r_[magnitudes, -magnitudes].astype(dtype)[None, None],
        Pointwise(0, 1, 0, activation, 0.25),
    )
    primitives.bind_copy(
        [Source(x)], Epilogue(pointwise=pointwise), out := np.empty_like(x), None
    )()
    expected = apply_pointwise(pointwise, x.astype(np.float64))
    np.testing.assert_array_equal(np.isnan(out), np.isnan(expected))
    # Where the output is tiny relative to the input, the tolerance scales with the input.
    scale = np.maximum(np.abs(expected), np.minimum(np.abs(x), 1))
    is_finite = np.isfinite(expected)
    assert (np.abs(out - expected)[is_finite] <= tolerance * scale[is_finite]).all()
    np.testing.assert_array_equal(out[np.isinf(expected)], expected[np.isinf(expected)])


def test_epilogue_moments_are_accurate_with_large_mean(rng):
    x = (1000 + 0.1 * rng.standard_normal((2, 40, 50, 60, 24))).astype(np.float32)
    x, moments = np.moveaxis(x, -1, 1), np.empty((2, 2, 24))
    primitives.bind_copy([Source(x)], Epilogue(moments=moments), np.empty_like(x), None)()
    flat = x.astype(np.float64).reshape(2, 24, -1)
    np.testing.assert_allclose(moments, [flat.mean(2), flat.var(2)], rtol=1e-9)
