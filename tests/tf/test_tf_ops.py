"""Every op in every execution mode, compared with the NumPy reference."""

import functools
import os
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import reference
import tensorflow as tf
import voxwin_tf as vt
from voxwin_tf import private

import voxwin
from voxwin import shapes

CHANNELS_FIRST_FORMATS = {3: "NCW", 4: "NCHW", 5: "NCDHW"}


class Case(NamedTuple):
    """``op`` and ``oracle`` take arrays of ``shapes``, the first of which is the data."""

    op: Callable
    oracle: Callable
    shapes: tuple
    channels_last: bool


def make_layout_case(op, oracle, shape, *others, channels_last):
    """Build a case from a channels-first ``oracle`` and ``op(data_format, *inputs)``."""
    if not channels_last:
        return Case(
            functools.partial(op, CHANNELS_FIRST_FORMATS[len(shape)]),
            oracle,
            (shape, *others),
            False,
        )
    return Case(
        functools.partial(op, None),
        lambda x, *rest: np.moveaxis(oracle(np.moveaxis(x, -1, 1), *rest), 1, -1),
        ((shape[0], *shape[2:], shape[1]), *others),
        True,
    )


def transpose_filters(filters):
    return np.moveaxis(filters, (-1, -2), (0, 1))


def make_conv_case(shape, filters, stride, padding, dilation=1, border="zeros", channels_last=True):
    axes = shapes.resolve_axes(shape[2:], filters[:-2], stride, padding, dilation)
    groups = shape[1] // filters[-2]
    return make_layout_case(
        lambda f, x, w, b: vt.convolution(
            x, w, stride, padding, f, dilation, bias=b, border=border
        ),
        lambda x, w, b: reference.conv(x, transpose_filters(w), b, axes, groups, border),
        *(shape, filters, filters[-1:]),
        channels_last=channels_last,
    )


def make_conv_transpose_case(
    result_shape, filters, stride, padding, dilation=1, border="zeros", channels_last=True
):
    axes = shapes.resolve_axes(result_shape[2:], filters[:-2], stride, padding, dilation)
    groups = result_shape[1] // filters[-2]

    def op(data_format, y, w, b):
        shape = shapes.join_shape(tf.shape(y)[0], result_shape[1], result_shape[2:], channels_last)
        geometry = (shape, stride, padding, data_format, dilation)
        return vt.conv_transpose(y, w, *geometry, bias=b, border=border)

    return make_layout_case(
        op,
        lambda y, w, b: reference.conv_input(y, transpose_filters(w), b, axes, groups, border),
        *(
            (result_shape[0], filters[-1], *[axis.count for axis in axes]),
            filters,
            result_shape[1:2],
        ),
        channels_last=channels_last,
    )


def make_depthwise_case(shape, filters, stride, padding, dilation=1, channels_last=True):
    axes = shapes.resolve_axes(shape[2:], filters[:-2], stride, padding, dilation)
    grouped = (*filters[:-2], 1, -1)
    return make_layout_case(
        lambda f, x, w: vt.depthwise_conv(x, w, stride, padding, f, dilation),
        lambda x, w: reference.conv(x, transpose_filters(w.reshape(grouped)), None, axes, shape[1]),
        *(shape, filters),
        channels_last=channels_last,
    )


def make_pool_case(
    kind,
    shape,
    window,
    stride,
    padding,
    dilation=1,
    rounding="floor",
    channels_last=True,
    **pool_options,
):
    axes = shapes.resolve_axes(shape[2:], window, stride, padding, dilation, rounding)

    def op(data_format, x):
        geometry = (window, stride, padding, data_format)
        options = {"dilations": dilation, "rounding": rounding, **pool_options}
        if isinstance(kind, str):
            return getattr(vt, f"{kind}_pool")(x, *geometry, **options)
        return vt.lp_pool(x, kind, *geometry, **options)

    def oracle(x):
        if kind == "avg" and "border" in pool_options:
            return reference.average_valid(x, axes, **pool_options)[0]
        if kind == "avg":
            count_include_pad = pool_options.get("count_include_pad")
            divisor = pool_options.get("divisor_override")
            return reference.average(x, axes, count_include_pad, divisor)
        if isinstance(kind, str):
            return reference.select(x, axes, kind, **pool_options)[0]
        return reference.average(abs(x) ** kind, axes, divisor=1) ** (1 / kind)

    return make_layout_case(op, oracle, shape, channels_last=channels_last)


