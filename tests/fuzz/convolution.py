"""Fuzz tests of convolution, with every method."""

import collections

import ml_dtypes
import numpy as np
import reference

from fuzz import structures
from fuzz.generators import (
    FLOATS,
    WIDTHS,
    assert_close,
    choose,
    draw_axes,
    draw_layouts,
    draw_values,
    randomize_storage,
)
from voxwin import primitives, shapes
from voxwin.plans.conv.planner import list_all_options
from voxwin.primitives import conv_executors, gradient_executors
from voxwin.runtime.threads import ThreadSettings

SETTINGS = ThreadSettings(2)
HALF_TYPES = [np.float16, ml_dtypes.bfloat16]


def list_options_by_kind(form, x, weight, y, axes, groups=1, border="zeros"):
    """All of the planner's candidates for this call, regardless of their cost."""
    return group_options_by_kind(
        primitives.conv_plan(form, x, weight, y, axes, groups, border, "direct").call
    )


def group_options_by_kind(call):
    kinds = collections.defaultdict(list)
    for option in list_all_options(call):
        strategy = getattr(option, "strategy", None)
        kind = option.kind.__name__ if hasattr(option, "kind") else "winograd"
        kinds[strategy.name if strategy else kind].append(option)
    return kinds


def run_plan(plan, x, weight, bias, y):
    """Write ``y``, ``x`` or ``weight``, according to the plan's form."""
    if plan.call.form == "weight":
        gradient_executors.execute_plan(plan, x, y, weight, SETTINGS)
    else:
        source, out = (x, y) if plan.call.form == "forward" else (y, x)
        conv_executors.execute_plan(plan, source, weight, bias, out, SETTINGS)


def draw_dtypes(rng):
    """The dtypes of the data, the weight and the result."""
    kind = rng.random()
    if kind < 0.15:
        return [choose(rng, HALF_TYPES)] * 3
    if kind < 0.25:
        return (
            choose(rng, ["u1", "i2", "?", *HALF_TYPES]),
            choose(rng, ["f4", "i1"]),
            choose(rng, FLOATS),
        )
    return [choose(rng, FLOATS)] * 3


def draw_data(rng, sizes, dtype, is_structured):
    """``x`` and ``y``: noise, or data that exercises Winograd's error check."""
    if is_structured:
        return [structures.draw_structured_data(rng, shape).astype(dtype) for shape in sizes]
    arrays = [draw_values(rng, shape, dtype) for shape in sizes]
    for values in arrays if np.dtype(dtype).kind not in "biu" and rng.random() < 0.3 else ():
        values[:, :, rng.random(values.shape[2:]) > choose(rng, [0.02, 0.5])] = 0
        values.flat[rng.integers(values.size)] = choose(rng, [1e4, np.nan, np.inf, 1])
    return arrays


def draw_weight(rng, shape, dtype, is_structured):
    kind, weight = rng.random(), draw_values(rng, shape, dtype)
    if weight.dtype.kind == "i":
        return weight
    if is_structured and kind < 0.7:
        draw = structures.draw_shared_filter if kind < 0.4 else structures.draw_structured_filter
        return draw(rng, shape).astype(dtype)
    if kind > 0.9:  # dead channels
        weight[rng.integers(shape[0])] = weight[:, rng.integers(shape[1])] = 0
    elif kind > 0.87:
        weight.flat[rng.integers(weight.size)] = np.inf
    return weight


def compute_max_abs(values):
    return np.abs(values[np.isfinite(values)]).max(initial=0)


def check_result(out, expected, atol):
    """Accuracy rule 1, or ``atol`` if that is larger, plus one rounding of a 16-bit ``out``."""
    tolerance = 1e-12 if out.itemsize == 8 else 1e-5
    min_scale = max(compute_max_abs(expected), atol / tolerance, 1)
    if out.itemsize > 2:
        assert_close(out, expected, min_scale=min_scale)
        return
    info = ml_dtypes.finfo(out.dtype)
    is_in_range = ~(np.abs(expected) > 0.99 * float(info.max)) | np.isinf(expected)
    tolerances = {"rtol": float(info.eps) / 2, "atol": tolerance * min_scale}
    np.testing.assert_allclose(out[is_in_range].astype("f8"), expected[is_in_range], **tolerances)


