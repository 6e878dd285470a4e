"""Accuracy rules 6 to 8: exactness for structured filters, causal layers and batch samples."""

import numpy as np
import pytest
from fuzz import structures
from fuzz.generators import assert_close
from fuzz.layers import LAYERS, ConvCase

import voxwin
from voxwin import primitives, shapes
from voxwin.primitives import Epilogue, Source, conv_executors

DENSE_LAYERS = [
    name for name, (_, channels, groups, *_) in LAYERS.items() if groups == 1 < channels
]
data_forms = pytest.mark.parametrize("form", ["forward", "input"])
# A window of 3 with a stride of 2 has Winograd tiles only in the forward form.
winograd_calls = pytest.mark.parametrize(
    "layer, form",
    [(name, "forward") for name in DENSE_LAYERS]
    + [(name, "input") for name in DENSE_LAYERS if name != "3x3x3 strided"],
)


def collect_results(case):
    return [(plan, out.copy()) for plan, out in case.run_methods()]


@pytest.fixture
def recompute_counts(monkeypatch):
    """Each Winograd call's count of recomputed outputs, or None if it rejected the weights."""
    counts, original = [], conv_executors.try_winograd
    monkeypatch.setattr(
        conv_executors, "try_winograd", lambda *a: counts.append(original(*a)) or counts[-1]
    )
    return counts


def test_conv_is_accurate_on_checkerboard_with_box_filter():
    checkerboard = (-1.0) ** np.indices((16,) * 3).sum(axis=0)
    x = (checkerboard * np.random.default_rng(34).random((1, 16, 1, 1, 1))).astype(np.float32)
    weight = np.full((16, 16, 5, 5, 5), 1 / 2000, np.float32)
    expected = voxwin.conv(x.astype(np.float64), weight, padding=2, method="direct")
    assert (
        np.abs(voxwin.conv(x, weight, padding=2) - expected).max() <= 1e-5 * np.abs(expected).max()
    )


def test_conv_of_one_hot_labels_preserves_zeros_and_signs():
    labels = np.indices((24,) * 3).sum(axis=0) // 5 % 16
    x = (labels == np.arange(16).reshape(1, 16, 1, 1, 1)).astype(np.float32)
    weight = np.multiply.outer(np.eye(16), np.full((3, 3, 3), 1 / 27)).astype(np.float32)
    y = voxwin.conv(x, weight, padding=1)
    assert ((y < 0).sum(), (y > 0).sum()) == (0, 29_720)


@winograd_calls
@pytest.mark.parametrize("filter_kind", structures.FILTER_KINDS)
def test_structured_filters_use_direct_method(layer, form, filter_kind, recompute_counts, rng):
    case = ConvCase(layer, form)
    case.second = structures.draw_structured_filter(rng, case.weight_shape, filter_kind)
    results = collect_results(case)
    assert not recompute_counts
    assert len({out.tobytes() for plan, out in results if plan.method == "winograd"}) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_conv_ignores_element_under_masked_tap(dtype, rng):
    x = rng.standard_normal((1, 64, 32, 32)).astype(dtype)
    weight = structures.draw_structured_filter(rng, (64, 64, 5, 5), "raster mask").astype(dtype)
    before = voxwin.conv(x, weight, padding=2).reshape(64, -1)
    x[..., 16, 16] = 1e3
    after, modified_index = voxwin.conv(x, weight, padding=2).reshape(64, -1), 16 * 32 + 16
    np.testing.assert_array_equal(after[:, :modified_index], before[:, :modified_index])


@winograd_calls
def test_dead_channels_and_isolated_zeros_still_use_winograd(layer, form, recompute_counts, rng):
    case = ConvCase(layer, form)
    case.second.flat[rng.integers(case.second.size, size=5)] = 0
    case.second[1] = case.second[:, 1] = 0
    before = collect_results(case)
    assert recompute_counts and None not in recompute_counts
    case.first[:, 1] = 3e38 * rng.choice([-1, 1], case.first[:, 1].shape)
    for (plan, out), (_, after) in zip(before, case.run_methods(), strict=True):
        assert not out[:, 1].any(), plan
        np.testing.assert_array_equal(after, out, err_msg=str(plan))