def make_adaptive_case(kind, shape, size, channels_last=True):
    axes = shapes.make_adaptive_axes(shape[2:], size)
    return make_layout_case(
        lambda f, x: getattr(vt, f"adaptive_{kind}_pool")(x, size, f),
        lambda x: (
            reference.average(x, axes) if kind == "avg" else reference.select(x, axes, kind)[0]
        ),
        shape,
        channels_last=channels_last,
    )


def make_unpool_case(shape, include_batch, channels_last=True):
    axes = shapes.resolve_axes(shape[2:], 2, 2, "same")

    def op(data_format, x):
        y, argmax = vt.max_pool_with_argmax(x, 2, 2, "SAME", data_format, tf.int32, include_batch)
        return vt.max_unpool(y, argmax, 2, 2, "SAME", data_format, tf.shape(x), include_batch)

    def oracle(x):
        return reference.scatter(*reference.select(x, axes, "max"), shape[2:])

    return make_layout_case(op, oracle, shape, channels_last=channels_last)


def make_unfold_case(
    shape, window, stride, padding, dilation=1, border="zeros", channels_last=True
):
    options = {
        "border": border,
        "data_format": None if channels_last else CHANNELS_FIRST_FORMATS[len(shape)],
    }
    numpy_options = {"dilation": dilation, "border": border, "channels_last": channels_last}
    return Case(
        lambda x: vt.extract_patches(x, window, stride, dilation, padding, **options),
        lambda x: voxwin.unfold(x, window, stride, padding, **numpy_options),
        (shape,),
        channels_last,
    )


def make_fold_case(shape, size, window, stride, padding, channels_last=True, **options):
    data_format = None if channels_last else CHANNELS_FIRST_FORMATS[len(size) + 2]
    return Case(
        lambda p: vt.fold(p, size, window, stride, 1, padding, data_format=data_format, **options),
        lambda p: voxwin.fold(
            p, size, window, stride, padding, channels_last=channels_last, **options
        ),
        (shape,),
        channels_last,
    )


def make_numpy_api_case(name, shape, *args):
    op, oracle = getattr(vt, name), getattr(voxwin, name)
    return Case(lambda x: op(x, *args), lambda x: oracle(x, *args), (shape,), False)