def check_convolution(rng, arrays):
    groups = choose(rng, [1, 1, 1, 2, 3, choose(rng, WIDTHS)])
    in_channels, out_channels = (
        choose(rng, WIDTHS[: 21 if groups < 4 else choose(rng, [1, 4])]) for _ in range(2)
    )
    if rng.random() < 0.15:
        groups, in_channels, out_channels = choose(rng, WIDTHS), 1, 1
    batch, (data_dtype, weight_dtype, dtype) = int(rng.integers(1, 4)), draw_dtypes(rng)
    max_taps = max(400_000 // (batch * groups * max(in_channels, out_channels)), 100)
    axes = draw_axes(rng, max_taps, is_typical=rng.random() < 0.5)
    form, (x_last, y_last) = choose(rng, ["forward", "input", "weight"]), draw_layouts(rng)
    border = choose(rng, ["zeros"] * (20 if form == "input" else 1) + list(shapes.BORDERS))
    x_shape = (batch, groups * in_channels, *[axis.size for axis in axes])
    y_shape = (batch, groups * out_channels, *[axis.count for axis in axes])
    is_structured = np.dtype(data_dtype).kind not in "biu" and rng.random() < 0.2
    x, y = draw_data(rng, (x_shape, y_shape), data_dtype, is_structured)
    x, y = randomize_storage(rng, x, x_last), randomize_storage(rng, y, y_last)
    weight_shape = (groups * out_channels, in_channels, *[axis.window for axis in axes])
    weight = draw_weight(rng, weight_shape, weight_dtype, is_structured)
    order = choose(rng, [None, (*range(2, x.ndim), 1, 0), (0, *range(2, x.ndim), 1)])
    w_buffer = arrays.empty(weight.shape, dtype if form == "weight" else weight_dtype, order)
    bias = choose(rng, [None, draw_values(rng, (y if form == "forward" else x).shape[1], dtype)])
    if form == "weight":
        function, operands, out = reference.conv_weight, (x, y), w_buffer
    elif form == "forward":
        function, operands = reference.conv, (x, weight, bias)
        w_buffer[...], out = weight, (y := arrays.allocate_any_order(y_shape, dtype, y_last))
    else:
        function, operands = reference.conv_input, (y, weight, bias)
        w_buffer[...], out = weight, (x := arrays.allocate_any_order(x_shape, dtype, x_last))
    widened = [a if a is None else a.astype("f8") for a in operands]
    expected, max_error = function(*widened, axes, groups, border), 0
    if is_structured:
        # Under cancellation, even a direct sum's error scales with the size of its terms.
        terms = function(*[a if a is None else np.abs(a) for a in widened], axes, groups, border)
        max_error = (1e-12 if out.itemsize == 8 else 1e-5) * compute_max_abs(terms)
    plans = [primitives.conv_plan(form, x, w_buffer, y, axes, groups, border)]
    if form != "input" or border == "zeros":
        kinds = list_options_by_kind(form, x, w_buffer, y, axes, groups, border)
        plans = [choose(rng, options).build() for options in kinds.values()]
    direct_error = 0
    for plan in plans:
        out[...] = 12345
        run_plan(plan, x, w_buffer, bias, y)
        is_direct = plan.method == "direct" or len(plans) == 1 or out.itemsize == 2
        check_result(out, expected, max_error if is_direct else min(10 * direct_error, max_error))
        if is_structured and is_direct:
            with np.errstate(invalid="ignore"):
                direct_error = max(direct_error, compute_max_abs(out - expected))
