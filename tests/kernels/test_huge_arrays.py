"""Each kernel family on inputs and outputs of over 2**31 elements. Needs about 19 GB."""

import numpy as np
import pytest
import reference

from voxwin import primitives, shapes
from voxwin.primitives import conv_executors, gradient_executors

pytestmark = pytest.mark.slow

SIDE, DEPTH = 256, 8


def make_volume(channels, dtype):
    """Lazily allocated zeros, with values in the last planes, which lie past index 2**31."""
    x = np.zeros((1, 2**31 // (channels * SIDE**2) + DEPTH, SIDE, SIDE, channels), dtype)
    x[:, -DEPTH:] = 50 * np.random.default_rng(0).random(x[:, -DEPTH:].shape) + 0.5
    return np.moveaxis(x, -1, 1)


def make_axes(x, window=3):
    return shapes.resolve_axes(x.shape[2:], window, 1, "same")


def get_tail(array):
    return array[..., -DEPTH - 4 :, :, :]


def check_tail(out, expected):
    np.testing.assert_allclose(get_tail(out), expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert not out[..., : -DEPTH - 4, :, :].any()


@pytest.mark.parametrize("kind", ["max", "median"])
def test_select_matches_reference(kind):
    x = make_volume(1, np.uint8)
    out = np.ones_like(x)
    primitives.select(x, out, None, make_axes(x, (3, 1, 3)), kind)
    check_tail(out, reference.select(get_tail(x), make_axes(get_tail(x), (3, 1, 3)), kind)[0])


def test_select_gather_and_scatter_support_int64_indices():
    x = make_volume(1, np.uint8)
    axes = shapes.resolve_axes(x.shape[2:], 4, 4)
    values = np.empty((1, 1, *[axis.count for axis in axes]), x.dtype)
    indices, gathered, scattered = (
        np.empty(values.shape, np.int64),
        np.empty_like(values),
        np.ones_like(x),
    )
    primitives.select(x, values, indices, axes, "max")
    expected = reference.select(
        get_tail(x), shapes.resolve_axes(get_tail(x).shape[2:], 4, 4), "max"
    )
    np.testing.assert_array_equal(indices[:, :, -3:], expected[1] + x.size - get_tail(x).size)
    primitives.gather(x, indices, gathered)
    np.testing.assert_array_equal(gathered[:, :, -3:], expected[0])
    primitives.scatter(values, indices, scattered, axes, add=False)
    check_tail(scattered, reference.scatter(*expected, get_tail(x).shape[2:]))


def test_unfold_and_fold_match_reference():
    x = make_volume(1, np.uint8)
    axes, tail_axes = make_axes(x, (2, 1, 1)), make_axes(get_tail(x), (2, 1, 1))
    patches, folded = np.ones((1, 1, 2, 1, 1, *x.shape[2:]), x.dtype), np.ones_like(x)
    primitives.unfold(x, patches, axes)
    check_tail(patches, reference.unfold(get_tail(x), tail_axes))
    primitives.fold(patches, folded, axes)
    check_tail(folded, reference.fold(get_tail(patches), tail_axes))


@pytest.mark.parametrize("name", ["average", "spread"])
def test_average_and_spread_match_reference(name):
    x = make_volume(1, np.float32)
    out = np.ones_like(x)
    getattr(primitives, name)(x, out, make_axes(x))
    check_tail(out, getattr(reference, name)(get_tail(x), make_axes(get_tail(x))))


@pytest.mark.parametrize("channels, method", [(1, "direct"), (16, "winograd")])
def test_conv_matches_reference(channels, method, rng, monkeypatch):
    monkeypatch.setattr(conv_executors, "plan_direct", None)
    monkeypatch.setattr(gradient_executors, "plan_direct", None)
    # Winograd rejects data that appears to be integer-valued.
    monkeypatch.setattr(gradient_executors, "is_likely_integral", lambda array: False)
    x = make_volume(channels, np.float32)
    weight = rng.standard_normal((channels, channels, 3, 3, 3), np.float32)
    out, dw, axes, tail_axes = (
        np.ones_like(x),
        np.empty_like(weight),
        make_axes(x),
        make_axes(get_tail(x)),
    )
    assert primitives.conv_plan("forward", x, weight, out, axes).method == method
    primitives.conv(x, weight, None, out, axes)
    check_tail(out, reference.conv(get_tail(x), weight, None, tail_axes))
    primitives.conv_input(x, weight, None, out, axes)
    check_tail(out, reference.conv_input(get_tail(x), weight, None, tail_axes))
    primitives.conv_weight(x, x, dw, axes)
    expected = reference.conv_weight(get_tail(x), get_tail(x), tail_axes)
    np.testing.assert_allclose(dw, expected, rtol=0, atol=1e-5 * expected.max())
