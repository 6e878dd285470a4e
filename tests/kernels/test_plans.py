"""Convolution plans: method choice, bounded scratch, and determinism across thread counts."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import reference

import voxwin
from voxwin import primitives, shapes
from voxwin.plans.conv import planner
from voxwin.plans.conv.rewrites import ChannelsLastRewrite, StrideToChannelsRewrite
from voxwin.plans.plan import SCRATCH_LIMIT
from voxwin.primitives import conv_executors, convolution
from voxwin.runtime import isa
from voxwin.runtime.threads import ThreadSettings


def make_plan(form, shape, weight_shape, stride=1, dilation=1, method="auto"):
    groups = shape[1] // weight_shape[1]
    info = shapes.conv_info(shape, weight_shape, stride, "same", dilation=dilation, groups=groups)
    x, y = (np.broadcast_to(np.float32(0), s) for s in (shape, info.output_shape))
    return primitives.conv_plan(
        form, x, np.empty(weight_shape, "f4"), y, info.axes, groups, method=method
    )


@pytest.mark.parametrize("form", ["forward", "input", "weight"])
def test_wide_volume_uses_winograd_unless_direct_is_forced(form):
    layer = (1, 32, 48, 48, 48), (32, 32, 3, 3, 3)
    assert "winograd F(4,3) F(4,3) F(4,3)" in str(make_plan(form, *layer))
    assert make_plan(form, *layer, method="direct").method == "direct"


def test_conv_plan_shows_border_rewrite():
    x, weight = np.empty((1, 4, 9, 9)), np.empty((4, 4, 3, 3))
    plan = voxwin.conv_plan(x, weight, padding=1, border="reflect", form="input")
    assert "into the padding and then folded" in str(plan)


@pytest.mark.parametrize("sizes, window", [((1, 1, 1), (4, 4, 4)), ((1, 30), (22, 3))])
def test_conv_transpose_of_single_window_skips_zeros(sizes, window, rng):
    dy, weight = rng.standard_normal((8, 24, *sizes)), rng.standard_normal((24, 20, *window))
    x = voxwin.conv_transpose(dy, weight)
    axes = shapes.resolve_axes(x.shape[2:], window, 1, 0)
    np.testing.assert_allclose(x, reference.conv_input(dy, weight, None, axes, 1), atol=1e-11)
    assert voxwin.conv_plan(x, weight, form="input").call.axes[0].stride == window[0]


def test_plan_cache_holds_many_shapes_in_little_memory():
    sizes = [(1, 64, 8 + n % 50, 8 + n // 50) for n in range(1500)]
    convolution._build_plan.cache_clear()
    tracemalloc.start()
    plans = [make_plan("forward", shape, (64, 64, 3, 3)) for shape in sizes]
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    for shape, first in zip(sizes, plans, strict=True):
        assert make_plan("forward", shape, (64, 64, 3, 3)) is first
    assert retained_bytes < 8000 * len(sizes)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_results_are_independent_of_cpu_affinity():
    script = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import numpy as np
from voxwin import primitives, shapes
rng = np.random.default_rng(0)
for channels, size in ((16, 24), (160, 6)):
    x, dy = rng.standard_normal((2, 1, channels, size, size, size), np.float32)
    weight = rng.standard_normal((channels, channels, 3, 3, 3), np.float32)
    axes = shapes.resolve_axes(x.shape[2:], 3, 1, 1)
    primitives.conv(x, weight, None, y := np.empty_like(x), axes)
    primitives.conv_weight(x, dy, weight, axes)
    print(hashlib.sha256(y.tobytes() + weight.tobytes()).hexdigest())
"""
    one_core, all_cores = (
        subprocess.check_output([sys.executable, "-c", script, n]) for n in ("1", "999")
    )
    assert one_core == all_cores


@pytest.mark.parametrize("form", ["forward", "input", "weight"])
def test_strided_winograd_requires_two_taps_per_phase(form):
    shape = (1, 64, 40, 40, 40)
    for window in (3, 4, 5):
        options = planner.list_all_options(make_plan(form, shape, (64, 64, *[window] * 3), 2).call)
        assert any("on 8 phases of the stride" in str(o) for o in options) == (window > 3)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape, window", [((32, 70, 70), 31), ((16, 3000), 2001)])
def test_conv_with_long_filter_does_not_accumulate_error(shape, window, channels_last):
    channels, *sizes = shape
    x = np.full(shapes.join_shape(1, channels, sizes, channels_last), 0.1, np.float32)
    weight = np.full((channels, 1, *[window] * len(sizes)), 0.3, np.float32)
    y = voxwin.conv(x, weight, groups=channels, channels_last=channels_last)
    np.testing.assert_allclose(y, 0.03 * window ** len(sizes), rtol=1e-5)


