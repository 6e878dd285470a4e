"""Fuzz tests of rank filters, and of pools with borders and masks, with a random method."""

import contextlib
import math
from unittest import mock

import numpy as np
import reference

from fuzz.generators import INTEGERS, WIDTHS, assert_close, choose, draw_layouts
from fuzz.pooling import (
    REAL_TYPES,
    allocate_buffer,
    assert_equal,
    compute_scale,
    draw_input,
    draw_pooling,
    randomize_bit_storage,
    widen_half,
)
from voxwin import primitives, shapes
from voxwin.plans.rank import planner


@contextlib.contextmanager
def prefer_method(method):
    """Make the planner choose ``method`` wherever it applies."""
    choose_tile = method.choose_tile

    def choose_at_zero_cost(call, machine):
        candidate = choose_tile(call, machine)
        return candidate and (0, candidate[1])

    planner.plan_ranks.cache_clear()
    with mock.patch.object(method, "choose_tile", choose_at_zero_cost):
        yield
    planner.plan_ranks.cache_clear()


def perturb_low_bits(rng, x):
    """64-bit keys that differ only in their low bits need a second sorting pass."""
    if x.itemsize < 8 or rng.random() < 0.7:
        return x
    bits = rng.choice(x.view("u8").ravel()[:3], x.shape) ^ rng.integers(0, 999, x.shape, "u8")
    return bits.view(x.dtype)


def check_rank_filter(rng, arrays):
    rank = choose(rng, [1, 2, 2, 3, 3, 3, 4, 5, 6])
    while True:
        shape = [choose(rng, WIDTHS if rank < 4 else WIDTHS[:6]) for _ in range(rank)]
        window = [choose(rng, [1, 2, 3, 3, 4, 5, 9, 24][: 4 if rank > 3 else 8]) for _ in shape]
        if rank == 1:
            shape, window = [shape[0] * choose(rng, [1, 20])], [window[0] * choose(rng, [1, 11])]
        if math.prod(shape) * math.prod(window) <= 400_000:
            break
    footprint = rng.random(window) < choose(rng, [1, 1, 0.9, 0.3])
    footprint.flat[rng.integers(footprint.size)] = True
    dtype, order_index = choose(rng, REAL_TYPES), int(rng.integers(footprint.sum()))
    x = perturb_low_bits(rng, draw_input(rng, (1, 1, *shape), dtype, False)[0, 0])
    origin = [int(rng.integers(-(k // 2), (k + 1) // 2)) for k in window]
    borders, fill = [choose(rng, shapes.BORDERS) for _ in shape], choose(rng, [x.flat[0], 0, 1])
    out = arrays.empty(shape, f"u{x.itemsize}", rng.permutation(rank)).view(dtype)
    with prefer_method(choose(rng, planner.METHODS)):
        primitives.rank_filter(x, out, footprint, order_index, origin, borders, fill)
    assert_equal(
        out, reference.rank_filter(widen_half(x), footprint, order_index, origin, borders, fill)
    )


def check_masked_selection(rng, arrays):
    axes, shape, dst_shape = draw_pooling(rng, False)
    kind = choose(rng, ["median", "median", "median", "mode", "mode", "max", "min"])
    dtype = choose(rng, [*INTEGERS, "?"] if kind == "mode" else REAL_TYPES)
    source_last, out_last = draw_layouts(rng)
    x = perturb_low_bits(rng, draw_input(rng, shape, dtype, source_last))
    mask = randomize_bit_storage(
        rng, rng.random(shape) < choose(rng, [0.01, 0.5, 0.97]), source_last
    )
    border = choose(rng, [None, choose(rng, shapes.BORDERS)])
    mask_arguments = border, rng.random() < 0.4, choose(rng, [None, None, mask])
    values, expected_indices = reference.select(widen_half(x), axes, kind, *mask_arguments)
    for indices in (None, arrays.allocate(dst_shape, choose(rng, ["i4", "i8"]), out_last)):
        out = allocate_buffer(arrays, dst_shape, dtype, out_last)
        with prefer_method(choose(rng, planner.METHODS)):
            primitives.select(x, out, indices, axes, kind, None, *mask_arguments)
        assert_equal(out, values)
    assert_equal(indices, expected_indices)
    if border:
        dy, dx = rng.standard_normal(dst_shape), allocate_buffer(arrays, shape, "f8", source_last)
        primitives.spread(dy, dx, axes, border=border)
        assert_close(dx, reference.average_valid(x, axes, border)[1](dy))


def check_permuted_pool(rng, arrays):
    """Axes have any order in memory, and the last is often short or has a window of 1."""
    axes, shape, dst_shape = draw_pooling(rng, True)
    if len(axes) < 3 and math.prod(shape) < 30_000 and rng.random() < 0.5:
        size, window = choose(rng, [2, 3, 4]), choose(rng, [1, 1, 2])
        extra = (
            shapes.resolve_axes([size], window)[0]
            if isinstance(axes[0], shapes.Axis)
            else shapes.Bins(size, size)
        )
        channels = choose(rng, [1, shape[1]])
        axes = (*axes, extra)
        shape, dst_shape = [
            (s[0], channels, *s[2:], n) for s, n in ((shape, size), (dst_shape, extra.count))
        ]
    order = choose(rng, [rng.permutation(len(shape)), range(len(shape))])
    x = draw_input(rng, shape, choose(rng, REAL_TYPES), False)
    x = x.transpose(order).copy().transpose(np.argsort(order))
    values, expected_indices = reference.select(widen_half(x), axes, "min")
    for indices in (None, arrays.allocate(dst_shape, "i8", False)):
        out = allocate_buffer(arrays, dst_shape, x.dtype, False)
        primitives.select(x, out, indices, axes, "min")
        assert_equal(out, values)
    assert_equal(indices, expected_indices)
    means, dx = (
        allocate_buffer(arrays, dst_shape, "f8", False),
        allocate_buffer(arrays, shape, "f8", False),
    )
    dy = rng.standard_normal([dst_shape[i] for i in order]).transpose(np.argsort(order))
    primitives.average(x, means, axes)
    primitives.spread(dy, dx, axes)
    with np.errstate(invalid="ignore"):
        assert_close(means, reference.average(x, axes), compute_scale(x))
    assert_close(dx, reference.spread(dy, axes))
