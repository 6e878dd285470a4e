"""``map_patches`` with multiple results, scaled or cropped results, and on-disk outputs."""

import collections
import itertools
import tracemalloc

import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from core.operations import assert_close, assert_same, to_channels_last

import voxwin
from voxwin.tiling import slabs

Pair = collections.namedtuple("Pair", "plain negated")
X = np.random.default_rng(0).normal(size=(2, 2, 22, 27))


def compute_cumsum(patches):
    """Gives an element a different value in each patch, so the result depends on the blend."""
    return patches.cumsum(-1).cumsum(-2)


def pad_spatial(x, pads, border):
    return np.pad(x, [(0, 0), (0, 0), *pads], "constant" if border == "zeros" else border)


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: (a, b),
        lambda a, b: [a, b],
        Pair,
        lambda a, b: collections.OrderedDict(b=b, a=a),
        lambda a, b: {"a": a, "more": [(b,), {0: a}]},
    ],
)
def test_output_has_the_structure_of_fn_results(build):
    def fn(patches):
        return build(patches, -patches[:, :1].astype(np.float32))

    x = np.arange(1.0, 41).reshape(1, 2, 20)
    assert repr(voxwin.map_patches(fn, x, 8)) == repr(fn(x))


def test_out_may_be_a_nested_structure():
    out = {"b": [zarr.zeros(X.shape)], "a": np.empty(X.shape)}
    assert voxwin.map_patches(lambda p: {"a": p, "b": (-p,)}, X, 8, out=out) is out
    assert_close(out["a"], X, 1e-12)
    assert_close(out["b"][0][...], -X, 1e-12)


@pytest.mark.parametrize("border", voxwin.shapes.BORDERS)
@pytest.mark.parametrize(
    ("taps", "crop"), [((5, 5), 2), ((1, 7), (0, 3)), ((4, 9), ((1, 2), (8, 0)))]
)
@pytest.mark.parametrize("shape", [(22, 27), (2, 3)])
def test_crop_makes_a_valid_convolution_cover_the_whole_input(rng, shape, taps, crop, border):
    x, weight = X[..., : shape[0], : shape[1]], rng.normal(size=(3, 2, *taps))
    pads = [np.broadcast_to(ends, 2) for ends in ([crop] * 2 if crop == 2 else crop)]
    expected = voxwin.conv(pad_spatial(x, pads, border), weight)
    options = {"crop": crop, "border": border, "weights": "hann"}
    for source in x, zarr.array(x):
        out = voxwin.map_patches(lambda p: voxwin.conv(p, weight), source, 20, **options)
        assert_close(out, expected, 1e-12)
    out = voxwin.map_patches(
        lambda p: to_channels_last(voxwin.conv(np.moveaxis(p, -1, 1), weight)),
        to_channels_last(x),
        12,
        **options,
        channels_last=True,
    )
    assert_close(out, to_channels_last(expected), 1e-12)


@pytest.mark.parametrize("border", ["zeros", "edge", "wrap"])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_results_may_have_different_scales(border, batch_size):
    def fn(p):
        thirds = voxwin.avg_pool(p.repeat(2, 3), (1, 3))
        return p, p.repeat(3, 2), voxwin.avg_pool(p, 2), voxwin.avg_pool(p, (4, 1)), thirds

    outs = voxwin.map_patches(fn, X, 12, crop=0, border=border, batch_size=batch_size)
    sizes = [(22, 27), (66, 27), (11, 14), (6, 27), (22, 18)]
    for out, expected, size in zip(
        outs, fn(pad_spatial(X, [(0, 2), (0, 3)], border)), sizes, strict=True
    ):
        assert_close(out, expected[..., : size[0], : size[1]], 1e-12)


def test_a_multiple_of_the_window_needs_no_crop():
    out = voxwin.map_patches(lambda p: p.repeat(2, 1), X[0, 0], (8, 8), weights="gaussian")
    assert_close(out, X[0, 0].repeat(2, 0), 1e-12)


def test_weights_are_cropped_and_scaled_with_the_results(rng):
    x, weights = rng.normal(size=12), rng.random(8)
    padded_x, sums, weight_sums = np.pad(x, 2), np.zeros(24), np.zeros(24)
    for start in range(0, 9, 2):
        scaled_weights = weights[2:6].repeat(2)
        sums[2 * start :][:8] += padded_x[start:][:8].cumsum()[2:6].repeat(2) * scaled_weights
        weight_sums[2 * start :][:8] += scaled_weights
    out = voxwin.map_patches(
        lambda p: p.cumsum(1)[:, 2:6].repeat(2, 1), x, (8,), crop=2, weights=weights
    )
    assert_close(out, sums / weight_sums, 1e-12)


def cycle_functions(*functions):
    cycle = itertools.cycle(functions)
    return lambda patches: next(cycle)(patches)