@pytest.mark.parametrize("form", ["forward", "input", "weight"])
@pytest.mark.parametrize(
    "layer",
    [
        ((1, 4, 1024, 1024, 1024), (8, 4, 3, 3, 3)),
        ((4, 512, 256, 256, 256), (512, 512, 3, 3, 3)),
        ((1, 1, 512, 512, 512), (1, 1, 31, 31, 31)),
        ((1, 64, 10**9), (64, 64, 9), 1, 4096),
        ((64, 2048, 500, 500), (256, 2048, 3, 3), 1, 36),
        ((64, 3, 4000, 4000), (1024, 3, 16, 16), 16),
        ((1, 960, 300, 300, 300), (960, 1, 7, 7, 7), 2),
    ],
    ids=str,
)
def test_convolution_scratch_is_bounded(form, layer):
    chosen = make_plan(form, *layer)
    planners = [planner.plan_direct, planner.plan_gemm_gradient][: 1 + (form == "weight")]
    for candidate in (chosen, *[plan_call(chosen.call) for plan_call in planners]):
        assert getattr(candidate, "inner", candidate).kernel.scratch.size <= SCRATCH_LIMIT


@pytest.mark.parametrize("method", ["auto", "direct"])
def test_results_are_independent_of_thread_count(method, rng):
    x, dy = rng.standard_normal((2, 1, 32, 20, 24, 28), np.float32)
    x[..., :9] = 0
    weight = rng.standard_normal((32, 32, 3, 3, 3), np.float32)
    patches = rng.standard_normal((1, 2, 3, 3, 3, *x.shape[2:]), np.float32)
    axes = shapes.resolve_axes(x.shape[2:], 3, 1, 1)

    def run_primitives(settings):
        y, dx, mean, avg_dx, maxima, max_dx = np.empty((6, *x.shape), x.dtype)
        dw, folded, indices = np.empty_like(weight), x[:, :2].copy(), np.empty(x.shape, np.int32)
        primitives.conv(x, weight, None, y, axes, method=method, settings=settings)
        primitives.conv_input(dy, weight, None, dx, axes, method=method, settings=settings)
        primitives.conv_weight(x, dy, dw, axes, method=method, settings=settings)
        primitives.average(x, mean, axes, settings=settings)
        primitives.spread(dy, avg_dx, axes, settings=settings)
        primitives.select(x, maxima, indices, axes, "max", settings)
        primitives.scatter(dy, indices, max_dx, axes, settings=settings)
        primitives.fold(patches, folded, axes, settings=settings)
        return [a.tobytes() for a in (y, dx, dw, mean, avg_dx, maxima, max_dx, folded)]

    assert (
        run_primitives(ThreadSettings(1))
        == run_primitives(ThreadSettings(2))
        == run_primitives(ThreadSettings(7))
    )


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("sizes, window", [((6, 37), 2), ((3, 5, 9), 2), ((50,), 3)])
def test_wide_pixel_rewrite_matches_reference(sizes, window, has_bias, rng):
    axes = shapes.resolve_axes([size * window for size in sizes], window, window)
    y, weight = rng.random((2, 9, *sizes)), rng.random((9, 5, *[window] * len(sizes)))
    bias = rng.random(5) if has_bias else None
    x = np.moveaxis(np.empty((2, *[axis.size for axis in axes], 5)), -1, 1)
    call = primitives.conv_plan("input", x, weight, y, axes, method="direct").call
    rewrite = StrideToChannelsRewrite.wrap_plan(
        call, planner.plan_direct(StrideToChannelsRewrite.get_inner_call(call))
    )
    conv_executors.execute_plan(rewrite, y, weight, bias, x, None)
    np.testing.assert_allclose(x, reference.conv_input(y, weight, bias, axes), rtol=1e-12)


@pytest.mark.parametrize("size, is_allowed", [(48, True), (480, False)])
def test_copy_rewrite_applies_only_to_small_layers(size, is_allowed):
    call = make_plan(
        "forward", (2, 96, size, size), (96, 96, 3, 3), dilation=6, method="direct"
    ).call
    assert (ChannelsLastRewrite.get_inner_call(call) is not None) == is_allowed


def test_conv_input_with_stride_and_large_dilation_runs_per_tap(rng):
    axes = shapes.resolve_axes((5, 6, 7), 3, 2, "half", dilation=1001)
    dy, weight = rng.random((1, 2, *[a.count for a in axes])), rng.random((2, 3, 3, 3, 3))
    dx = np.empty((1, 3, 5, 6, 7))
    assert "one tap at a time" in str(primitives.conv_plan("input", dx, weight, dy, axes))
    primitives.conv_input(dy, weight, None, dx, axes)
    np.testing.assert_allclose(dx, reference.conv_input(dy, weight, None, axes), rtol=1e-12)


def run_report(isa_name):
    command = [sys.executable, "-m", "voxwin"]
    return subprocess.run(
        command, env={**os.environ, "VOXWIN_ISA": isa_name}, capture_output=True, text=True
    )


def test_voxwin_isa_forces_instruction_set():
    assert f"instruction set: {isa.SUPPORTED[0]} " in run_report("").stdout
    assert "instruction set: baseline " in run_report("baseline").stdout
    assert "VOXWIN_ISA is 'sse9'" in run_report("sse9").stderr
