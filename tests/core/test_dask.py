import os
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from core.operations import assert_close, assert_same
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st

import voxwin
import voxwin.dask
from voxwin import primitives, shapes

pytestmark = pytest.mark.filterwarnings("error::FutureWarning")


@pytest.fixture(autouse=True, scope="module")
def synchronous():
    with dask.config.set(scheduler="synchronous"):
        yield


@st.composite
def cases(draw):
    """An unevenly chunked array, its NumPy data, a valid window, and keyword arguments."""
    rank, channels_last = draw(st.integers(1, 3)), draw(st.booleans())

    def draw_per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    window, dilation = draw_per_axis(1, 4), draw_per_axis(1, 2)
    sizes = [
        (k - 1) * d + n for k, d, n in zip(window, dilation, draw_per_axis(1, 12), strict=True)
    ]
    x = np.random.default_rng(0).normal(size=shapes.join_shape(2, 2, sizes, channels_last))
    cuts = [draw(st.lists(st.integers(0, n), max_size=2 if n > 2 else 1)) for n in x.shape]
    chunks = [
        tuple(np.diff([0, *sorted(c), n]).tolist()) for c, n in zip(cuts, x.shape, strict=True)
    ]
    pairs = tuple(zip(draw_per_axis(0, 9), draw_per_axis(0, 9), strict=True))
    padding = draw(st.just(pairs) | st.sampled_from(shapes.PADDINGS))
    options = {"stride": draw_per_axis(1, 5), "padding": padding, "dilation": dilation}
    return da.from_array(x, tuple(chunks)), x, window, options | {"channels_last": channels_last}


def compute_checked(lazy):
    """Compute ``lazy``, and check its blocks against the declared chunks and dtype."""
    (blocks,) = dask.compute(lazy.to_delayed().tolist())
    out = np.block(blocks)
    for block_index in np.ndindex(lazy.numblocks):
        block = blocks
        for i in block_index:
            block = block[i]
        assert block.shape == tuple(
            sizes[i] for sizes, i in zip(lazy.chunks, block_index, strict=True)
        )
    assert out.dtype == lazy.dtype
    return out


fuzz_settings = settings(max_examples=40)
roundings = st.sampled_from(shapes.ROUNDINGS)


@fuzz_settings
@given(cases(), roundings, st.sampled_from(["max_pool", "min_pool", "median_pool"]), st.booleans())
def test_selection_is_exact(case, rounding, name, return_indices):
    lazy, x, window, options = case
    options |= {"rounding": rounding, "return_indices": return_indices}
    actual = getattr(voxwin.dask, name)(lazy.round(), window, **options)
    expected = getattr(voxwin, name)(x.round(), window, **options)
    if return_indices:
        assert_same(compute_checked(actual[1]), expected[1])
        actual, expected = actual[0], expected[0]
    assert_same(compute_checked(actual), expected)


@fuzz_settings
@given(cases(), roundings, st.booleans(), st.none() | st.just(3))
def test_avg_pool_matches_eager(case, rounding, include, divisor):
    lazy, x, window, options = case
    options |= {"rounding": rounding, "count_include_pad": include, "divisor_override": divisor}
    expected = voxwin.avg_pool(x, window, **options)
    assert_close(compute_checked(voxwin.dask.avg_pool(lazy, window, **options)), expected, 1e-12)


@settings(max_examples=80)
@given(
    cases(),
    roundings,
    st.sampled_from(["max", "median", "mode", "avg"]),
    st.sampled_from([None, *shapes.BORDERS]),
    st.booleans(),
    st.booleans(),
)
def test_pools_with_borders_and_masks_match_eager(case, rounding, kind, border, skip_nan, masked):
    lazy, x, window, options = case
    options |= {"rounding": rounding, "border": border, "skip_nan": skip_nan}
    x = x.astype(int) if kind == "mode" else np.where(x > 1, np.nan, x.round())
    x = np.ma.masked_equal(x, 0) if masked else x
    options |= {} if kind == "avg" else {"return_indices": True}
    lazy = getattr(voxwin.dask, f"{kind}_pool")(da.from_array(x, lazy.chunks), window, **options)
    results = dask.compute(lazy)[0], getattr(voxwin, f"{kind}_pool")(x, window, **options)
    for actual, expected in [results] if kind == "avg" else zip(*results, strict=True):
        assert type(actual) is type(expected)
        assert_same(np.ma.getmaskarray(actual), np.ma.getmaskarray(expected))
        assert_same(np.ma.filled(actual, 0), np.ma.filled(expected, 0))


