import tracemalloc

import numpy as np
import pytest
import reference
from core.operations import assert_close, assert_same, to_channels_last

import voxwin
from voxwin import shapes

INF, NAN = np.inf, np.nan
SELECTIONS = {"max": voxwin.max_pool, "min": voxwin.min_pool, "median": voxwin.median_pool}

geometries = pytest.mark.parametrize(
    ("shape", "window", "stride", "padding", "dilation", "rounding"),
    [
        ((2, 3, 70), 4, 3, "causal", 2, "floor"),
        ((1, 2, 90), 21, 1, "same_lower", 1, "floor"),
        ((2, 17, 9, 20), (3, 2), (2, 3), ((1, 0), (0, 2)), 1, "ceil"),
        ((1, 2, 8, 19), 2, 4, 3, 1, "ceil_keep"),
        ((1, 3, 6, 9, 18), 3, 2, 1, (1, 2, 1), "round"),
    ],
)


@geometries
@pytest.mark.parametrize("kind", SELECTIONS)
def test_selection_pools_match_reference(
    rng, kind, shape, window, stride, padding, dilation, rounding
):
    x = rng.choice([-INF, 0, 1, 2, 3, INF, NAN], shape, p=[0.1, 0.2, 0.2, 0.2, 0.28, 0.01, 0.01])
    axes = shapes.resolve_axes(shape[2:], window, stride, padding, dilation, rounding)
    values, indices = reference.select(x, axes, kind)
    for to_layout, channels_last in (np.asarray, False), (to_channels_last, True):
        arguments = to_layout(x), window, stride, padding
        options = {"dilation": dilation, "rounding": rounding, "channels_last": channels_last}
        assert_same(SELECTIONS[kind](*arguments, **options), to_layout(values))
        outputs = SELECTIONS[kind](*arguments, **options, return_indices=True)
        assert_same(outputs[0], to_layout(values))
        assert_same(outputs[1], to_layout(indices))


@geometries
@pytest.mark.parametrize(("include_pad", "divisor"), [(False, None), (True, None), (False, 5)])
def test_avg_pool_matches_reference(
    rng, include_pad, divisor, shape, window, stride, padding, dilation, rounding
):
    x = rng.normal(size=shape)
    axes = shapes.resolve_axes(shape[2:], window, stride, padding, dilation, rounding)
    expected = reference.average(x, axes, include_pad, divisor)
    for to_layout, channels_last in (np.asarray, False), (to_channels_last, True):
        options = {"dilation": dilation, "rounding": rounding, "channels_last": channels_last}
        options |= {"count_include_pad": include_pad, "divisor_override": divisor}
        assert_close(
            voxwin.avg_pool(to_layout(x), window, stride, padding, **options),
            to_layout(expected),
            1e-12,
        )


@geometries
@pytest.mark.parametrize("p", [0.5, 1, 2, 3, INF])
@pytest.mark.parametrize("scale", [1, 1e30, 1e-30])
def test_lp_pool_is_accurate_at_any_scale(
    rng, p, scale, shape, window, stride, padding, dilation, rounding
):
    x = (rng.normal(size=shape) * scale).astype(np.float32)
    axes = shapes.resolve_axes(shape[2:], window, stride, padding, dilation, rounding)
    patches = reference.unfold(x.astype(np.float64), axes)
    expected = np.linalg.vector_norm(patches, ord=p, axis=tuple(range(2, len(shape))))
    options = {"dilation": dilation, "rounding": rounding, "channels_last": True}
    out = voxwin.lp_pool(to_channels_last(x), p, window, stride, padding, **options)
    np.testing.assert_allclose(out, to_channels_last(expected), rtol=1e-5)


