"""Fuzz tests of unfold and fold."""

import math

import numpy as np
import reference

from fuzz.generators import (
    FLOATS,
    INTEGERS,
    WIDTHS,
    choose,
    draw_axes,
    draw_layouts,
    draw_values,
    randomize_storage,
)
from fuzz.pooling import HALF_TYPES, widen_half
from voxwin import primitives, shapes


def check_patches(rng, arrays):
    planes = int(rng.integers(1, 3)), choose(rng, WIDTHS[: choose(rng, [4, 20])])
    axes, border = draw_axes(rng, 100_000 // math.prod(planes)), choose(rng, shapes.BORDERS)
    dtype = choose(rng, [*FLOATS, *FLOATS, *INTEGERS, *HALF_TYPES, "?", "c8", "c16"])
    source_last, out_last = draw_layouts(rng)
    x = draw_values(rng, (*planes, *[axis.size for axis in axes]), dtype)
    expected, rank = reference.unfold(x, axes, border), len(axes)
    tap_axes, dst_axes = range(2, 2 + rank), range(2 + rank, 2 + 2 * rank)
    orders = (
        [(0, *dst_axes, *tap_axes, 1), (0, 1, *dst_axes, *tap_axes)]
        if out_last
        else [None, (0, *tap_axes, 1, *dst_axes)]
    )
    unfolded = arrays.empty(expected.shape, dtype, choose(rng, orders))
    primitives.unfold(randomize_storage(rng, x, source_last), unfolded, axes, border)
    np.testing.assert_array_equal(unfolded, expected)
    values = draw_values(rng, unfolded.shape, dtype)
    unfolded[...] = (
        values
        if dtype == "?"
        else (widen_half(values) * (64 if dtype in HALF_TYPES else 1)).round()
    )
    folded = arrays.allocate(x.shape, dtype, source_last)
    primitives.fold(unfolded, folded, axes, border)
    np.testing.assert_array_equal(
        folded, reference.fold(widen_half(unfolded), axes, border).astype(dtype)
    )