CASES = {
    "conv-same": make_conv_case((2, 3, 5, 6, 7), (3, 3, 3, 3, 4), 1, "same"),
    "conv-strided-first": make_conv_case(
        (2, 3, 8, 7), (3, 2, 3, 2), (2, 3), "same", channels_last=False
    ),
    "conv-grouped": make_conv_case((1, 4, 4, 5, 6), (2, 3, 1, 2, 6), 1, "valid", (1, 2, 1)),
    "conv-causal": make_conv_case((2, 2, 11), (3, 2, 3), 2, "causal", 2),
    "conv-reflect": make_conv_case(
        (2, 2, 3, 6), (3, 3, 2, 2), 1, [(4, 1), (0, 2)], border="reflect"
    ),
    "conv-wrap": make_conv_case(
        (1, 2, 7), (4, 2, 2), 2, "same_lower", border="wrap", channels_last=False
    ),
    "transposed-same": make_conv_transpose_case((2, 3, 6, 5, 4), (2, 2, 2, 3, 2), 2, "same"),
    "transposed-valid": make_conv_transpose_case(
        (2, 2, 10), (3, 2, 3), 2, "valid", channels_last=False
    ),
    "transposed-dilated": make_conv_transpose_case((2, 2, 6, 7), (2, 3, 2, 3), 1, "same", (3, 2)),
    "transposed-grouped": make_conv_transpose_case(
        (1, 4, 7, 8), (2, 3, 2, 6), (2, 1), 1, 2, "edge"
    ),
    "depthwise-1d": make_depthwise_case((2, 3, 9), (3, 3, 2), 2, "same"),
    "depthwise-2d": make_depthwise_case(
        (2, 3, 7, 6), (3, 2, 3, 1), 1, "same", 2, channels_last=False
    ),
    "depthwise-3d": make_depthwise_case((1, 2, 4, 5, 4), (3, 3, 3, 2, 2), (1, 2, 1), "half"),
    "depthwise-3d-strided": make_depthwise_case((2, 2, 5, 5, 4), (2, 3, 3, 2, 1), 2, "same"),
    "max-native": make_pool_case("max", (2, 3, 7, 6), 3, 2, "same"),
    "max-dilated": make_pool_case("max", (2, 2, 6, 7, 5), 2, 2, 1, 2, "ceil", channels_last=False),
    "min": make_pool_case("min", (2, 3, 10), 3, 2, "valid", rounding="round"),
    "median": make_pool_case("median", (2, 2, 5, 6), (3, 2), 1, "same"),
    "avg-native": make_pool_case("avg", (2, 3, 7), 3, 2, "same", channels_last=False),
    "avg-3d": make_pool_case("avg", (1, 2, 5, 6, 4), 3, 2, "same"),
    "avg-padded": make_pool_case(
        "avg", (2, 2, 6, 7), 3, 2, 1, 1, "ceil_keep", count_include_pad=True
    ),
    "avg-divisor": make_pool_case("avg", (2, 2, 9), 2, 3, "full", 2, divisor_override=5),
    "median-edge": make_pool_case(
        "median", (2, 2, 5, 6), 3, 1, "same", border="edge", skip_nan=True
    ),
    "avg-wrap": make_pool_case("avg", (2, 2, 7), 3, 2, "same", border="wrap", skip_nan=True),
    "lp": make_pool_case(3, (2, 2, 5, 6), 2, 2, "same"),
    "adaptive-max": make_adaptive_case("max", (2, 2, 7, 3), (3, 5), channels_last=False),
    "adaptive-avg": make_adaptive_case("avg", (1, 2, 5, 4, 7), (2, None, 3)),
    "global-max": make_adaptive_case("max", (2, 3, 4, 5), 1),
    "global-avg": make_adaptive_case("avg", (2, 3, 4, 5), 1, channels_last=False),
    "unpool": make_unpool_case((2, 3, 5, 4, 3), include_batch=True),
    "unpool-first": make_unpool_case((2, 3, 5, 4), include_batch=False, channels_last=False),
    "unfold": make_unfold_case((2, 5, 6, 7, 2), 2, (1, 2, 4), "same", 2),
    "unfold-first": make_unfold_case(
        (2, 3, 4, 5), (3, 2), 2, 5, border="symmetric", channels_last=False
    ),
    "fold": make_fold_case((2, 3, 4, 18), (5, 7), 3, 2, "same", border="reflect"),
    "fold-mean": make_fold_case((2, 6, 3), (10,), 3, 3, 0, channels_last=False, reduce="mean"),
    "fold-flat-hann": make_fold_case((1, 12, 16), (3, 4, 3), 2, 1, 0, weights="hann"),
    "fold-weights-first": make_fold_case(
        (1, 6, 4), (6,), 3, 1, 0, channels_last=False, weights=[1, 3, 2]
    ),
    "neibs-wrapped": make_numpy_api_case("images2neibs", (2, 3, 5, 7), 3, 2, "wrap_centered"),
    "neibs": make_numpy_api_case("images2neibs", (2, 3, 5, 7), (2, 3), None, "ignore_borders"),
    "neibs2images": make_numpy_api_case(
        "neibs2images", (24, 6), (2, 3), (2, 3, 5, 7), "ignore_borders"
    ),
    "openvino": make_numpy_api_case(
        "extract_image_patches", (2, 3, 6, 7), (2, 3), 2, (2, 1), "same_lower"
    ),
}
parametrize_cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def make_inputs(case, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in case.shapes]