@winograd_calls
@pytest.mark.parametrize("data", ["normal", "rectified"])
def test_winograd_recomputes_few_outputs_on_typical_data(layer, form, data, recompute_counts):
    # With fewer channels the planner picks the direct method here. The largest tiles would
    # recompute about 3% of the outputs, depending on the compiler's rounding.
    case = ConvCase(layer, form, channels=32 if layer == "5x5 strided" else None)
    case.first = np.maximum(case.first, 0) if data == "rectified" else case.first
    output_count = collect_results(case)[0][1][:, 0].size
    assert max(recompute_counts) <= 0.03 * output_count


@pytest.mark.parametrize(
    "shape, window, padding, dilation",
    [
        ((2, 128, 600), (3,), [(4, 0)], 2),
        ((2, 128, 600), (5,), 0, 1),
        ((2, 128, 1, 600), (1, 3), 0, 1),
        ((1, 32, 24, 24, 24), (3, 3, 3), "causal", 1),
        ((1, 32, 24, 24, 24), (3, 3, 3), [1, 1, (2, 0)], 1),
    ],
)
def test_causal_conv_output_ignores_later_inputs(shape, window, padding, dilation, rng):
    x = rng.standard_normal(shape, np.float32)
    weight = rng.standard_normal((shape[1], shape[1], *window), np.float32)
    before = voxwin.conv(x, weight, padding=padding, dilation=dilation)
    for tail_length in (1, 2, 3, 7):
        x[..., -tail_length:] = 100
        after = voxwin.conv(x, weight, padding=padding, dilation=dilation)
        np.testing.assert_array_equal(after[..., :-tail_length], before[..., :-tail_length])


@data_forms
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("other", ["nan", "huge", "zero", "checkerboard"])
def test_conv_samples_are_independent(layer, form, other):
    case = ConvCase(layer, form)
    before = collect_results(case)
    if other == "nan":
        case.first[0, 0, 3] = np.nan
    elif other == "checkerboard":
        case.first[0] = 50 * (-1.0) ** np.indices(case.first.shape[2:]).sum(axis=0)
    else:
        case.first[0] *= 1e12 if other == "huge" else 0
    for (plan, out), (_, changed) in zip(before, case.run_methods(), strict=True):
        np.testing.assert_array_equal(changed[1], out[1], err_msg=str(plan))


def test_strided_conv_confines_nan_to_its_sample(rng):
    x = rng.standard_normal((4, 32, 64, 64), np.float32)
    weight = rng.standard_normal((64, 32, 5, 5), np.float32)
    before = voxwin.conv(x, weight, None, 2, 2)
    x[1, 3, 20, 21] = np.nan
    after = voxwin.conv(x, weight, None, 2, 2)
    np.testing.assert_array_equal(after[0], before[0])
    assert np.isnan(after[1]).sum() == 64 * 3 * 2


def test_uneven_weights_select_smaller_tiles_before_any_store(recompute_counts, rng):
    x = rng.standard_normal((1, 32, 24, 24, 24), np.float32)
    weight = rng.standard_normal((32, 32, 3, 3, 3), np.float32)
    for channel in range(27):
        weight.reshape(32, 32, 27)[:, channel, channel] *= 300
    axes, residual = (
        shapes.resolve_axes(x.shape[2:], 3, 1, 1),
        rng.standard_normal(x.shape, np.float32),
    )
    out = residual.copy()
    primitives.fused_conv([Source(x)], weight, Epilogue(residual=out), out, axes)
    assert recompute_counts[0] is None
    assert_close(out, voxwin.conv(x.astype(np.float64), weight, padding=1) + residual)
