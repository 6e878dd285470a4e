"""Accuracy rules 1 to 5 of convolution, for every method and all three forms."""

import numpy as np
import pytest
import reference
from fuzz import structures
from fuzz.generators import assert_close
from fuzz.layers import FORMS, LAYERS, ConvCase
from scipy import ndimage

from voxwin.primitives import conv_executors, convolution, gradient_executors

pytestmark = [pytest.mark.parametrize("form", FORMS), pytest.mark.parametrize("layer", LAYERS)]


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("data", ["normal", "rectified", "heavy-tailed"])
def test_conv_error_is_small_relative_to_max_output(layer, form, data, dtype, tolerance, rng):
    case = ConvCase(layer, form, dtype)
    if data == "rectified":
        case.first = np.maximum(case.first, 0)
    elif data == "heavy-tailed":
        case.first *= np.exp(2 * rng.standard_normal(case.first.shape[2:]))
    expected = case.compute_reference()
    for plan, out in case.run_methods():
        assert np.abs(out - expected).max() <= tolerance * np.abs(expected).max(), str(plan)


def test_conv_error_under_cancellation_is_near_direct_error(layer, form):
    case = ConvCase(layer, form)
    spatial = tuple(range(2, len(case.shape)))
    case.axes = (
        tuple(axis._replace(before=0) for axis in case.axes) if form == "weight" else case.axes
    )
    # A plateau that falls smoothly to the edges, under weights or gradients that sum to zero.
    inside = ndimage.binary_erosion(np.ones(case.first.shape[2:]), iterations=2)
    case.first = case.first + 1000 * ndimage.gaussian_filter(inside.astype(float), 3)
    case.second -= case.second.mean(axis=spatial, keepdims=True)
    case.check_max_error()


@pytest.mark.parametrize("seed", range(6))
def test_conv_is_accurate_on_structured_data_with_shared_filter(layer, form, seed):
    case, rng = ConvCase(layer, form), np.random.default_rng(seed)
    case.first = structures.draw_structured_data(rng, case.first.shape)
    draw = structures.draw_structured_data if form == "weight" else structures.draw_shared_filter
    case.second = draw(rng, case.second.shape)
    # A single summation order can be exact on a pattern by chance.
    case.check_max_error(baseline_count=3)


def test_conv_is_accurate_on_grating_with_nonzero_mean_operand(layer, form, rng):
    case = ConvCase(layer, form)
    grating = (-1.0) ** (np.arange(case.first.shape[-1]) // 2)
    case.first[...] = rng.random((*case.first.shape[:2], *[1] * len(case.axes))) * grating
    case.second += 1
    case.check_max_error(baseline_count=3)


@pytest.mark.parametrize("fill", [0, 1e-25, 300, 1e4, -1e9, 1e30])
def test_conv_fill_value_affects_only_windows_that_cover_it(layer, form, fill):
    case = ConvCase(layer, form)
    case.first[..., 3:11, 5:14] = fill
    if form == "weight":
        # A masked loss: the gradient is zero where a window covers the fill value.
        covered = np.zeros(case.shape)
        covered[..., 3:11, 5:14] = 1
        ones = np.ones(case.weight_shape)
        case.second[reference.conv(covered, ones, None, case.axes, case.groups) > 0] = 0
    case.check_local_error()


@pytest.mark.parametrize("scale", [1e-30, 1, 1e20])
def test_conv_error_is_local_with_wide_dynamic_range(layer, form, scale, rng):
    case = ConvCase(layer, form)
    case.first[:, 1:] = 0
    case.first *= scale * np.exp(3 * rng.standard_normal(case.first.shape[2:]))
    case.check_local_error()


@pytest.mark.parametrize("seed, value", [(0, 0.3), (1, 0.1), (2, 0.7)])
def test_conv_error_is_local_with_identical_channels(layer, form, seed, value):
    case, rng = ConvCase(layer, form), np.random.default_rng(seed)
    case.first[...] = np.exp(3 * rng.standard_normal(case.first.shape[2:]))
    case.second[...] = value
    case.check_local_error()


def test_conv_error_is_local_with_heavy_tailed_weights(layer, form, rng):
    case = ConvCase(layer, form)
    case.first *= rng.random(case.first.shape[2:]) < 0.1
    case.second *= np.exp(2 * rng.standard_normal(case.second.shape[2:]))
    case.second[..., 0, 0] = 0
    case.check_local_error()


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", ["first", "second"])
def test_conv_propagates_non_finite_values_like_direct_method(layer, form, operand, special):
    case = ConvCase(layer, form)
    values = getattr(case, operand)
    values[(0,) * values.ndim] = values[(-1,) * (values.ndim - 1) + (2,)] = special
    expected = case.compute_reference()
    for _, out in case.run_methods():
        assert_close(out, expected)


def test_conv_is_exact_on_integer_values(layer, form):
    case = ConvCase(layer, form)
    case.first, case.second = (case.first > 0) * 1.0, (3 * case.second).round()
    expected = case.compute_reference()
    for plan, out in case.run_methods():
        np.testing.assert_array_equal(out, expected, err_msg=str(plan))


def test_conv_does_not_fall_back_on_typical_data(layer, form, monkeypatch):
    case = ConvCase(layer, form)
    monkeypatch.setattr(conv_executors, "plan_direct", None)
    monkeypatch.setattr(gradient_executors, "plan_direct", None)
    monkeypatch.setattr(gradient_executors, "plan_gemm_gradient", None)
    case.first = np.maximum(case.first, 0)
    expected = case.compute_reference()
    for _, out in case.run_methods():
        assert_close(out, expected)


def test_conv_reads_operand_modified_in_place(layer, form):
    case = ConvCase(layer, form)
    first, second = (a.astype(case.dtype) for a in (case.first, case.second))
    outputs = np.empty((2, *case.compute_reference().shape), case.dtype)
    for out in outputs:
        if form == "weight":
            convolution.conv_weight(first, second, out, case.axes, case.groups)
        else:
            function = convolution.conv if form == "forward" else convolution.conv_input
            function(first, second, None, out, case.axes, case.groups)
        second *= 2
    np.testing.assert_array_equal(outputs[1], 2 * outputs[0])