def make_dynamic_specs(case, dtype=tf.float64):
    """Return specs in which only the channel count of the data is static."""
    data, *others = case.shapes
    channel_axis = len(data) - 1 if case.channels_last else 1
    relaxed = [size if i == channel_axis else None for i, size in enumerate(data)]
    return [tf.TensorSpec(shape, dtype) for shape in (relaxed, *others)]


def trace_function(function, **options):
    return tf.function(lambda *inputs: function(*inputs), autograph=False, **options)


def wrap_with_derivatives(op):
    """Wrap ``op`` to return its output and the first- and second-order gradients of a loss."""

    def run(*inputs):
        with tf.GradientTape() as outer:
            outer.watch(inputs)
            with tf.GradientTape() as inner:
                inner.watch(inputs)
                y = op(*inputs)
                loss = tf.reduce_sum(tf.sin(y))
            first = inner.gradient(loss, inputs)
            penalty = tf.add_n([tf.reduce_sum(tf.sin(tensor)) for tensor in first])
        return [y, *first, *outer.gradient(penalty, inputs)]

    return run


@functools.cache
def run_eagerly(name):
    case = CASES[name]
    return wrap_with_derivatives(case.op)(*map(tf.constant, make_inputs(case)))


def compute_finite_difference(function, inputs, directions, step=1e-6):
    upper, lower = (
        function(*[x + s * d for x, d in zip(inputs, directions, strict=True)])
        for s in (step, -step)
    )
    return (upper - lower) / (2 * step)