def test_lp_pool_is_finite_when_only_the_sum_overflows():
    out = voxwin.lp_pool(np.full(16, 1e19, np.float32), 2, (16,))
    np.testing.assert_allclose(out, [4e19], rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "size"), [((2, 3, 37), 5), ((1, 2, 5, 19), (8, None)), ((2, 1, 7, 8, 9), (2, 3, 1))]
)
def test_adaptive_pools_match_reference(rng, shape, size):
    x, bins = rng.normal(size=shape), shapes.make_adaptive_axes(shape[2:], size)
    values, indices = voxwin.adaptive_max_pool(x, size, return_indices=True)
    assert_same(values, reference.select(x, bins, "max")[0])
    assert_same(indices, reference.select(x, bins, "max")[1])
    average = voxwin.adaptive_avg_pool(to_channels_last(x), size, channels_last=True)
    assert_close(average, to_channels_last(reference.average(x, bins)), 1e-12)


def test_global_pools_match_numpy(rng):
    x = rng.normal(size=(2, 3, 5, 6, 7))
    assert_same(voxwin.global_max_pool(x), x.max(axis=(2, 3, 4)))
    assert_same(voxwin.global_max_pool(x, keepdims=True), x.max(axis=(2, 3, 4), keepdims=True))
    assert_close(voxwin.global_avg_pool(x, channels_last=True), x.mean(axis=(1, 2, 3)), 1e-12)


@pytest.mark.parametrize("index_dtype", [np.int64, np.int32, np.uint8])
@pytest.mark.parametrize("channels_last", [False, True])
def test_max_unpool_restores_maxima(rng, channels_last, index_dtype):
    x = rng.normal(size=(2, 5, 5, 5, 5))
    options = {"channels_last": channels_last}
    values, indices = voxwin.max_pool(x, 3, 1, return_indices=True, **options)
    out = voxwin.max_unpool(values, indices.astype(index_dtype), 3, 1, **options)
    assert_same(out, np.where(np.isin(x, values), x, 0))


def test_max_unpool_accepts_output_size_and_skips_index_minus_one():
    assert voxwin.max_unpool([7, 8], [1, -1], (2,)).tolist() == [0, 7, 0, 0]
    assert voxwin.max_unpool([7, 8], [1, 2], (2,), output_size=5).tolist() == [0, 7, 8, 0, 0]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(20,), (9, 10), (5, 6, 7)])
@pytest.mark.parametrize(
    "pool",
    [*SELECTIONS.values(), voxwin.avg_pool, voxwin.adaptive_max_pool, voxwin.adaptive_avg_pool],
)
def test_pools_accept_unbatched_arrays(rng, pool, shape, channels_last):
    x, window = rng.normal(size=shape), (3,) * len(shape)
    assert_same(pool(x, window, channels_last=channels_last), pool(x[None, None], window)[0, 0])


def test_int_window_implies_batched_input():
    assert voxwin.max_pool(np.ones((4, 4, 4)), 2).shape == (4, 4, 2)
    assert voxwin.max_pool(np.ones((4, 4, 4)), (2, 2, 2)).shape == (2, 2, 2)


@pytest.mark.parametrize("copies", [1, 40])  # 40 fills the widest vectors
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("kind", "elements", "value", "index"),
    [
        ("max", [NAN, 3], NAN, 0),
        ("max", [NAN, 3, NAN, 4], NAN, 2),
        ("min", [3, NAN], NAN, 1),
        ("median", [1, NAN, 2], NAN, 1),
        ("max", [-INF, -INF], -INF, 0),
        ("min", [INF, INF], INF, 0),
        ("max", [1, 2, 2, 2], 2, 1),
        ("min", [2, 1, 1, 1], 1, 1),
        ("max", [0, 5e-6], 5e-6, 1),
        ("median", [4, 1, 3, 2], 2, 3),
    ],
)
def test_selection_handles_nan_infinity_and_ties(kind, elements, value, index, dtype, copies):
    x = np.tile(np.array(elements, dtype), copies)
    values, indices = SELECTIONS[kind](x, (len(elements),), return_indices=True)
    assert_same(values, np.full(copies, value, dtype))
    assert_same(indices, index + len(elements) * np.arange(copies))
    assert_same(SELECTIONS[kind](x, (len(elements),)), values)


