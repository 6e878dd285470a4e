import tracemalloc

import dask.array as da
import numpy as np
import pytest
import reference
from core.operations import assert_close, assert_same, to_channels_last

import voxwin
from voxwin import shapes

# x, weight, stride, padding, dilation, groups
CASES = [
    ((2, 3, 41), (5, 3, 4), 2, "causal", 2, 1),
    ((2, 6, 13, 18), (4, 3, 3, 2), (1, 2), ((2, 0), (1, 3)), (2, 1), 2),
    ((1, 4, 7, 9, 17), (8, 1, 3, 3, 3), 1, "same", 1, 4),
    ((1, 16, 9, 8, 10), (16, 16, 3, 3, 3), 1, 1, 1, 1),
]


@pytest.mark.parametrize("method", ["auto", "direct"])
@pytest.mark.parametrize("border", shapes.BORDERS)
@pytest.mark.parametrize(("shape", "weight", "stride", "padding", "dilation", "groups"), CASES)
def test_conv_matches_reference(
    rng, shape, weight, stride, padding, dilation, groups, border, method
):
    x, weight, bias = rng.normal(size=shape), rng.normal(size=weight), rng.normal(size=weight[0])
    axes = shapes.resolve_axes(shape[2:], weight.shape[2:], stride, padding, dilation)
    expected = reference.conv(x, weight, bias, axes, groups, border)
    arguments = weight, bias, stride, padding
    options = {"dilation": dilation, "groups": groups, "border": border, "method": method}
    assert_close(voxwin.conv(x, *arguments, **options), expected, 1e-12)
    assert_close(
        voxwin.conv(to_channels_last(x), *arguments, **options, channels_last=True),
        to_channels_last(expected),
        1e-12,
    )


@pytest.mark.parametrize(("shape", "weight", "stride", "padding", "dilation", "groups"), CASES)
def test_conv_transpose_is_adjoint_of_conv(rng, shape, weight, stride, padding, dilation, groups):
    weight, bias = rng.normal(size=weight), rng.normal(size=shape[1])
    options = {"dilation": dilation, "groups": groups}
    y = rng.normal(
        size=shapes.conv_info(shape, weight.shape, stride, padding, **options).output_shape
    )
    transposed = voxwin.conv_transpose(y, weight, None, stride, padding, **options)
    x = rng.normal(size=transposed.shape)
    forward = voxwin.conv(x, weight, None, stride, padding, **options)
    assert np.vdot(transposed, x) == pytest.approx(np.vdot(forward, y), rel=1e-10)
    biased = voxwin.conv_transpose(
        to_channels_last(y), weight, bias, stride, padding, **options, channels_last=True
    )
    assert_close(biased, to_channels_last(transposed) + bias, 1e-12)


def test_conv_transpose_output_size_follows_padding():
    x, weight = np.ones((1, 1, 3)), np.ones((1, 1, 3))
    assert voxwin.conv_transpose(x, weight, stride=2).ravel().tolist() == [1, 1, 2, 1, 2, 1, 1]
    assert voxwin.conv_transpose(x, weight, None, 2, "same").ravel().tolist() == [1, 1, 2, 1, 2, 1]
    padded = voxwin.conv_transpose(x, weight, None, 2, 1, output_padding=1)
    assert padded.ravel().tolist() == [1, 2, 1, 2, 1, 1]


def test_conv_supports_same_padding_with_stride():
    out = voxwin.conv([[[1, 2, 3, 4, 5, 6]]], np.ones((1, 1, 3)), None, 2, "same")
    assert_same(out, np.array([[[6.0, 12.0, 11.0]]]))


def test_conv_supports_groups_in_3d():
    x = np.arange(1.0, 5.0).reshape(1, 4, 1, 1, 1)
    assert voxwin.conv(x, np.ones((2, 2, 1, 1, 1)), groups=2).ravel().tolist() == [3, 7]


def test_conv_of_empty_batch_has_output_shape():
    out = voxwin.conv(np.ones((0, 3, 3, 1)), np.ones((4, 1, 2, 2)), channels_last=True)
    assert out.shape == (0, 2, 2, 4)


def test_conv_counts_mask_neighbors_exactly(rng):
    mask = rng.random((1, 1, 20, 21, 22)) < 0.3
    counts = voxwin.conv(mask, np.ones((1, 1, 3, 3, 3), bool), None, 1, "same")
    expected = reference.unfold(mask, shapes.resolve_axes(mask.shape[2:], 3, 1, 1)).sum(
        axis=(2, 3, 4)
    )
    assert_same(counts, expected.astype(np.float32))


def test_conv_reads_weight_modified_in_place(rng):
    x, weight = rng.normal(size=(1, 32, 16, 16)), rng.normal(size=(32, 32, 3, 3))
    before = voxwin.conv(x, weight)
    weight *= 2
    assert_close(voxwin.conv(x, weight), 2 * before, 1e-12)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("form", ["forward", "input", "weight"])
def test_conv_plan_reports_and_honors_method(form, channels_last):
    x, weight = np.empty((1, 32, 32, 32, 32), np.uint8), np.empty((32, 32, 3, 3, 3), np.float32)
    options = {"padding": 1, "channels_last": channels_last, "form": form}
    plan = voxwin.conv_plan(x, weight, **options)
    assert plan.method == "winograd"
    assert "winograd" in str(plan).lower()
    assert voxwin.conv_plan(x, weight, **options, method="direct").method == "direct"


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8, ">f4"])
@pytest.mark.parametrize("form", ["forward", "input", "weight"])
def test_conv_plan_allocates_no_array(dtype, form):
    shape, weight = (64, 16, 100, 100, 100), np.ones((32, 16, 3, 3, 3), np.float32)
    for x in np.broadcast_to(np.ones((), dtype), shape), da.ones(shape, dtype=dtype, chunks=-1):
        tracemalloc.start()
        plan = voxwin.conv_plan(x, weight, padding=1, form=form)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert form in str(plan)
        assert peak < 2**23
