"""Results recorded from Theano, OpenVINO and TensorFlow.js. Each file documents its format."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import reference

import voxwin
from voxwin import shapes


def parametrize_golden(name, predicate=lambda case: True):
    recorded = json.loads((Path(__file__).parents[1] / "golden" / f"{name}.json").read_text())
    selected = [pytest.param(c, id=str(i)) for i, c in enumerate(recorded["cases"]) if predicate(c)]
    return pytest.mark.parametrize("case", selected)


def make_arange(shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def assert_matches_golden(actual, case):
    assert list(actual.shape) == case["out_shape"]
    assert actual.ravel().tolist() == case["out"]


@parametrize_golden("openvino_patches")
def test_extract_image_patches_matches_openvino(case):
    arguments = [case[name] for name in ("sizes", "strides", "rates", "auto_pad")]
    assert_matches_golden(
        voxwin.extract_image_patches(make_arange(case["shape"]), *arguments), case
    )


@parametrize_golden("tfjs_bias_add")
def test_bias_add_matches_tfjs(case):
    x, bias = make_arange(case["shape"]), 1000 * (1 + make_arange(case["biasShape"]))
    channels_last = case["dataFormat"] == "channelsLast"
    if case.get("quirk") in ("full_rank_bias_adds_axis", "full_rank_bias_refused"):
        np.testing.assert_array_equal(
            voxwin.bias_add(x, bias, channels_last=channels_last), x + bias, strict=True
        )
    elif "error" in case or "quirk" in case:
        with pytest.raises(ValueError, match="bias"):
            voxwin.bias_add(x, bias, channels_last=channels_last)
    else:
        assert_matches_golden(voxwin.bias_add(x, bias, channels_last=channels_last), case)


def infer_tfjs_shapes(case):
    channels_last = case["dataFormat"] == "channelsLast"
    pad = case["pad"]
    if isinstance(pad, list):
        pad = shapes.split_shape(pad, channels_last)[2]
    options = {
        "dilation": case["dilations"],
        "rounding": {None: "floor", "ceil": "ceil_keep"}.get(*[case["roundingMode"]] * 2),
        "channels_last": channels_last,
    }
    if "filterSize" in case:
        return shapes.pool_info(
            case["inShape"], case["filterSize"], case["strides"], pad, **options
        )
    *window, channels, out_channels = case["filterShape"]
    groups = channels if case["depthwise"] else 1
    weight = (out_channels * groups, channels // groups, *window)
    return shapes.conv_info(case["inShape"], weight, case["strides"], pad, groups=groups, **options)


@parametrize_golden("tfjs_conv_info", lambda case: "quirk" not in case and "error" not in case)
def test_conv_info_matches_tfjs(case):
    info = infer_tfjs_shapes(case)
    sides = [("front", "back"), ("top", "bottom"), ("left", "right")][-len(info.axes) :]
    assert list(info.output_shape) == case["outShape"]
    assert list(info.pads) == [(case["padInfo"][a], case["padInfo"][b]) for a, b in sides]


@parametrize_golden("tfjs_conv_info", lambda case: "quirk" in case or "error" in case)
def test_conv_info_is_correct_where_tfjs_deviates_or_raises(case):
    if case.get("quirk") == "window_exceeds_input":
        with pytest.raises(ValueError, match="window on axis"):
            infer_tfjs_shapes(case)
        return
    for axis in infer_tfjs_shapes(case).axes:
        padded = axis.before + axis.size + axis.after
        assert min(axis.before, axis.after) >= 0
        assert axis.count == len(range(0, padded - axis.extent + 1, axis.stride))


def parametrize_theano(op, is_error):
    return parametrize_golden(
        "theano_neibs", lambda case: case["op"] == op and ("error" in case) == is_error
    )


def run_images2neibs(case):
    arguments = case["neib_shape"], case["neib_step"], case["mode"]
    return voxwin.images2neibs(make_arange(case["shape"]), *arguments)


def run_neibs2images(case):
    rows = make_arange(case["neibs_shape"])
    return voxwin.neibs2images(rows, case["neib_shape"], case["shape"], case["mode"])


@parametrize_theano("images2neibs", is_error=False)
def test_images2neibs_matches_theano(case):
    if "quirk" in case:  # no window fits
        assert run_images2neibs(case).shape == (0, math.prod(case["neib_shape"]))
    else:
        assert_matches_golden(run_images2neibs(case), case)


@parametrize_theano("images2neibs", is_error=True)
def test_images2neibs_handles_calls_that_theano_rejects(case):
    if case["error"] == "window larger than the unpadded image" and case["mode"] != "valid":
        info, border = shapes.neibs_info(
            case["shape"], case["neib_shape"], case["neib_step"], case["mode"]
        )
        patches = reference.unfold(make_arange(case["shape"]), info.axes, border)
        assert (
            run_images2neibs(case).tolist()
            == patches.transpose(0, 1, 4, 5, 2, 3).reshape(-1, math.prod(info.window)).tolist()
        )
    else:
        with pytest.raises(ValueError, match="axis"):
            run_images2neibs(case)


@parametrize_theano("neibs2images", is_error=False)
def test_neibs2images_matches_theano(case):
    assert_matches_golden(run_neibs2images(case), case)


@parametrize_theano("neibs2images", is_error=True)
def test_neibs2images_rejects_unsupported_modes(case):
    with pytest.raises(ValueError, match="mode"):
        run_neibs2images(case)


@parametrize_golden("theano_neibs", lambda case: case["op"] == "grad")
def test_fold_is_the_gradient_of_images2neibs(case):
    info, border = shapes.neibs_info(
        case["shape"], case["neib_shape"], case["neib_step"], case["mode"]
    )
    cotangent = make_arange(case["cotangent_shape"])
    patches = cotangent.reshape(info.batch, info.channels, math.prod(info.grid), -1).mT
    patches = patches.reshape(info.output_shape)
    strides = [axis.stride for axis in info.axes]
    gradient = voxwin.fold(patches, info.sizes, info.window, strides, info.pads, border=border)
    if "error" in case:  # Theano has no gradient here, so check that it is the transpose
        x = make_arange(case["shape"]).astype(np.float64)
        assert np.vdot(gradient, x) == np.vdot(cotangent, run_images2neibs(case).astype(np.float64))
    else:
        assert_matches_golden(gradient, case)