def test_selection_ignores_padding():
    assert voxwin.max_pool([-3, -5], (3,), 1, 1).tolist() == [-3, -3]
    assert voxwin.min_pool([3, 5], (3,), 1, 1).tolist() == [3, 3]
    assert voxwin.median_pool([3, 9, 5], (3,), 1, 1).tolist() == [3, 5, 5]


@pytest.mark.parametrize(
    ("window", "stride", "dilation", "rounding", "values", "indices"),
    [
        (2, 3, 6, "ceil", [-INF], [-1]),
        (3, 6, 2, "ceil", [4], [3]),
        (3, 6, 2, "ceil_keep", [4, -INF], [3, -1]),
    ],
)
def test_window_entirely_in_padding_has_index_minus_one(
    window, stride, dilation, rounding, values, indices
):
    options = {"dilation": dilation, "rounding": rounding, "return_indices": True}
    out = voxwin.max_pool([1.0, 2.0, 3.0, 4.0], (window,), stride, 1, **options)
    assert [array.tolist() for array in out] == [values, indices]


def test_avg_pool_divisor_follows_count_include_pad():
    assert voxwin.avg_pool([10, 20], (3,), 2, "same").tolist() == [15]
    ones = np.ones((2, 2, 2))
    assert_same(voxwin.avg_pool(ones, (3, 3, 3), 1, 1), ones)
    assert_close(
        voxwin.avg_pool(ones, (3, 3, 3), 1, 1, count_include_pad=True), ones * 8 / 27, 1e-15
    )
    overhanging = voxwin.avg_pool(np.ones(4), (3,), 2, 1, rounding="ceil", count_include_pad=True)
    assert overhanging.tolist() == pytest.approx([2 / 3, 1, 1 / 2])


def test_pools_accept_float64_volume():
    x = np.arange(8.0).reshape(2, 2, 2)
    assert [a.item() for a in voxwin.max_pool(x, (2, 2, 2), return_indices=True)] == [7, 7]
    assert voxwin.avg_pool(x, (2, 2, 2)).item() == 3.5


@pytest.mark.parametrize("outlier", [NAN, INF, 1e30])
def test_avg_pool_outlier_affects_only_windows_that_cover_it(outlier):
    x = np.ones(400, np.float32)
    x[100] = outlier
    out = voxwin.avg_pool(x, (51,), 1)
    np.testing.assert_allclose(np.delete(out, range(50, 101)), 1, rtol=1e-6)
    np.testing.assert_allclose(out[50:101], outlier / 51, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize("p", [1, 2, 3, np.inf])
def test_lp_pool_makes_one_temporary(dtype, p):
    x = np.full((64, 128, 128), -2, dtype)
    voxwin.lp_pool(x, p, (4, 4, 4))  # warm-up call, which allocates the scratch
    tracemalloc.start()
    out = voxwin.lp_pool(x, p, (4, 4, 4))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.25 * 4 * x.size
    assert_close(out, np.full(out.shape, 2 * 64 ** (1 / p)))


def test_pools_with_border_return_source_indices():
    values, indices = voxwin.median_pool(
        [1, 8, 2, 6], (3,), 1, 1, border="edge", return_indices=True
    )
    assert (values.tolist(), indices.tolist()) == ([1, 2, 6, 6], [0, 2, 3, 3])
    values, indices = voxwin.max_pool([-1, -2, 5], (2,), 1, 1, border="zeros", return_indices=True)
    assert (values.tolist(), indices.tolist()) == ([0, -1, 5, 5], [-1, 0, 2, 2])


def test_mode_pool_breaks_ties_by_lowest_value():
    assert voxwin.mode_pool([9, 4, 9, 4, 7, 7, 1, 2, 3], (4,), rounding="ceil").tolist() == [
        4,
        7,
        3,
    ]
