"""Fuzz tests of resampling and its transpose."""

import math

import numpy as np
import pointwise_reference as reference

from fuzz.generators import WIDTHS, choose, draw_layouts, draw_values
from fuzz.norms import (
    FLOAT_TYPES,
    assert_rounded,
    compute_max_finite,
    insert_special,
    randomize_view,
)
from voxwin import primitives
from voxwin.plans.pointwise.interpolation import Interpolation, compute_resampling_taps
from voxwin.shapes import Bins


def draw_bins(rng):
    """Random (batch, channels) and axes."""
    while True:
        planes = choose(rng, [1, 1, 2, 5]), choose(rng, WIDTHS[: choose(rng, [4, 21])])
        sizes = [choose(rng, WIDTHS[: choose(rng, [8, 21])]) for _ in range(rng.integers(1, 4))]
        sizes[-1] *= choose(rng, [1, 1, 1, 7])
        counts = [
            choose(rng, [2 * n, 2 * n, n, 3 * n, -(-n // 2), choose(rng, WIDTHS)]) for n in sizes
        ]
        if math.prod(planes) * math.prod(map(max, sizes, counts, strict=True)) <= 40_000:
            return planes, tuple(map(Bins, sizes, counts, strict=True))


@np.errstate(all="ignore")
def check_resampling(rng, arrays):
    (planes, axes), dtype = draw_bins(rng), choose(rng, FLOAT_TYPES)
    mode = choose(rng, ["nearest", "nearest-exact", "linear", "linear"])
    scales = tuple((axis.count + rng.random()) / axis.size for axis in axes) * (rng.random() < 0.3)
    params = Interpolation(
        mode, mode == "linear" and rng.random() < 0.3, scales, rng.random() < 0.5
    )
    sizes, counts = zip(*axes, strict=True)
    source_last, out_last = draw_layouts(rng)

    def build_matrices(dtype):
        return [
            compute_resampling_taps(axis, scales[i] if scales else 0, params, dtype)
            for i, axis in enumerate(axes)
        ]

    def check_primitive(primitive, src_sizes, dst_sizes, taps):
        x = insert_special(rng, rng.normal(size=(*planes, *src_sizes)).astype(dtype))
        out = arrays.allocate((*planes, *dst_sizes), dtype, out_last)
        primitive(randomize_view(rng, x, source_last), out, params)
        scale = compute_max_finite(reference.resample(np.abs(x), dst_sizes, taps))
        assert_rounded(out, reference.resample(x, dst_sizes, taps), scale)

    check_primitive(
        primitives.resample_transpose,
        counts,
        sizes,
        [m.transpose() for m in build_matrices(dtype)],
    )
    if mode == "linear":
        check_primitive(primitives.resample, sizes, counts, build_matrices(dtype))
        return
    x = draw_values(rng, (*planes, *sizes), choose(rng, ["?", "u1", "i2", "f4", "i4", "f8", "c16"]))
    out = arrays.allocate((*planes, *counts), x.dtype, out_last)
    primitives.resample(x if x.itemsize > 8 else randomize_view(rng, x, source_last), out, params)
    np.testing.assert_array_equal(
        out, x[(..., *np.ix_(*[m.src_indices for m in build_matrices(x.dtype)]))]
    )