@fuzz_settings
@given(cases(), st.sampled_from(shapes.BORDERS), st.integers(1, 2))
def test_conv_matches_eager(case, border, groups):
    lazy, x, window, options = case
    weight = np.random.default_rng(1).normal(size=(4, 2 // groups, *window))
    options |= {"bias": np.arange(4), "border": border, "groups": groups}
    expected = voxwin.conv(x, weight, **options)
    assert_close(compute_checked(voxwin.dask.conv(lazy, weight, **options)), expected, 1e-12)


@fuzz_settings
@given(cases(), st.booleans())
def test_conv_transpose_matches_eager(case, extra):
    lazy, x, window, options = case
    weight = np.random.default_rng(1).normal(size=(2, 3, *window))
    options |= {
        "bias": np.arange(3),
        "output_padding": [extra * (s - 1) for s in options["stride"]],
    }
    try:
        expected = voxwin.conv_transpose(x, weight, **options)
    except ValueError:
        with pytest.raises(ValueError, match="leave no output"):
            voxwin.dask.conv_transpose(lazy, weight, **options)
    else:
        assert_close(
            compute_checked(voxwin.dask.conv_transpose(lazy, weight, **options)), expected, 1e-12
        )


def test_pools_accept_unbatched_integer_volumes(rng):
    x = rng.integers(0, 256, (9, 10, 11), np.uint8)
    lazy, window = da.from_array(x, 4), (3, 3, 3)
    assert_same(
        compute_checked(voxwin.dask.max_pool(lazy, window, 1)), voxwin.max_pool(x, window, 1)
    )
    assert_close(
        compute_checked(voxwin.dask.lp_pool(lazy, 2, window)), voxwin.lp_pool(x, 2, window)
    )


def test_max_pool_allows_all_windows_in_padding():
    out = voxwin.dask.max_pool(da.ones(2, chunks=1), (1,), 5, [(3, 0)])
    assert compute_checked(out).tolist() == [-np.inf]


def test_conv_accepts_empty_chunks():
    x = da.ones((1, 1, 1), chunks=(1, 1, (0, 1, 0)))
    out = voxwin.dask.conv(x, np.ones((1, 1, 1)), None, 1, 2, border="wrap")
    assert compute_checked(out).ravel().tolist() == [1] * 5


@pytest.mark.parametrize("shape", [(0, 2, 9), (2, 2, 0)])
def test_pools_accept_empty_arrays(shape):
    out = voxwin.dask.avg_pool(da.ones(shape, chunks=2), 2, 1, 1)
    assert_same(compute_checked(out), voxwin.avg_pool(np.ones(shape), 2, 1, 1))
    out = voxwin.dask.max_pool(da.ones(shape, chunks=2), 2, 4, 1)
    assert_same(compute_checked(out), voxwin.max_pool(np.ones(shape), 2, 4, 1))


def test_max_pool_is_lazy_and_reads_only_required_chunks():
    loaded_blocks = []

    def load_block(block_id):
        loaded_blocks.append(block_id[0])
        return np.ones(10)

    x = da.map_blocks(load_block, chunks=((10,) * 6,), meta=np.empty(0))
    out = voxwin.dask.max_pool(x, (3,), 1, 1)
    assert (loaded_blocks, out.chunks) == ([], x.chunks)
    out.blocks[2].compute()
    assert sorted(loaded_blocks) == [1, 2, 3]


def test_conv_snapshots_weight_at_call_time():
    x, weight = da.ones((1, 1, 4), chunks=2), np.ones((1, 1, 1))
    first = voxwin.dask.conv(x, weight)
    weight *= 2
    assert (voxwin.dask.conv(x, weight) - first).compute().ravel().tolist() == [1] * 4


def test_threads_are_divided_among_blocks(monkeypatch):
    counts = []
    monkeypatch.setattr(primitives, "average", lambda *args: counts.append(args[5].threads))
    monkeypatch.setattr("voxwin.runtime.threads.get_num_threads", lambda: 4)
    for chunk in 16, 8, 2:
        voxwin.dask.avg_pool(da.ones(16, chunks=chunk), (2,)).compute()
    assert counts == [4] + [2] * 2 + [1] * 8


def test_invalid_calls_raise_before_compute():
    x = da.ones((1, 1, 8), chunks=4)
    with pytest.raises(ValueError, match="x has unknown sizes"):
        voxwin.dask.max_pool(x[x > 0], (2,))
    with pytest.raises(ValueError, match="window on axis 0 spans 9"):
        voxwin.dask.max_pool(x, 9)
    with pytest.raises(TypeError, match="x must be"):
        voxwin.dask.avg_pool(x * 1j, 2)
    with pytest.raises(ValueError, match="method"):
        voxwin.dask.conv(x, np.ones((1, 1, 2)), method="fft")


def test_results_match_on_distributed_cluster(rng):
    x = rng.standard_normal((1, 4, 20, 21, 22), np.float32)
    weight = rng.standard_normal((5, 4, 3, 3, 3), np.float32)
    lazy = da.from_array(x, (1, 3, (7, 1, 12), 11, (20, 2)))
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    local |= {"scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
    ):
        pooled = client.compute(voxwin.dask.max_pool(lazy, 3, 2, "same"), sync=True)
        convolved = client.compute(voxwin.dask.conv(lazy, weight, None, 1, 1), sync=True)
        assert list(client.run(voxwin.get_num_threads).values()) == [1, 1]
    assert_same(pooled, voxwin.max_pool(x, 3, 2, "same"))
    assert_close(convolved, voxwin.conv(x, weight, None, 1, 1))


@pytest.mark.parametrize("border", shapes.BORDERS)
def test_conv_with_huge_padding_builds_small_graph(rng, border):
    x, weight = rng.normal(size=(1, 1, 8)), rng.normal(size=(1, 1, 3))
    lazy = da.from_array(x, 3)
    assert len(voxwin.dask.conv(lazy, weight, None, 1, 10**8, border=border).dask) < 100
    call = weight, None, 10**7 + 1, 10**8
    expected = voxwin.conv(x, *call, border=border)
    assert_close(compute_checked(voxwin.dask.conv(lazy, *call, border=border)), expected, 1e-12)


@pytest.mark.parametrize(
    ("sizes", "padding"), [((64, 48), "causal"), ((64, 48), [(2, 0), 1]), ((4096,), 0)]
)
def test_chunked_conv_stays_causal(rng, sizes, padding):
    x = rng.standard_normal((1, 64, *sizes), np.float32)
    weight = rng.standard_normal((64, 64, *[3] * len(sizes)), np.float32)
    cut, modified = sizes[0] * 3 // 4 + 1, x.copy()
    modified[:, :, cut:] *= 3
    first, second = (
        voxwin.dask.conv(da.from_array(a, {2: sizes[0] // 2}), weight, None, 1, padding).compute()
        for a in (x, modified)
    )
    unaffected_count = cut if padding else cut - 2
    assert_same(first[:, :, :unaffected_count], second[:, :, :unaffected_count])


def test_results_match_with_query_planning():
    script = """
import dask.array as da, numpy as np, voxwin, voxwin.dask
x = np.random.default_rng(0).normal(size=(2, 2, 11, 9))
lazy, weight = da.from_array(x, (1, 1, 4, 5)), x[..., :3, :3]
calls = [("conv", (weight, x[0, 0, 0, :2], 1, 4), {"border": b}) for b in voxwin.shapes.BORDERS]
calls += [("conv_transpose", (weight, None, 2), {}), ("avg_pool", (3, 2, 1), {})]
for name, args, options in calls:
    out = getattr(voxwin.dask, name)(lazy, *args, **options)
    expected = getattr(voxwin, name)(x, *args, **options)
    np.testing.assert_allclose((out + 0).compute(), expected, atol=1e-12)
    np.testing.assert_allclose(out[1:, 1:, 3:-2].compute(), expected[1:, 1:, 3:-2], atol=1e-12)
pooled = da.compute(*voxwin.dask.max_pool(lazy, 3, 2, 1, return_indices=True))
np.testing.assert_array_equal(pooled, voxwin.max_pool(x, 3, 2, 1, return_indices=True))
assert voxwin.dask.max_pool(lazy[:0], 2).compute().shape == (0, 2, 5, 4)
"""
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    probe, process = (
        subprocess.run([sys.executable, "-c", text], env=environment, capture_output=True)
        for text in ("import dask.array", script)
    )
    if probe.returncode:
        pytest.skip("this release of Dask cannot import its own arrays with query planning")
    assert not process.returncode, process.stderr.decode()
