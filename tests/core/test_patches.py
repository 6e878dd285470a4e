import tracemalloc

import numpy as np
import pytest
import reference
from core.operations import assert_close, assert_same, to_channels_last
from numpy.lib.stride_tricks import sliding_window_view

import voxwin
from voxwin import shapes

borders = pytest.mark.parametrize("border", shapes.BORDERS)
geometries = pytest.mark.parametrize(
    ("shape", "window", "stride", "padding", "dilation"),
    [
        ((2, 3, 37), (4,), 3, ((5, 2),), 2),
        ((2, 2, 3, 19), (3, 2), (1, 3), ((7, 4), (0, 1)), 1),
        ((1, 3, 6, 7, 18), (2, 3, 3), 2, ((1, 1),) * 3, (1, 2, 1)),
    ],
)


def to_tensorflow_order(patches, rank):
    """Reshape (N, C, *window, *dst_sizes) to (N, *dst_sizes, K*C)."""
    flat = patches.reshape(*patches.shape[:2], -1, *patches.shape[-rank:])
    return np.moveaxis(flat, (1, 2), (-1, -2)).reshape(len(flat), *flat.shape[3:], -1)


def to_pytorch_order(patches, rank):
    return patches.reshape(len(patches), -1, *patches.shape[-rank:])


@borders
@geometries
def test_unfold_equals_numpy_pad(rng, border, shape, window, stride, padding, dilation):
    x, rank = rng.normal(size=shape), len(window)
    axes = shapes.resolve_axes(shape[2:], window, stride, padding, dilation)
    padded = np.pad(x, [(0, 0), (0, 0), *padding], "constant" if border == "zeros" else border)
    views = sliding_window_view(padded, [a.extent for a in axes], tuple(range(-rank, 0)))
    steps = [a.stride for a in axes] + [a.dilation for a in axes]
    views = views[(..., *[slice(None, None, step) for step in steps])]
    patches = np.moveaxis(views, range(-rank, 0), range(2, 2 + rank))
    arguments, options = (window, stride, padding), {"dilation": dilation, "border": border}
    assert_same(voxwin.unfold(x, *arguments, **options), to_pytorch_order(patches, rank))
    out = voxwin.unfold(to_channels_last(x), *arguments, **options, channels_last=True)
    assert_same(out, to_tensorflow_order(patches, rank))


@borders
@geometries
@pytest.mark.parametrize("block", [1, 2**30])
@pytest.mark.parametrize("blend", ["sum", "mean", "weights"])
def test_fold_matches_reference(
    rng, monkeypatch, blend, block, border, shape, window, stride, padding, dilation
):
    monkeypatch.setattr("voxwin.patches._BLOCK_SIZE", block)
    rank, axes = len(window), shapes.resolve_axes(shape[2:], window, stride, padding, dilation)
    patches = rng.integers(-99, 99, (*shape[:2], *window, *[a.count for a in axes]), np.int32)
    weights = rng.random(window) if blend == "weights" else np.ones(window)
    factors = np.broadcast_to(weights[(..., *[None] * rank)], patches.shape)
    expected = reference.fold(patches * factors, axes, border)
    if blend != "sum":
        total = reference.fold(factors, axes, border)
        expected /= np.where(total > 0, total, 1)
    arguments = shape[2:], window, stride, padding
    options = {"dilation": dilation, "border": border}
    options |= {"weights": weights} if blend == "weights" else {"reduce": blend}
    ordered = to_pytorch_order(patches, rank)
    for columns in ordered, ordered.reshape(*ordered.shape[:2], -1):
        assert_close(voxwin.fold(columns, *arguments, **options), expected, 1e-12)
    out = voxwin.fold(to_tensorflow_order(patches, rank), *arguments, **options, channels_last=True)
    assert_close(out, to_channels_last(expected), 1e-12)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("weights", [None, "gaussian", "hann"])
