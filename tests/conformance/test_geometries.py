"""The shape rules against both frameworks, on random geometries."""

import math
from typing import NamedTuple

import numpy as np
import pytest
import reference
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from voxwin import shapes


class Geometry(NamedTuple):
    sizes: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]


def geometries(ranks=(1, 2, 3)):
    def build_for_rank(rank):
        ranges = (1, 24), (1, 4), (1, 4), (1, 3), (0, 3), (0, 3)
        return st.builds(Geometry, *[st.tuples(*[st.integers(*r)] * rank) for r in ranges])

    return st.sampled_from(ranks).flatmap(build_for_rank)


def try_get_shape(call, error_type):
    """The shape, or None if ``call`` raises ``error_type`` or an axis is empty."""
    try:
        shape = tuple(call())
    except error_type:
        return None
    return None if 0 in shape else shape


def get_pytorch_shape(name, inputs, *arguments, **options):
    op = getattr(functional, f"{name}{len(inputs[0]) - 2}d")
    tensors = [torch.zeros(shape) for shape in inputs]
    return try_get_shape(lambda: op(*tensors, *arguments, **options).shape, RuntimeError)


def get_tensorflow_shape(op, inputs, *arguments, **options):
    """Uses static shape inference, which accepts unknown sizes."""
    with tf.Graph().as_default():
        tensors = [tf.raw_ops.Placeholder(dtype=tf.float32, shape=shape) for shape in inputs]
        return try_get_shape(lambda: op(*tensors, *arguments, **options).shape, ValueError)


def get_voxwin_shape(rule, *arguments, attribute="output_shape", **options):
    return try_get_shape(lambda: getattr(rule(*arguments, **options), attribute), ValueError)


fuzz_settings = settings(max_examples=100)


@fuzz_settings
@given(geometries(), st.integers(1, 2))
def test_conv_info_matches_pytorch(g, groups):
    inputs = (2, 4, *g.sizes), (6, 4 // groups, *g.window)
    options = {"stride": g.stride, "padding": g.before, "dilation": g.dilation, "groups": groups}
    assert get_voxwin_shape(shapes.conv_info, *inputs, **options) == get_pytorch_shape(
        "conv", inputs, **options
    )


@fuzz_settings
@given(geometries(), st.integers(1, 2))
def test_conv_transpose_info_matches_pytorch(g, groups):
    inputs = (2, 4, *[size // 3 + 1 for size in g.sizes]), (4, 3, *g.window)
    extra = [a % max(s, d) for a, s, d in zip(g.after, g.stride, g.dilation, strict=True)]
    options = {"stride": g.stride, "padding": g.before, "dilation": g.dilation, "groups": groups}
    options["output_padding"] = extra
    ours = get_voxwin_shape(shapes.conv_transpose_info, *inputs, attribute="input_shape", **options)
    assert ours == get_pytorch_shape("conv_transpose", inputs, **options)


@fuzz_settings
@given(geometries(), st.booleans())
def test_pool_info_matches_pytorch(g, ceil):
    shape = 1, 2, *g.sizes
    padding = [min(pad, k // 2) for pad, k in zip(g.before, g.window, strict=True)]
    arguments, rounding = (g.window, g.stride, padding), "ceil" if ceil else "floor"
    ours = get_voxwin_shape(
        shapes.pool_info, shape, *arguments, dilation=g.dilation, rounding=rounding
    )
    assert ours == get_pytorch_shape("max_pool", [shape], *arguments, g.dilation, ceil)


@fuzz_settings
@given(st.integers(1, 40), st.integers(1, 40))
def test_adaptive_axes_match_pytorch(size, count):
    (bins,), indices = shapes.make_adaptive_axes([size], count), torch.arange(float(size))[None]
    first, last = (
        sign * functional.adaptive_max_pool1d(sign * indices, count)[0] for sign in (-1, 1)
    )
    spans = list(zip(first.tolist(), (last + 1).tolist(), strict=True))
    assert [bins.get_span(i, i + 1) for i in range(count)] == spans


@pytest.mark.tensorflow
@fuzz_settings
@given(geometries(), st.sampled_from(["SAME", "VALID"]), st.data())
def test_shapes_with_unknown_sizes_match_tensorflow(g, padding, data):
    shape = (*[data.draw(st.sampled_from([size, None])) for size in (2, *g.sizes)], 4)
    ours = get_voxwin_shape(
        shapes.pool_info, shape, g.window, g.stride, padding.lower(), channels_last=True
    )
    assert ours == get_tensorflow_shape(
        tf.nn.max_pool, [shape], list(g.window), list(g.stride), padding
    )

    if len(g.sizes) == 1:  # TensorFlow's 1-D convolution is its 2-D one
        return
    if len(g.sizes) == 3:  # its static 3-D rule swaps the last two dilations, unlike its kernel
        g = g._replace(dilation=(*g.dilation[:2], g.dilation[1]))
    options = {"dilation": g.dilation, "channels_last": True}
    ours = get_voxwin_shape(
        shapes.conv_info, shape, (6, 4, *g.window), g.stride, padding.lower(), **options
    )
    op, inputs = getattr(tf.nn, f"conv{len(g.sizes)}d"), [shape, (*g.window, 4, 6)]
    assert ours == get_tensorflow_shape(
        op, inputs, [1, *g.stride, 1], padding, dilations=[1, *g.dilation, 1]
    )


@pytest.mark.tensorflow
@fuzz_settings
@given(geometries([2]))
def test_conv_info_with_explicit_padding_matches_tensorflow(g):
    shape, pads = (2, *g.sizes, 4), list(zip(g.before, g.after, strict=True))
    options = {"dilation": g.dilation, "channels_last": True}
    ours = get_voxwin_shape(shapes.conv_info, shape, (6, 4, *g.window), g.stride, pads, **options)
    inputs, padding = [shape, (*g.window, 4, 6)], [[0, 0], *map(list, pads), [0, 0]]
    assert ours == get_tensorflow_shape(
        tf.nn.conv2d, inputs, g.stride, padding, dilations=g.dilation
    )


def make_index_array(sizes):
    """Each element is its flat index plus one, which distinguishes it from padding."""
    return np.arange(1, math.prod(sizes) + 1, dtype=np.float32).reshape(sizes)


@pytest.mark.tensorflow
@fuzz_settings
@given(geometries([2]))
def test_tensorflow_same_padding_reads_the_same_indices(g):
    indices = reference.compute_src_indices(
        shapes.resolve_axes(g.sizes, g.window, g.stride, "same", g.dilation)
    )
    arguments = [[1, *values, 1] for values in (g.window, g.stride, g.dilation)]
    patches = tf.image.extract_patches(
        make_index_array(g.sizes)[None, ..., None], *arguments, "SAME"
    )
    expected = np.moveaxis(patches[0], -1, 0).reshape(*g.window, *patches.shape[1:3]) - 1
    np.testing.assert_array_equal(indices, expected)


@fuzz_settings
@given(geometries([2]))
def test_pytorch_explicit_padding_reads_the_same_indices(g):
    x = torch.from_numpy(make_index_array(g.sizes))[None]
    try:
        indices = reference.compute_src_indices(
            shapes.resolve_axes(g.sizes, g.window, g.stride, g.before, g.dilation)
        )
    except ValueError:
        with pytest.raises(RuntimeError):
            functional.unfold(x, g.window, g.dilation, g.before, g.stride)
    else:
        expected = functional.unfold(x, g.window, g.dilation, g.before, g.stride) - 1
        np.testing.assert_array_equal(indices.reshape(math.prod(g.window), -1), expected)
