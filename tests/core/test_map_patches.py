import itertools
import tracemalloc

import dask.array as da
import ml_dtypes
import nibabel
import numpy as np
import pytest
import threadpoolctl
import zarr
from core.operations import assert_close, assert_same, to_channels_last

import voxwin
import voxwin.dask


def subtract_mean(patches):
    """Gives an element a different value in each patch, so the result depends on the blend."""
    return patches - patches.mean(axis=tuple(range(1, patches.ndim)), keepdims=True)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize(
    ("shape", "window", "stride"),
    [
        ((2, 2, 31), (8,), (1,)),
        ((2, 3, 17, 12), (6, 4), (4, 4)),
        ((1, 2, 9, 5, 14), (4, 5, 6), (3, 2, 2)),
        ((1, 25, 13, 37, 45), (6, 20, 33), (4, 7, 5)),
        ((1, 1100, 21), (9,), (4,)),
        ((1, 1, 30001), (9000,), (2900,)),
    ],
)
def test_blend_matches_the_weighted_mean_of_all_patches(
    rng, shape, window, stride, batch_size, weighted
):
    x, weights = rng.normal(size=shape), rng.random(window) if weighted else np.ones(window)
    sums, weight_sums = np.zeros(shape), np.zeros(shape[2:])
    starts = [
        {*range(0, n - k, s), n - k} for n, k, s in zip(shape[2:], window, stride, strict=True)
    ]
    for corner in itertools.product(*starts):
        index = (..., *[slice(i, i + k) for i, k in zip(corner, window, strict=True)])
        sums[index] += subtract_mean(x[index]) * weights
        weight_sums[index] += weights
    options = {"batch_size": batch_size, "weights": weights if weighted else None}
    assert_close(
        voxwin.map_patches(subtract_mean, x, window, stride, **options), sums / weight_sums, 1e-12
    )
    out = voxwin.map_patches(
        subtract_mean, to_channels_last(x), window, stride, **options, channels_last=True
    )
    assert_close(out, to_channels_last(sums / weight_sums), 1e-12)


@pytest.mark.parametrize("weights", [None, "gaussian", "hann"])
@pytest.mark.parametrize("shape", [(1,), (50,), (3, 21), (17, 8, 9)])
def test_identity_fn_reproduces_an_unbatched_array_of_any_size(rng, shape, weights):
    x = rng.standard_normal(shape, np.float32)
    out = voxwin.map_patches(lambda patches: patches, x, (8,) * len(shape), weights=weights)
    assert out.dtype == np.float32
    assert_close(out, x, 1e-6)


@pytest.mark.parametrize("channels_last", [False, True])
def test_fn_may_change_the_channels(rng, channels_last):
    x, axis = rng.normal(size=(2, 9, 10, 11)), -1 if channels_last else 1
    options = {"channels_last": channels_last, "weights": "hann"}
    out = voxwin.map_patches(lambda p: p.sum(axis, keepdims=True), x, 4, **options)
    assert_close(out, x.sum(axis, keepdims=True), 1e-12)
    out = voxwin.map_patches(lambda p: np.stack([p, -p], axis), x[0], (4, 4, 4), **options)
    assert_close(out, np.stack([x[0], -x[0]], -1 if channels_last else 0), 1e-12)


@pytest.mark.parametrize("border", voxwin.shapes.BORDERS)
def test_a_short_axis_is_padded_with_the_border(rng, border):
    x, batches = rng.normal(size=(1, 2, 3, 4)), []
    voxwin.map_patches(lambda p: batches.append(p) or p, x, (10, 4), border=border)
    pads = (0, 0), (0, 0), (0, 7), (0, 0)
    assert_same(batches[0], np.pad(x, pads, "constant" if border == "zeros" else border))


def test_batches_keep_the_dtype_and_sums_do_not_wrap():
    x, batches = np.full((1, 1, 24), 255, np.uint8), []
    out = voxwin.map_patches(lambda p: batches.append(p) or p, x, 8, batch_size=2)
    assert [(len(batch), batch.dtype) for batch in batches] == [(n, np.uint8) for n in (2, 2, 1)]
    assert_same(out, x.astype(np.float32))


def test_fn_may_overwrite_its_batch():
    x = np.ones((1, 1, 24))
    out = voxwin.map_patches(lambda p: np.negative(p, out=p), x, 8)
    assert (x == 1).all()
    assert (out == -1).all()


