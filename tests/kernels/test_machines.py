"""Plans for other machines give correct results, bounded scratch and enough tasks."""

import ctypes
import platform
import sys

import numpy as np
import pytest
from fuzz.convolution import list_options_by_kind

import voxwin
from voxwin import ndimage, primitives, shapes
from voxwin.plans import machine
from voxwin.plans.conv import planner
from voxwin.plans.layouts import compute_dense_strides, get_inner_to_outer_axes
from voxwin.plans.machine import APPLE_CACHES, Machine
from voxwin.plans.plan import SCRATCH_LIMIT
from voxwin.plans.pointwise.norms import Statistics, plan_norm
from voxwin.plans.pool.arrangement import PoolCall
from voxwin.plans.pool.windows import plan_pooling
from voxwin.primitives import launch
from voxwin.primitives.copies import allocate_dense

F32 = np.dtype(np.float32)
ONE_CORE = machine.HOST._replace(cores=1)
SERVERS = {f"{cores} cores": machine.HOST._replace(cores=cores) for cores in (8, 16, 64, 256)}
PLANNED_MACHINES = SERVERS | {"Apple": Machine(16, 32, 10, **APPLE_CACHES)}
RUNNABLE_MACHINES = SERVERS | {"Apple": machine.HOST._replace(cores=10, **APPLE_CACHES)}
FORMS = ["forward", "input", "weight"]
# U-Net layers, as (in_channels, side, out_channels, window, stride).
LAYERS = [(1, 48, 32, 3, 1), (32, 48, 32, 3, 1), (32, 48, 64, 3, 2), (64, 32, 64, 3, 1)]
LAYERS += [(128, 16, 128, 3, 1), (256, 8, 256, 3, 1), (256, 8, 320, 3, 2), (320, 4, 320, 3, 1)]
LAYERS += [(64, 32, 128, 2, 2), (32, 48, 8, 1, 1)]
HUGE_LAYERS = [(4, 1024, 8, 3, 1), (512, 256, 512, 3, 1), (1, 512, 1, 31, 1), (3, 800, 999, 16, 16)]
VOLUME_FILTERS = {
    "gaussian": lambda x: ndimage.gaussian_filter(x, 2),
    "uniform": lambda x: ndimage.uniform_filter(x, 5),
    "median": lambda x: ndimage.median_filter(x, 3),
    "footprint": lambda x: ndimage.grey_dilation(x, footprint=np.tri(5) * np.ones((5, 1, 1))),
    "correlate": lambda x: ndimage.correlate(x, x[:3, :3, :3]),
    "max_pool": lambda x: voxwin.max_pool(x[None, None], 2),
    "avg_pool": lambda x: voxwin.avg_pool(x[None, None], 3, 1),
}


def parametrize_host(machines):
    return pytest.mark.parametrize("host", machines.values(), ids=machines)


def compute_strides(shape, channels_last):
    return tuple(compute_dense_strides(shape, get_inner_to_outer_axes(channels_last), F32.itemsize))


def make_operands(layer, make_array):
    """x, the weight, y and the axes."""
    in_channels, side, out_channels, window, stride = layer
    axes = shapes.resolve_axes([side] * 3, window, stride, "same")
    weight, y = (
        (out_channels, in_channels, *[window] * 3),
        (1, out_channels, *[axis.count for axis in axes]),
    )
    return (
        make_array((1, in_channels, *[side] * 3), True),
        make_array(weight, False),
        make_array(y, True),
        axes,
    )


def run_conv(form, layer):
    def make_noise(shape, channels_last):
        array = allocate_dense(shape, channels_last, F32)
        array[...] = np.resize(np.random.default_rng(0).standard_normal(10_007, F32), shape)
        return array

    x, weight, y, axes = make_operands(layer, make_noise)
    if form == "weight":
        primitives.conv_weight(x, y, weight, axes)
        return weight
    source, out = (x, y) if form == "forward" else (y, x)
    (primitives.conv if form == "forward" else primitives.conv_input)(
        source, weight, None, out, axes
    )
    return out


@pytest.fixture
def task_counts(monkeypatch):
    """Each parallel loop's task count on 16 cores, up to 64, read from its thread request."""
    index, pointer, counts, equip = ctypes.c_int64, ctypes.c_void_p, [], launch.configure_pool
    body = ctypes.CFUNCTYPE(None, index, index, pointer)

    @ctypes.CFUNCTYPE(ctypes.c_int32, index, index, index, body, pointer)
    def parallel_for(begin, end, grain, run_range, loop):
        counts.append(end)
        run_range(0, 1, loop)
        return 0

    def prepare_with_host(pool, plan, settings):
        settings = settings._replace(threads=64, host=ctypes.cast(parallel_for, pointer).value)
        equip(pool, plan._replace(cycles=1e12), settings)

    monkeypatch.setattr(machine, "HOST", SERVERS["16 cores"])
    monkeypatch.setattr(launch, "configure_pool", prepare_with_host)
    return counts


