"""Fused networks match unfused ones, with few passes and a small arena."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from fuzz_networks import NetworkBuilder, generate_network

from voxwin import graph, ops, shapes
from voxwin.graph import memory
from voxwin.runtime.allocator import release_memory


def assert_matches_unfused(builder, results, schedule=None, tolerance=1e-4):
    for actual, expected in zip(
        builder.compute_fused(results, schedule), builder.compute_unfused(results), strict=True
    ):
        finite = expected[np.isfinite(expected)]
        atol = (1e-10 if actual.itemsize == 8 else tolerance) * abs(finite).max(initial=1e-2)
        np.testing.assert_allclose(actual.astype(np.float64), expected, 0, atol)


def list_extra_passes(builder, *results):
    """Check the results, and return the labels of the steps that are not convolutions."""
    schedule = graph.Schedule(builder.net, results)
    assert_matches_unfused(builder, results, schedule)
    return [str(step).split("(")[0] for step in schedule.steps if not str(step).startswith("conv")]


@pytest.mark.parametrize("seed", range(300))
def test_random_network_matches_unfused_result(seed):
    builder, results = generate_network(seed)
    before = [array.copy() for array in builder.arrays]
    assert_matches_unfused(builder, results)
    assert all(map(np.array_equal, before, builder.arrays, strict=True))


@pytest.mark.parametrize("seed", range(300, 360))
def test_schedule_propagates_nan_like_unfused_network(seed):
    builder, results = generate_network(seed)
    builder.arrays[0][tuple(builder.rng.integers(builder.arrays[0].shape))] = np.nan
    assert_matches_unfused(builder, results)


def build_unet(builder, size=8):
    def add_block(x, channels, stride=1):
        return builder.net.activate(
            builder.norm(builder.conv(x, channels, 3, stride)), "leaky_relu", 0.01
        )

    skip = add_block(add_block(builder.add_random_input(1, 1, size, size, size), 16), 16)
    up = builder.conv_transpose(add_block(add_block(skip, 32, 2), 32), 16)
    return builder.conv(add_block(add_block(builder.net.concatenate([up, skip]), 16), 16), 2, 1)


def test_unet_fuses_into_convolutions_with_arena_of_three_tensors():
    builder = NetworkBuilder()
    y = build_unet(builder)
    assert list_extra_passes(builder, y) == []
    assert graph.Schedule(builder.net, [y]).arena_bytes < 3.1 * 16 * 8**3 * 4


def test_residual_block_with_batch_norm_fuses_into_convolutions():
    builder = NetworkBuilder()
    x = builder.add_random_input(2, 8, 9, 7)
    for stride in 1, 2, 1:
        y = builder.norm(
            builder.conv(
                builder.relu(builder.norm(builder.conv(x, 8, 3, stride), precomputed=True))
            ),
            precomputed=True,
        )
        x = builder.relu(
            builder.add(
                y, x if stride == 1 else builder.norm(builder.conv(x, 8, 1, 2), precomputed=True)
            )
        )
    assert list_extra_passes(builder, x) == []


def test_add_after_instance_norm_is_one_inplace_pass():
    builder = NetworkBuilder()
    x = builder.conv(builder.add_random_input(1, 2, 9, 7), 8)
    y = builder.conv(builder.relu(builder.add(builder.norm(builder.conv(x)), x)))
    assert list_extra_passes(builder, y) == ["copy"]
    assert "in place; the sum follows a norm" in str(graph.Schedule(builder.net, [y]))


def test_group_norm_statistics_fuse_into_preceding_store():
    builder = NetworkBuilder()
    x = builder.conv(builder.add_random_input(2, 1, 5, 6, 7), 8)
    for _ in range(2):
        x = builder.add(
            builder.conv(
                builder.relu(builder.norm(builder.conv(builder.relu(builder.norm(x, 2))), 2))
            ),
            x,
        )
    assert list_extra_passes(builder, x) == []


def test_max_pool_is_hoisted_above_norm_with_scales_of_either_sign():
    builder = NetworkBuilder()
    x = builder.relu(builder.norm(builder.conv(builder.add_random_input(2, 1, 9, 8), 16)))
    assert list_extra_passes(builder, builder.conv(builder.pool(x))) == ["max_pool 2x2 stride 2x2"]


def test_dense_block_concatenates_without_copies():
    builder = NetworkBuilder()
    x = builder.conv(builder.add_random_input(2, 1, 6, 5), 8)
    for _ in range(5):
        x = builder.net.concatenate(
            [x, builder.conv(builder.relu(builder.norm(x, precomputed=True)), 4)]
        )
    y = builder.pool(x, "avg")
    assert list_extra_passes(builder, y) == ["avg_pool 2x2 stride 2x2"]
    assert max(len(getattr(s, "segments", ())) for s in graph.Schedule(builder.net, [y]).steps) == 2


@pytest.mark.parametrize("border", shapes.BORDERS)
def test_pad_upsample_and_concatenate_fuse_into_load(border):
    builder = NetworkBuilder()
    skip = builder.relu(builder.norm(builder.conv(builder.add_random_input(1, 3, 6, 8))))
    concatenated = builder.net.concatenate(
        [builder.resample(builder.conv(skip, 5, 3, 2), (6, 8)), skip]
    )
    assert (
        list_extra_passes(
            builder,
            builder.conv(builder.net.pad(concatenated, [(2, 0), (1, 1)], border), 2, 3, 1, 0),
        )
        == []
    )


def test_fused_leading_pad_does_not_make_conv_causal():
    builder = NetworkBuilder()
    y = builder.conv(
        builder.net.pad(builder.add_random_input(1, 2, 4, 5), [(2, 0), (1, 1)]), 2, 3, 1, 0
    )
    assert list_extra_passes(builder, y) == [] and not shapes.is_causal(y.params.axes)


def test_per_channel_gate_fuses_into_next_load():
    builder = NetworkBuilder()
    x = builder.relu(builder.conv(builder.add_random_input(2, 3, 4, 4), 8))
    gate = builder.net.activate(builder.conv(builder.pool(x, "avg", 4, 4), 8, 1), "sigmoid")
    assert list_extra_passes(builder, builder.conv(builder.net.combine("multiply", gate, x))) == [
        "avg_pool 4x4 stride 4x4"
    ]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_schedule_matches_unfused_result_in_16_bit_floats(dtype):
    builder = NetworkBuilder(dtype=dtype)
    y = build_unet(builder)
    assert_matches_unfused(
        builder,
        [y, builder.net.cast(builder.pool(y), np.float32)],
        tolerance=8 * float(ml_dtypes.finfo(dtype).eps),
    )


def test_fused_norm_is_accurate_with_large_mean():
    builder = NetworkBuilder()
    x = builder.add_random_input(1, 4, 20, 20, scale=0.1)
    builder.arrays[0] += 1000
    assert_matches_unfused(builder, [builder.conv(builder.norm(x, 2))], tolerance=1e-5)


def test_schedule_reads_updated_parameters():
    builder = NetworkBuilder()
    y = builder.norm(builder.conv(build_unet(builder)), precomputed=True)
    schedule = graph.Schedule(builder.net, [y])
    for _ in range(2):
        assert_matches_unfused(builder, [y], schedule)
        for array in builder.arrays:
            array *= builder.rng.uniform(0.5, 2, array.shape).astype(array.dtype)


def test_schedule_run_is_thread_safe():
    builder = NetworkBuilder()
    y = build_unet(builder, 12)
    schedule = graph.Schedule(builder.net, [y])

    def run_schedule(seed):
        x = np.random.default_rng(seed).random(builder.arrays[0].shape, np.float32)
        schedule.run([x, *builder.arrays[1:]], [out := np.empty(y.shape, y.dtype)])
        return out

    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(run_schedule, range(16)))
    assert all(map(np.array_equal, concurrent_results, map(run_schedule, range(16)), strict=True))


def test_schedules_share_one_arena_until_it_is_released():
    release_memory()
    calls = [(builder := NetworkBuilder(), build_unet(builder, size)) for size in (32, 24, 28, 20)]
    sizes = [graph.Schedule(b.net, [y]).arena_bytes for b, y in calls]
    first = memory.allocate_arena(sizes[0]).ctypes.data
    assert [memory.allocate_arena(size).ctypes.data for size in sizes] == [first] * 4
    assert sizes[0] <= release_memory() < 1.1 * sizes[0]
    assert memory.allocate_arena(sizes[1]).size == sizes[1]


def test_schedule_run_rejects_invalid_arrays():
    builder = NetworkBuilder()
    y = builder.conv(builder.add_random_input(1, 2, 5))
    run, (x, *rest) = graph.Schedule(builder.net, [y]).run, builder.arrays
    out = np.empty(y.shape, y.dtype)
    for inputs, outputs, error, message in [
        ([x], [out], ValueError, "takes 3 inputs"),
        ([x[..., 1:], *rest], [out], ValueError, "in0 must have shape"),
        ([x.astype(">f4"), *rest], [out], TypeError, "in0 must be float32"),
        ([np.ma.array(x), *rest], [out], TypeError, "plain NumPy array"),
        ([x, *rest], [out[:, :1]], ValueError, "out0 must have shape"),
        ([x, *rest], [np.broadcast_to(out, out.shape)], ValueError, "writable"),
        ([x, *rest], [out[..., ::-1]], ValueError, "dense"),
    ]:
        with pytest.raises(error, match=message):
            run(inputs, outputs)


def test_network_rejects_invalid_ops():
    builder = NetworkBuilder()
    net, x = builder.net, builder.add_random_input(1, 2, 5)
    conv = ops.Convolution.from_geometry(shapes.conv_info(x.shape, (4, 2, 3)))
    for build, message in [
        (lambda: net.add_input((0, 2, 5), np.float32), r"shape\[0\]"),
        (lambda: net.add_input((1, 2, 5), np.int32), "must be one of"),
        (
            lambda: net.apply("conv", conv, x, builder.add_random_input(4, 3, 3), None),
            "weight must have shape",
        ),
        (lambda: net.apply("conv", conv, x, net.add_input((4, 2, 3), float), None), "does not mix"),
        (lambda: net.apply("conv", conv._replace(channels_last=True), x, x, None), "views"),
        (lambda: net.apply("select", conv, x), "Selection params"),
        (lambda: net.activate(x, "leaky_relu", builder.add_random_input(3)), "slope"),
        (lambda: net.combine("add", x, builder.add_random_input(1, 3, 5)), "broadcast"),
        (lambda: net.concatenate([x, builder.add_random_input(1, 2, 4)]), "each part"),
        (lambda: net.pad(x, [(6, 0)], "wrap"), "padding=6 exceeds size=5"),
        (
            lambda: net.activate(NetworkBuilder().add_random_input(1, 2, 5), "relu"),
            "another network",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            build()


def test_graph_package_imports_no_framework():
    code = "import sys, voxwin.graph; assert not {'torch', 'tensorflow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