@pytest.mark.parametrize("weights", [None, "gaussian"])
def test_memory_mapped_volumes_need_no_large_temporary(rng, tmp_path, weights):
    shape = (128, 130, 132)
    np.save(tmp_path / "x.npy", rng.integers(0, 100, shape).astype(">u2"))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, shape)
    out[...] = np.nan
    voxwin.map_patches(abs, x[:1, :1, :1], (1, 1, 1))  # imports tqdm
    tracemalloc.start()
    result = voxwin.map_patches(np.square, x, (16, 16, 16), 12, weights=weights, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result is out
    assert peak < out.nbytes / 8
    assert_close(np.load(tmp_path / "out.npy"), np.square(x))


def test_out_mapping_the_input_file_is_rejected(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(20))
    x, out = (np.load(tmp_path / "x.npy", mmap_mode=mode) for mode in ("r", "r+"))
    with pytest.raises(ValueError, match="out must not share memory or a file with x"):
        voxwin.map_patches(abs, x, (4,), out=out)
    assert x.all()


def test_reads_a_zarr_array_by_slices(rng, monkeypatch):
    x = rng.normal(size=(20, 21))
    stored = zarr.array(x, chunks=(8, 8))
    monkeypatch.setattr(
        zarr.Array, "__array__", lambda *_, **__: pytest.fail("the whole array was read")
    )
    assert_close(voxwin.map_patches(np.negative, stored, (10, 10)), -x, 1e-12)


def test_progress_bar_is_shown_only_if_enabled(capsys):
    voxwin.map_patches(abs, np.ones(24), (8,))
    assert capsys.readouterr().err == ""
    voxwin.map_patches(abs, np.ones(24), (8,), progress=True)
    assert "5/5" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize(
    ("stored", "slope", "intercept"), [(np.uint16, 1, -1024), (np.uint8, 1 / 256, 0)]
)
def test_nifti_slope_and_intercept_are_applied(tmp_path, suffix, stored, slope, intercept):
    image = nibabel.Nifti1Image(np.full((9, 10, 3), 24, stored), np.eye(4))
    image.header.set_slope_inter(slope, intercept)
    nibabel.save(image, tmp_path / f"scan{suffix}")
    proxy = nibabel.load(tmp_path / f"scan{suffix}").dataobj
    expected = np.full(proxy.shape, 24.0 * slope + intercept)
    for x in proxy, da.from_array(proxy, 5):
        assert_same(voxwin.map_patches(lambda patches: patches, x, (4, 4, 4)), expected)
    lazy = voxwin.dask.max_pool(proxy, (1, 1, 1))
    assert lazy.dtype == expected.dtype
    assert_same(lazy.compute(), expected)
    assert_same(voxwin.dask.avg_pool(da.from_array(proxy, 5), (1, 1, 1)).compute(), expected)


def test_slices_may_differ_in_dtype():
    class Mixed:
        shape, dtype = (4,), np.dtype(np.uint8)

        def __getitem__(self, index):
            return np.array([1, 2, -0.5, 3.5][index[0]])

    assert voxwin.map_patches(lambda p: p, Mixed(), (2,), 2).tolist() == [1, 2, -0.5, 3.5]


def test_fn_may_retain_its_batches():
    x, batches = np.arange(8.0), []
    voxwin.map_patches(lambda p: batches.append(p) or p, x, (2,), 2, batch_size=1, weights="hann")
    assert_same(np.concatenate(batches).ravel(), x)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "dtype",
    [*"?bBhHiIqQefdgFD", ">f4", ">c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn],
)
def test_results_may_have_any_dtype_and_strides(rng, dtype, channels_last):
    x = rng.integers(0, 9, (2, 3, 11, 19)).astype(np.float32)
    x = x * (1 + 1j) if np.dtype(dtype).kind == "c" else x
    expected = x.astype(dtype).astype(np.promote_types(dtype, np.float32))
    for arrange in (
        np.ascontiguousarray,
        np.asfortranarray,
        lambda p: p[..., ::-1].copy()[..., ::-1],
    ):
        out = voxwin.map_patches(
            lambda p, arrange=arrange: arrange(p.astype(dtype)), x, 6, channels_last=channels_last
        )
        assert out.dtype == expected.dtype
        assert np.array_equal(out, expected)


@pytest.mark.parametrize("dtype", ["f4", "f8", ">f4", "c8", ">c16"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (4, 3, 2, 1, 0), (0, 2, 3, 4, 1)])
@pytest.mark.parametrize("step", [1, -2])
def test_out_may_have_any_dtype_and_strides(rng, dtype, order, step):
    x = rng.normal(size=(2, 3, 20, 9, 21))
    buffer = np.full((*np.take(x.shape, order)[:-1], x.shape[order[-1]] * abs(step)), np.nan, dtype)
    out = buffer[..., ::step].transpose(np.argsort(order))
    assert voxwin.map_patches(subtract_mean, x, 8, weights="hann", out=out) is out
    np.testing.assert_allclose(
        out, voxwin.map_patches(subtract_mean, x, 8, weights="hann"), atol=1e-5
    )
    assert np.isnan(buffer).sum() == buffer.size - x.size


def test_nan_affects_only_its_own_element():
    x = np.ones((1, 2, 20, 40), np.float32)
    x[0, 1, 7, 17], x[0, 0, 3, 39] = np.nan, np.inf
    np.testing.assert_array_equal(voxwin.map_patches(np.copy, x, 8), x)


def test_result_is_bitwise_equal_across_thread_counts_and_batch_sizes(rng):
    x, results = rng.standard_normal((1, 5, 40, 41, 42), np.float32), []
    for threads, batch_size in (1, 1), (3, 5):
        with threadpoolctl.threadpool_limits(threads):
            options = {"weights": "gaussian", "batch_size": batch_size}
            results.append(voxwin.map_patches(np.square, x, 24, **options))
    assert_same(*results)


@pytest.mark.parametrize("shape", [(0, 2, 9), (1, 0, 9), (1, 2, 0)])
def test_empty_input_gives_an_empty_output(shape):
    assert voxwin.map_patches(np.copy, np.ones(shape), 4).shape == shape