@pytest.mark.parametrize(
    "system, cpu", [("darwin", "arm64"), ("darwin", "x86_64"), ("linux", "arm64")]
)
def test_apple_cache_sizes_apply_only_to_apple_silicon(system, cpu, monkeypatch):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "machine", lambda: cpu)
    assert (machine.detect_host().l1 == 128 * 1024) == ((system, cpu) == ("darwin", "arm64"))


@parametrize_host(PLANNED_MACHINES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_scratch_is_bounded(host, channels_last, monkeypatch):
    def make_metadata_array(shape, is_activation):
        strides = compute_strides(shape, channels_last and is_activation)
        return np.lib.stride_tricks.as_strided(np.empty(1, F32), shape, strides)

    monkeypatch.setattr(machine, "HOST", host)
    for layer in LAYERS + HUGE_LAYERS:
        x, weight, y, axes = make_operands(layer, make_metadata_array)
        plans = []
        for form in FORMS:
            chosen = primitives.conv_plan(form, x, weight, y, axes)
            for candidate in chosen, planner.plan_direct(chosen.call):
                plans.append(getattr(candidate, "inner", candidate).kernel)
        pooled_strides = compute_strides((*x.shape[:2], *y.shape[2:]), channels_last)
        plans.append(
            plan_pooling(
                PoolCall(x.shape[:2], axes, x.strides, F32, pooled_strides, F32, "max"), host
            )
        )
        layout = x.strides, F32
        plans.append(plan_norm(x.shape, Statistics(1, False, False), layout, layout, layout, host))
        assert max(plan.scratch.size for plan in plans) <= SCRATCH_LIMIT, layer


@parametrize_host(PLANNED_MACHINES)
def test_in_place_depthwise_block_fills_a_vector(host, monkeypatch):
    """A last channel block shorter than a vector would read past the end of the input."""
    monkeypatch.setattr(machine, "HOST", host)
    axes, lanes = shapes.resolve_axes((6, 7), 3, 1, "same"), host.count_lanes(F32.itemsize)
    for channels in range(lanes, 5 * lanes):
        x, weight = (
            allocate_dense((1, channels, 6, 7), True, F32),
            np.empty((channels, 1, 3, 3), F32),
        )
        options = list_options_by_kind("forward", x, weight, x, axes, channels)["depthwise"]
        last_block_sizes = [
            channels % option.channel_block or option.channel_block
            for option in options
            if option.tile.in_place
        ]
        assert min(last_block_sizes) >= lanes, channels


@parametrize_host(RUNNABLE_MACHINES)
def test_results_match_single_core(host, rng, monkeypatch):
    volume = rng.standard_normal((40, 50, 60), F32)

    def compute_outputs(target):
        monkeypatch.setattr(machine, "HOST", target)
        outputs = [run_conv(form, layer) for form in FORMS for layer in LAYERS[4:8]]
        return outputs + [function(volume) for function in VOLUME_FILTERS.values()]

    for actual, expected in zip(compute_outputs(host), compute_outputs(ONE_CORE), strict=True):
        assert np.abs(actual - expected).max() <= 2e-5 * np.abs(expected).max()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_conv_has_enough_tasks_for_16_cores(layer, form, task_counts):
    run_conv(form, layer)
    # Load balancing needs two tasks per core, which would cost deep layers too much.
    assert task_counts[0 if form == "weight" else -1] >= (16 if layer[0] >= 128 else 32)


@pytest.mark.parametrize("groups", [8, 16, 32])
@pytest.mark.parametrize("channels_last", [False, True])
def test_norm_has_two_tasks_per_core(groups, channels_last, task_counts):
    x = allocate_dense((1, 32, 32, 32, 32), channels_last, F32)
    x.fill(1)
    primitives.normalize(x, None, None, x, (None,) * 3, Statistics(groups, False, False), 1e-5)
    assert min(task_counts) >= 32


@pytest.mark.parametrize("shape", [(96, 96, 96), (24, 512, 512)], ids=str)
@pytest.mark.parametrize("name", VOLUME_FILTERS)
def test_volume_filter_has_enough_tasks_for_16_cores(name, shape, rng, task_counts):
    VOLUME_FILTERS[name](rng.standard_normal(shape, F32))
    assert min(task_counts) >= 16