def compute_dot_product(gradients, directions):
    return sum(np.vdot(g, d) for g, d in zip(gradients, directions, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_op_values_and_second_order_gradients_match_reference(name):
    case = CASES[name]
    inputs, directions, input_count = make_inputs(case), make_inputs(case, 1), len(case.shapes)
    y, *gradients = run_eagerly(name)
    np.testing.assert_allclose(y, case.oracle(*inputs), atol=1e-11, strict=True)

    def compute_penalty(*arrays):
        results = wrap_with_derivatives(case.op)(*map(tf.constant, arrays))
        return sum(np.sin(tensor).sum() for tensor in results[1 : input_count + 1])

    first = compute_finite_difference(
        lambda *arrays: np.sin(case.oracle(*arrays)).sum(), inputs, directions
    )
    assert compute_dot_product(gradients[:input_count], directions) == pytest.approx(
        first, rel=1e-6
    )
    second = compute_finite_difference(compute_penalty, inputs, directions, 1e-7)
    assert compute_dot_product(gradients[input_count:], directions) == pytest.approx(
        second, rel=1e-4
    )


def assert_matches_eager(results, name):
    for result, expected in zip(results, run_eagerly(name)[: len(results)], strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-8, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_graph_with_dynamic_sizes_matches_eager(name):
    case = CASES[name]
    function = trace_function(
        wrap_with_derivatives(case.op), input_signature=make_dynamic_specs(case)
    )
    assert_matches_eager(function(*make_inputs(case)), name)
    assert (
        b"PyFunc" not in function.get_concrete_function().graph.as_graph_def().SerializeToString()
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_native_ops_in_graph_have_second_order_gradients(name, pop_kernel_names, request):
    case = CASES[name]
    run_eagerly(name), pop_kernel_names()
    set_options = tf.config.optimizer.set_experimental_options
    request.addfinalizer(lambda: set_options({"implementation_selector": True}))
    set_options({"implementation_selector": False})
    function = trace_function(
        wrap_with_derivatives(case.op), input_signature=make_dynamic_specs(case)
    )
    assert_matches_eager(function(*make_inputs(case)), name)
    assert pop_kernel_names() == []


# These cases take seconds to compile with XLA, and other cases cover their component ops.
SLOW_XLA_CASES = {"lp", "max-dilated", "unpool", "adaptive-avg", "avg-3d", "fold-flat-hann"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_XLA_CASES)) for name in CASES],
)
def test_xla_matches_eager(name):
    case = CASES[name]

    def compute_first_order(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = case.op(*inputs)
            loss = tf.reduce_sum(tf.sin(y))
        return [y, *tape.gradient(loss, inputs)]

    function = trace_function(
        compute_first_order, input_signature=make_dynamic_specs(case), jit_compile=True
    )
    assert_matches_eager(function(*make_inputs(case)), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_lowering_has_second_order_gradients(name, monkeypatch):
    run_eagerly(name)
    monkeypatch.setattr(private, "get_eager_device_type", lambda: "GPU")
    case = CASES[name]
    assert_matches_eager(wrap_with_derivatives(case.op)(*map(tf.constant, make_inputs(case))), name)


@parametrize_cases
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_static_shape_is_exact(case, jit_compile):
    specs = [tf.TensorSpec(shape, tf.float64) for shape in case.shapes]
    concrete = trace_function(case.op, jit_compile=jit_compile).get_concrete_function(*specs)
    assert concrete.output_shapes == case.oracle(*make_inputs(case)).shape


@parametrize_cases
@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16])
def test_narrow_floats_are_computed_in_float32(case, dtype):
    inputs = [tf.cast(x, dtype) for x in make_inputs(case)]
    expected = case.oracle(*[x.numpy().astype(np.float64) for x in inputs])
    y = case.op(*inputs)
    assert y.dtype == dtype
    rounding = {tf.float32: 0, tf.float16: 2**-11, tf.bfloat16: 2**-8}[dtype]
    np.testing.assert_allclose(y.numpy().astype(np.float64), expected, rounding, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in CASES if name != "neibs2images"])
def test_empty_batch_gives_empty_output_and_zero_gradients(name):
    case = CASES[name]
    data, *others = map(tf.constant, make_inputs(case))
    y, dx, *rest = wrap_with_derivatives(case.op)(data[:0], *others)
    assert y.shape == (0, *run_eagerly(name)[0].shape[1:])
    assert dx.shape == data[:0].shape
    assert not any(tensor.numpy().any() for tensor in rest)


RUN_SAVED = """
import sys
import numpy as np
import tensorflow as tf

sys.modules["voxwin"] = sys.modules["voxwin_tf"] = None
saved, arrays = tf.saved_model.load(sys.argv[1]), np.load(sys.argv[2], allow_pickle=True).item()
for name, (inputs, expected) in arrays.items():
    np.testing.assert_allclose(saved.ops[name](*inputs), expected, atol=2e-5, err_msg=name)
"""


def test_saved_model_runs_without_voxwin_or_onednn(tmp_path):
    module, arrays = tf.Module(), {}
    module.ops = {}
    for name, case in CASES.items():
        module.ops[name] = trace_function(
            case.op, input_signature=make_dynamic_specs(case, tf.float32)
        )
        inputs = [x.astype(np.float32) for x in make_inputs(case)]
        arrays[name] = inputs, case.oracle(*inputs)
    module.ops["conv-same"](*arrays["conv-same"][0])  # saving must not reuse this trace
    tf.saved_model.save(module, tmp_path / "model")
    np.save(tmp_path / "arrays.npy", arrays)
    assert b"PyFunc" not in (tmp_path / "model/saved_model.pb").read_bytes()
    command = [sys.executable, "-c", RUN_SAVED, tmp_path / "model", tmp_path / "arrays.npy"]
    subprocess.run(command, check=True, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"})