@pytest.mark.parametrize("shape", [(1,), (23,), (1, 1), (11, 3), (5, 9, 14)])
def test_mean_fold_inverts_same_unfold_of_unbatched_array(rng, shape, weights, channels_last):
    x = rng.normal(size=shape).astype(np.float32)
    arguments = (4,) * len(shape), 3, "same"
    patches = voxwin.unfold(x, *arguments, channels_last=channels_last)
    assert patches.shape[-1 if channels_last else 0] == 4 ** len(shape)
    options = {"reduce": "mean", "weights": weights, "channels_last": channels_last}
    out = voxwin.fold(patches, shape, *arguments, **options)
    if channels_last and shape == (1, 1):  # ambiguous: also a batch of one with flattened dst axes
        x = x[None, ..., None]
    assert_close(out, x, 1e-6)


@pytest.mark.parametrize("make_weights", [voxwin.gaussian_weights, voxwin.hann_weights])
@pytest.mark.parametrize("window", [1, 2, (7,), (4, 9), (64, 64, 64)])
def test_weights_are_symmetric_positive_and_peak_at_center(make_weights, window):
    weights = make_weights(window)
    assert weights.shape == tuple(np.atleast_1d(window))
    assert weights.min() > 0
    np.testing.assert_allclose(weights, np.flip(weights), rtol=1e-6)
    assert weights[tuple(size // 2 for size in weights.shape)] == weights.max() <= 1


def test_hann_and_gaussian_weights_match_formulas():
    assert_close(voxwin.hann_weights(3), np.array([0.25, 1, 0.25]))
    assert_close(voxwin.gaussian_weights(5, 0.2), np.exp(-0.5 * np.arange(-2, 3) ** 2))
    assert voxwin.gaussian_weights((9, 9, 9), 1e-3).min() > 0


def test_unfold_and_fold_match_known_values():
    columns = voxwin.unfold(np.arange(12).reshape(1, 1, 2, 2, 3), 2).reshape(8, 2).T
    assert columns.tolist() == [[0, 1, 3, 4, 6, 7, 9, 10], [1, 2, 4, 5, 7, 8, 10, 11]]
    assert voxwin.fold(np.ones((1, 2, 3)), 4, 2).tolist() == [[[1, 2, 2, 1]]]
    patches = voxwin.unfold([1, 2, 3, 4], (2,))
    assert voxwin.fold(patches, 4, (2,)).tolist() == [1, 4, 6, 4]
    assert voxwin.fold(patches, 4, (2,), reduce="mean").tolist() == [1, 2, 3, 4]
    assert voxwin.unfold([[[1, 2, 3, 4]]], (1, 1, 1), 4, "same").item() == 1


def test_unfold_and_fold_do_not_spread_nan():
    x = np.array([1, np.nan, 3, 4])
    patches = voxwin.unfold(x, (2,))
    assert_same(patches, np.array([[1, np.nan, 3], [np.nan, 3, 4]]))
    assert_same(voxwin.fold(patches, 4, (2,), weights="hann").round(12), x)


def test_fold_result_retains_no_extra_memory():
    out = voxwin.fold(np.ones((1, 144, 4096), np.float32), (64, 64), 3, 1, 1)
    assert out.base.nbytes < 1.01 * out.nbytes


@pytest.mark.parametrize(
    ("dtype", "options"), [(np.uint8, {}), (np.float16, {}), (np.float32, {"weights": "hann"})]
)
def test_fold_does_not_copy_patches(dtype, options):
    patches = np.ones((1, 512, 32, 32, 32), dtype)
    tracemalloc.start()
    voxwin.fold(patches, 39, 8, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < patches.nbytes / 2


def test_fold_is_exact_beyond_float32_integer_range():
    size = 2**24 + 2
    out = voxwin.fold(np.broadcast_to(np.float32(1), (2, size - 1)), size, (2,))
    assert (out[0], out[-1]) == (1, 1)
    assert (out[1:-1] == 2).all()
