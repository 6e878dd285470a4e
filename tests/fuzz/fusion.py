"""Fuzz tests of convolutions and copies with prologues and epilogues, against unfused steps."""

from unittest import mock

import numpy as np
import reference
from scipy import special

from fuzz.convolution import HALF_TYPES, check_result, compute_max_abs, group_options_by_kind
from fuzz.generators import (
    FLOATS,
    WIDTHS,
    choose,
    draw_axes,
    draw_layouts,
    draw_values,
    randomize_storage,
)
from voxwin import primitives, shapes
from voxwin.primitives import ACTIVATIONS, Epilogue, Pointwise, Source, convolution

FORMULAS = {
    "identity": lambda x, a: x,
    "relu": lambda x, a: np.maximum(x, 0),
    "relu6": lambda x, a: np.clip(x, 0, 6),
    "leaky_relu": lambda x, a: np.where(x > 0, x, a * x),
    "elu": lambda x, a: np.where(x > 0, x, a * np.expm1(np.minimum(x, 0))),
    "silu": lambda x, a: x * special.expit(x),
    "gelu": lambda x, a: x * special.ndtr(x),
    "gelu_tanh": lambda x, a: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
    "sigmoid": lambda x, a: special.expit(x),
    "tanh": lambda x, a: np.tanh(x),
    "hardswish": lambda x, a: x * np.clip(x + 3, 0, 6) / 6,
}


@np.errstate(invalid="ignore", over="ignore")
def apply_pointwise(pointwise, x, residual=0):
    pointwise = pointwise or Pointwise()
    center, scale, shift, slope = (
        np.asarray(coefficient, "f8")[(..., *[None] * (x.ndim - 2))]
        for coefficient in (*pointwise[:3], pointwise.slope)
    )
    x = (x - center) * scale + shift
    for op, operand in pointwise.arithmetic:
        x = getattr(np, op)(x, np.asarray(operand, "f8")[(..., *[None] * (x.ndim - 2))])
    return FORMULAS[pointwise.activation](x + residual, slope)


def draw_pointwise(rng, planes):
    if rng.random() < 0.3:
        return None

    def draw_coefficient(low=-1, high=1):
        return rng.uniform(low, high, choose(rng, [(), planes[1:], planes])).astype("f4")

    ops = [choose(rng, ["add", "multiply", "divide"]) for _ in range(choose(rng, [0, 0, 0, 1, 3]))]
    arithmetic = tuple(
        (op, draw_coefficient(1, 2) if op == "divide" else draw_coefficient()) for op in ops
    )
    activation = choose(rng, ["relu", "leaky_relu", *ACTIVATIONS])
    return Pointwise(
        *[draw_coefficient() for _ in range(3)], activation, draw_coefficient(), None, arithmetic
    )


def draw_sources(rng, shape, dtype, channels_last):
    """Random sources, and the concatenated input that they represent."""
    boundaries = sorted({0, shape[1], *rng.integers(0, shape[1], rng.integers(3))})
    sources, segments = [], []
    for channels in np.diff(boundaries).tolist():
        repeats = tuple(choose(rng, [1] + [r for r in (2, 3, 4) if n % r == 0]) for n in shape[2:])
        repeats = choose(rng, [repeats, ()])
        sizes = np.array(shape[2:]) // (repeats or 1)
        values = draw_values(rng, (shape[0], channels, *sizes), dtype)
        if rng.random() < 0.05:
            values.flat[rng.integers(values.size)] = np.nan
        layout = channels_last ^ (rng.random() < 0.1)
        prologue = draw_pointwise(rng, values.shape[:2])
        sources.append(Source(randomize_storage(rng, values, layout), prologue, repeats))
        segments.append(apply_pointwise(prologue, values.astype("f8")))
        for axis, count in enumerate(repeats, 2):
            segments[-1] = segments[-1].repeat(count, axis)
    return sources, np.concatenate(segments, axis=1)


def check_epilogue(rng, arrays, sums, dtype, channels_last, run_kernel):
    """``run_kernel(epilogue, out)`` must store the epilogue applied to ``sums``."""
    out, planes = arrays.allocate_any_order(sums.shape, dtype, channels_last), sums.shape[:2]
    bias = choose(rng, [None, draw_values(rng, planes[1], dtype)])
    addend = choose(rng, [None, draw_values(rng, sums.shape, dtype)])
    residual = (
        addend
        if addend is None
        else choose(rng, [out, randomize_storage(rng, addend, channels_last)])
    )
    if residual is out:
        out[...] = addend
    moments = choose(rng, [None, arrays.empty((2, *planes), "f8")])
    epilogue = Epilogue(bias, draw_pointwise(rng, planes), residual, moments)
    run_kernel(epilogue, out)
    if bias is not None:
        sums = sums + bias.astype("f8")[(..., *[None] * (sums.ndim - 2))]
    expected = apply_pointwise(
        epilogue.pointwise, sums, 0 if addend is None else addend.astype("f8")
    )
    # The error of ``sums`` passes through post-ops whose slopes are all below 2.
    atol = 2 * (1e-12 if out.itemsize == 8 else 1e-5) * max(compute_max_abs(sums), 1)
    check_result(out, expected, atol)
    if moments is not None:
        flat = out.astype("f8").reshape(*planes, -1)
        np.testing.assert_allclose(moments[0], flat.mean(2), rtol=0, atol=atol)
        np.testing.assert_allclose(np.sqrt(moments[1]), flat.std(2), rtol=0, atol=atol)


def check_fusion(rng, arrays):
    groups = choose(rng, [1, 1, 1, 2, choose(rng, WIDTHS[:16])])
    in_channels, out_channels = (choose(rng, WIDTHS[: 21 if groups < 3 else 1]) for _ in range(2))
    batch, dtype = int(rng.integers(1, 4)), choose(rng, [*FLOATS, *FLOATS, *HALF_TYPES])
    max_taps = max(200_000 // (batch * groups * max(in_channels, out_channels)), 100)
    axes, (source_last, out_last) = (
        draw_axes(rng, max_taps, is_typical=rng.random() < 0.7),
        draw_layouts(rng),
    )
    form = choose(rng, ["forward", "forward", "input", "copy"])
    border = choose(rng, ["zeros"] * 10 + list(shapes.BORDERS))
    sizes = [axis.count if form == "input" else axis.size for axis in axes]
    shape = (batch, groups * (out_channels if form == "input" else in_channels), *sizes)
    sources, x = draw_sources(rng, shape, dtype, source_last)
    if form == "copy":
        check_epilogue(
            rng, arrays, x, dtype, out_last, lambda *a: primitives.bind_copy(sources, *a, None)()
        )
        return
    weight = draw_values(
        rng, (groups * out_channels, in_channels, *[axis.window for axis in axes]), dtype
    )
    function = reference.conv_input if form == "input" else reference.conv
    sums = function(x, weight.astype("f8"), None, axes, groups, border)
    planner = convolution.plan_convolution

    def choose_random_plan(call, method):
        if form == "input" and border != "zeros":
            return planner(call, method)
        return choose(rng, choose(rng, list(group_options_by_kind(call).values()))).build()

    def run_kernel(epilogue, out):
        options = axes, groups, border, "auto", None, form == "input"
        with mock.patch.multiple(
            convolution,
            _build_plan=convolution._build_plan.__wrapped__,
            plan_convolution=choose_random_plan,
        ):
            primitives.fused_conv(sources, weight, epilogue, out, *options)

    check_epilogue(rng, arrays, sums, dtype, out_last, run_kernel)