SHARED = np.ones(X.shape)


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        (lambda p: p[..., 2:6, 2:6], {}, ValueError, r"scaled or cropped.*crop=\(2, 2\)"),
        (lambda p: (p, p[..., ::2]), {}, ValueError, r"result\[1\] has size \(8, 4\)"),
        (lambda p: p.repeat(3, 3)[..., ::2], {}, ValueError, "Pass crop=0"),
        (lambda p: p[..., 2:6, 2:6], {"crop": 1}, ValueError, r"crop leaves \(6, 6\)"),
        (lambda p: p[..., ::2], {"crop": 0, "stride": 3}, ValueError, "multiple of 2"),
        (lambda p: p[..., :0], {"crop": 0}, ValueError, "is empty"),
        (abs, {"crop": 2, "stride": 5}, ValueError, "stride 5 on axis 0 leaves gaps"),
        (abs, {"crop": 4}, ValueError, "crop 4 leaves nothing"),
        (abs, {"crop": -1}, ValueError, "crop on axis 0 must be at least 0"),
        (abs, {"crop": (1, 1, 1)}, ValueError, "crop has 3 entries"),
        (abs, {"crop": (1, (1, 1, 1))}, ValueError, "crop on axis 1 must be an int or a"),
        (abs, {"crop": 0.5}, TypeError, "crop on axis 0 must be an integer"),
        (list, {}, ValueError, "with the results of a batch stacked"),
        (lambda p: None, {}, TypeError, "fn's result is None"),
        (lambda p: (), {}, TypeError, r"fn's result is \(\)"),
        (lambda p: {"a": p, "b": 1}, {}, TypeError, r"fn's result\['b'\] is 1"),
        (cycle_functions(abs, lambda p: [p]), {}, ValueError, "same structure for every batch"),
        (
            cycle_functions(abs, lambda p: p[:, :1]),
            {},
            ValueError,
            r"shape \(4, 2, 8, 8\) for this",
        ),
        (lambda p: (p, p), {"out": SHARED}, ValueError, r"structure.*out\[0\] and out\[1\]"),
        (lambda p: (p, p), {"out": (SHARED, SHARED[::-1])}, ValueError, r"share .* out\[0\]"),
        (abs, {"out": da.ones(X.shape)}, TypeError, "out must be a NumPy array, a Zarr"),
    ],
)
def test_invalid_calls_raise(fn, options, error, message):
    with pytest.raises(error, match=message):
        voxwin.map_patches(fn, X, 8, **options)
    assert (SHARED == 1).all()


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "volumes.h5", "w") as file:
        yield file


@pytest.mark.parametrize("slab_bytes", [2**28, 3000, 0])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 9, 11, 3), (11, 3, 13), (11, 9, 7), (2, 2, 15)])
def test_stored_outputs_equal_those_in_memory(
    rng, file, monkeypatch, shape, channels_last, slab_bytes
):
    def fn(patches):
        patches = compute_cumsum(patches)
        if is_unbatched:
            return patches, np.stack([patches, -patches], -1 if channels_last else 1)
        return patches, patches[:, :, ::2] if patches.ndim == 5 else patches

    monkeypatch.setattr(slabs, "SLAB_BYTES", slab_bytes)
    x, is_unbatched = rng.normal(size=shape), shape[0] == 11
    options = {"channels_last": channels_last, "weights": "hann", "crop": 0}
    arguments = (fn, x, (4, 6, 4), (1, 4, 4)) if is_unbatched else (fn, x, 4)
    expected = voxwin.map_patches(*arguments, **options)
    out = [
        file.create_dataset(str(i), array.shape, array.dtype, chunks=chunks, fillvalue=np.nan)
        for i, array in enumerate(expected)
        for chunks in [tuple(rng.integers(1, np.add(array.shape, 1)).tolist())]
    ]
    voxwin.map_patches(*arguments, **options, out=out)
    for stored, array in zip(out, expected, strict=True):
        assert_same(stored[...], array)


@pytest.mark.parametrize(
    "chunks, shards",
    [
        ((1, 2, 9, 16), None),
        ((1, 1, 1, 27), None),
        ((1, 1, 5, 5), (1, 2, 15, 10)),
        ((1, 1, 4, 4), (2, 2, 24, 28)),
        ((2, 1, 7, 7), None),
    ],
)
def test_each_chunk_of_a_zarr_output_is_written_once_and_never_read(chunks, shards, monkeypatch):
    out = zarr.create_array({}, shape=X.shape, dtype="f4", chunks=chunks, shards=shards)
    chunk_ids = np.ravel_multi_index(
        [index // size for index, size in zip(np.indices(X.shape), shards or chunks, strict=True)],
        X.shape,
    )
    write_counts, write = collections.Counter(), zarr.Array.__setitem__

    def count_write(array, index, values):
        write_counts.update(np.unique(chunk_ids[index]))
        write(array, index, values)

    with monkeypatch.context() as patch:
        patch.setattr(zarr.Array, "__setitem__", count_write)
        patch.setattr(zarr.Array, "__getitem__", lambda *_: pytest.fail("out was read"))
        assert voxwin.map_patches(np.negative, X, 8, out=out) is out
    assert set(write_counts.values()) == {1}
    assert_close(out[...], -X.astype(np.float32), 1e-6)


def test_wide_stored_output_uses_bounded_memory(file, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 2**18)
    x = np.broadcast_to(np.float32(3), (17, 512, 512))
    out = file.create_dataset("out", x.shape, "f4")
    voxwin.map_patches(abs, x[:1, :1, :1], (1, 1, 1))  # imports tqdm
    tracemalloc.start()
    voxwin.map_patches(np.square, x, (16, 32, 32), (1, 30, 30), out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert (out[...] == 9).all()
