"""Resampling of long rows, for which each task computes its own tap table."""

import tracemalloc

import numpy as np
import pointwise_reference as reference
import pytest
from fuzz.harness import GuardedAllocator
from fuzz.norms import assert_rounded
from fuzz.resampling import check_resampling

from voxwin import primitives
from voxwin.plans import machine
from voxwin.plans.pointwise import resampling
from voxwin.plans.pointwise.interpolation import Interpolation, compute_resampling_taps
from voxwin.shapes import Bins


@pytest.mark.parametrize("transposed", [False, True])
def test_plan_of_long_signal_uses_little_memory(transposed):
    dtype = np.dtype(np.float32)
    operands = [((1, 1, n), (0, 0, 4), dtype) for n in (10**6, 2_345_678)][
        :: -1 if transposed else 1
    ]
    params = Interpolation("linear", False, (), False)
    tracemalloc.start()
    plan = resampling.plan_resample(*operands, params, transposed, dtype, machine.HOST)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, plan.scratch.size) < 2**18


@pytest.mark.parametrize("first_seed", [0, 100])
def test_per_task_taps_match_reference(monkeypatch, first_seed):
    monkeypatch.setattr(resampling, "MAX_CACHED_ROW", 0)
    monkeypatch.setattr(resampling, "ON_THE_FLY_ELEMENTS", 64)
    monkeypatch.setattr(resampling, "_plan_short", resampling._plan)
    for seed in range(first_seed, first_seed + 100):
        rng = np.random.default_rng(seed)
        with GuardedAllocator(rng) as arrays:
            check_resampling(rng, arrays)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "nearest-exact"])
@pytest.mark.parametrize("factor", [2, 16, 1, 1 / 4, 1 / 16, 3, 0.7])
@pytest.mark.parametrize("channels", [1, 3])
def test_resampling_of_long_rows_matches_reference(rng, dtype, mode, factor, channels):
    size = int(40_001 / max(factor, 1))
    axis = Bins(size, int(size * factor))
    params = Interpolation(mode, False, (factor,), bool(rng.integers(2)))
    taps = compute_resampling_taps(axis, factor, params, np.dtype(dtype))
    for primitive, (src_size, dst_size), matrix in [
        (primitives.resample, axis, taps),
        (primitives.resample_transpose, axis[::-1], taps.transpose()),
    ]:
        x = rng.normal(size=(1, src_size, channels)).astype(dtype).transpose(0, 2, 1)
        with GuardedAllocator(rng) as arrays:
            out = arrays.allocate((1, channels, dst_size), dtype, True)
            primitive(x, out, params)
        scale = reference.resample(np.abs(x), [dst_size], [matrix]).max()
        assert_rounded(out, reference.resample(x, [dst_size], [matrix]), scale)
