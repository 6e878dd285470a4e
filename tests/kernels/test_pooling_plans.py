"""Pooling plans: bounded memory, bounded accumulation error, and interruption by Ctrl-C."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import reference
from fuzz.harness import GuardedAllocator
from fuzz.pooling import check_selection
from portable import expect_interrupt

from voxwin import primitives, shapes
from voxwin.plans.layouts import compute_dense_strides
from voxwin.plans.machine import HOST
from voxwin.plans.plan import SCRATCH_LIMIT
from voxwin.plans.pool import arrangement
from voxwin.plans.pool.arrangement import PoolCall
from voxwin.plans.pool.scatter_gather import ScatterGatherCall, plan_scatter_gather
from voxwin.plans.pool.windows import plan_pooling
from voxwin.primitives import launch
from voxwin.runtime.threads import ThreadSettings


@pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f2")])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("window, stride", [(2, 2), (3, 1), (31, 1), (500, 500), (1000, 1000)])
def test_pooling_scratch_is_bounded(window, stride, channels_last, dtype):
    axes = shapes.resolve_axes((1000,) * 3, window, stride, "same")
    sizes, dst_sizes = [axis.size for axis in axes], [axis.count for axis in axes]
    order = shapes.join_shape(0, 1, (2, 3, 4), channels_last)[::-1]
    source, out, indices = [
        tuple(compute_dense_strides((2, 16, *spatial), order, itemsize))
        for spatial, itemsize in (
            (sizes, dtype.itemsize),
            (dst_sizes, dtype.itemsize),
            (dst_sizes, 8),
        )
    ]
    call = PoolCall((2, 16), axes, source, dtype, out, dtype, "max")
    plan = plan_pooling(call._replace(index_strides=indices, index_itemsize=8), HOST)
    assert plan.scratch.size <= SCRATCH_LIMIT
    for axes_hint in (axes, ()):
        counts = math.prod(sizes), math.prod(dst_sizes)
        routes = ScatterGatherCall(
            "accumulate", (2, 16), *counts, axes_hint, dtype, dtype, channels_last
        )
        assert plan_scatter_gather(routes, HOST).scratch.size <= SCRATCH_LIMIT


def measure_peak_bytes(function, *arguments):
    launch._idle_pools.clear()
    tracemalloc.start()
    try:
        function(*arguments, settings=ThreadSettings(1))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.uint8, np.int16])
@pytest.mark.parametrize("window, stride", [(2, 2), (3, 2), (192, 1)])
def test_pooling_does_not_copy_whole_arrays(window, stride, dtype):
    x = np.ones((1, 1, 192, 192, 193), dtype)[..., 1:]
    axes = shapes.resolve_axes(x.shape[2:], window, stride)
    dst_shape, float_dtype = (
        (1, 1, *[axis.count for axis in axes]),
        "f4" if x.dtype.kind in "iu" else dtype,
    )
    out, indices, means = [
        np.empty(dst_shape, buffer_dtype) for buffer_dtype in (dtype, "i8", float_dtype)
    ]
    dx = np.empty(x.shape, float_dtype)
    for call in (
        (primitives.select, x, out, None, axes, "max"),
        (primitives.select, x, out, indices, axes, "max"),
        (primitives.average, x, means, axes),
        (primitives.spread, means, dx, axes),
        *[(primitives.scatter, means, indices, dx, axes)] * (window < 192),
    ):
        assert measure_peak_bytes(*call) < x.size / 3


@pytest.mark.parametrize("seed", range(4))
def test_select_matches_reference_with_wide_index_lanes(seed, monkeypatch):
    monkeypatch.setattr(arrangement, "MAX_INT32_OFFSETS", 0)
    rng = np.random.default_rng(seed)
    for _ in range(15):
        plan_pooling.cache_clear()
        with GuardedAllocator(rng) as arrays:
            check_selection(rng, arrays)
    plan_pooling.cache_clear()


@pytest.mark.parametrize("dtype, window", [("u1", 255), ("u1", 256), ("i1", 700), ("f2", 66_000)])
def test_median_tap_count_does_not_overflow_lane(dtype, window, rng):
    x = np.sort(rng.integers(0, 100, (1, 1, window + 40))).astype(dtype)
    axes = shapes.resolve_axes(x.shape[2:], window, 2, 9)
    out, indices = [np.empty((1, 1, axes[0].count), buffer_dtype) for buffer_dtype in (dtype, "i8")]
    primitives.select(x, out, indices, axes, "median")
    np.testing.assert_array_equal((out, indices), reference.select(x, axes, "median"))


def run_and_interrupt(function, *arguments):
    with expect_interrupt(delay=0.1):
        function(*arguments)


@pytest.mark.parametrize("threads", [1, 2])
def test_sigint_interrupts_median_within_one_task(threads):
    """One task has thousands of windows, and scans each in full for its last NaN."""
    x, out = np.full((1, 1, 799, 799), np.nan, np.float32), np.zeros((1, 1, 400, 400), np.float32)
    axes, indices = shapes.resolve_axes((799, 799), 400), np.empty(out.shape, np.int64)
    run_and_interrupt(primitives.select, x, out, indices, axes, "median", ThreadSettings(threads))
    assert not out.any()


def test_sigint_interrupts_sum_of_one_window():
    x = np.broadcast_to(np.ones((1, 1, 1, 4096, 4096), np.float32), (1, 1, 4000, 4096, 4096))
    out = np.full((1, 1, 1, 1, 1), np.nan, np.float32)
    run_and_interrupt(
        primitives.average, x, out, shapes.resolve_axes(x.shape[2:], (3999, 4096, 4096), 4096)
    )
    assert np.isnan(out).all()


def test_sigint_interrupts_scatter_within_one_partition():
    windows = (1, 1, 2**34)
    ones, out = np.broadcast_to(1.0, windows), np.empty((1, 1, 5))
    run_and_interrupt(primitives.scatter, ones, np.broadcast_to(0, windows), out)
    assert out[0, 0, 0] < 2**34


@pytest.mark.parametrize("sizes", [(2**22,), (2048, 2048), (160, 160, 160)])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_average_of_large_window_does_not_accumulate_error(sizes, channels_last, dtype):
    x = np.full(shapes.join_shape(1, 2, sizes, channels_last), 0.1, dtype)
    x = np.moveaxis(x, -1, 1) if channels_last else x
    out = np.empty((1, 2, *[1] * len(sizes)), np.float32)
    primitives.average(x, out, shapes.make_adaptive_axes(sizes, 1))
    np.testing.assert_allclose(out, x.flat[0], rtol=1e-5)


@pytest.mark.parametrize("unused_stride", [0, 8, -4])
def test_global_pooling_ignores_the_stride_of_a_unit_axis(unused_stride, rng):
    x = rng.random((1, 2, 31, 1), np.float32)
    view = np.lib.stride_tricks.as_strided(x, strides=(*x.strides[:3], unused_stride))
    out = np.empty((1, 2, 1, 1), np.float32)
    primitives.select(view, out, None, shapes.make_adaptive_axes((31, 1), 1), "max")
    np.testing.assert_array_equal(out, x.max(axis=(2, 3), keepdims=True))
