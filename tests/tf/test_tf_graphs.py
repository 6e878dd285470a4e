"""Interaction of the ops with TensorFlow's pruning, copies, transforms and saving."""

import gc

import numpy as np
import pytest
import tensorflow as tf
import voxwin_tf as vt
from tensorflow.python.ops.script_ops import EagerFunc

import voxwin


@pytest.fixture
def x(rng):
    return tf.constant(rng.standard_normal((2, 4, 5, 2)), tf.float32)


@pytest.fixture
def w(rng):
    return tf.Variable(rng.standard_normal((3, 3, 2, 2)), dtype=tf.float32)


def run_network(nn, x, w):
    y = tf.tanh(nn.conv2d(x, w, 1, "SAME"))
    return nn.max_pool2d(y, 2, 2, "SAME") * nn.avg_pool2d(y, 3, 2, "SAME")


def assert_matches_native(function, *inputs):
    """The first argument of ``function`` is the module: ``tf.nn`` or ``voxwin_tf``."""
    actual, expected = (tf.nest.flatten(function(nn, *inputs)) for nn in (vt, tf.nn))
    for a, b in zip(actual, expected, strict=True):
        assert np.abs(b).max() > 0
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True)


def get_address(tensor):
    return np.asarray(tensor).ctypes.data


def test_graph_computes_only_returned_gradients(x, w, pop_kernel_names):
    bias = tf.Variable([1.0, 2.0])

    @tf.function
    def compute_gradient(x, source):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = vt.conv2d(x, w, 1, "SAME", bias=bias)
        return tape.gradient(y, [x, w, bias][source], output_gradients=y)

    for source, kernel in enumerate(["conv_input", "conv_weight", "conv_bias"]):
        tf.function(lambda x, source=source: compute_gradient(x, source) + 1)(x)
        assert pop_kernel_names() == sorted(["conv", kernel])


def test_eager_computes_only_watched_gradients(x, w, pop_kernel_names):
    with tf.GradientTape() as tape:
        y = vt.conv2d(x, w, 1, "SAME")
    tape.gradient(y, w)
    assert pop_kernel_names() == ["conv", "conv_weight"]


@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_max_pool_computes_indices_only_under_tape(run, x, kernel_calls):
    def run_step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = vt.max_pool(x, 2, 2, "SAME")
        return y, tape.gradient(y, x)

    run(lambda x: vt.max_pool(x, 2, 2, "SAME"))(x)
    run(run_step)(x)
    assert [call.name for call in kernel_calls] == ["select", "select_with_indices", "scatter"]
    assert (
        kernel_calls[2].operands[1].dtype == np.int32
        and kernel_calls[2].params == kernel_calls[1].params
    )


@pytest.mark.parametrize("size", [8, 256])
@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_conv2d_copies_neither_inputs_nor_output(run, size, w, kernel_calls):
    x = tf.random.stateless_normal((1, size, size, 2), (0, 0))
    y = run(lambda x: vt.conv2d(x, w, 1, "SAME"))(x)
    [call] = kernel_calls
    assert [a.ctypes.data for a in call.operands[:2]] == [get_address(x), get_address(w.value())]
    assert call.result_addresses == [get_address(y)]


def test_py_function_skips_result_conversion(x, monkeypatch, pop_kernel_names):
    monkeypatch.delattr(EagerFunc, "_convert")
    pooled = tf.function(lambda x: vt.min_pool(x, 1, 1, "VALID"))(x)
    np.testing.assert_array_equal(pooled, x)
    assert pop_kernel_names() == ["select"]


def test_relu_reuses_large_conv_output_buffer(w, kernel_calls):
    y = tf.function(lambda x: tf.nn.relu(vt.conv2d(x, w, 1, "SAME")))(tf.ones((1, 1024, 1024, 2)))
    assert kernel_calls[0].result_addresses == [get_address(y)]


def test_static_shapes_are_as_specific_as_native(w):
    def infer_shapes(nn, spec):
        def apply_ops(x):
            y = nn.conv2d(x, w, 2, "SAME")
            return [
                y,
                nn.max_pool2d(x, 2, 2, "VALID"),
                nn.avg_pool2d(x, 3, 2, "SAME"),
                *nn.max_pool_with_argmax(x, 2, 2, "SAME"),
                nn.conv2d_transpose(y, w, tf.shape(x), 2),
                nn.depthwise_conv2d(x, w, [1, 1, 1, 1], "VALID"),
            ]

        return tf.function(apply_ops, autograph=False).get_concrete_function(spec).output_shapes

    for shape in [(None, 8, None, 2), (3, None, 9, None), None]:
        spec = tf.TensorSpec(shape)
        for actual, expected in zip(infer_shapes(vt, spec), infer_shapes(tf.nn, spec), strict=True):
            assert actual.is_subtype_of(expected)


@pytest.mark.parametrize("scale", [1, 1e30], ids=["plain", "powers overflow"])
@pytest.mark.parametrize("padding", ["SAME", 1])
def test_lp_pool_with_border_supports_dynamic_sizes(x, scale, padding):
    def compute_norm(x):
        return vt.lp_pool(x, 3, 3, 2, padding, border="wrap")

    traced = tf.function(compute_norm, input_signature=[tf.TensorSpec([None] * 4)])
    np.testing.assert_allclose(traced(x * scale) / scale, compute_norm(x), rtol=1e-5)


def test_conv2d_trace_supports_dynamic_sizes_channels_and_filters(rng):
    spec = tf.TensorSpec([None] * 4)
    conv = tf.function(lambda x, w: vt.conv2d(x, w, 2, "VALID"), input_signature=[spec, spec])
    for sizes, filters in [((1, 5, 6, 2), (3, 2, 2, 4)), ((2, 7, 4, 6), (1, 3, 3, 2))]:
        x, w = rng.random(sizes, np.float32), rng.random(filters, np.float32)
        np.testing.assert_allclose(conv(x, w), tf.nn.conv2d(x, w, 2, "VALID"), rtol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="axis 0 spans 9 elements"):
        conv(x, tf.ones((9, 1, 6, 1)))


def test_conv2d_transpose_rejects_runtime_shape_mismatch_before_kernel(w, pop_kernel_names):
    @tf.function(input_signature=[tf.TensorSpec([None, None, None, 2])])
    def convolve_transposed(y):
        return vt.conv2d_transpose(y, w, [1, 8, 8, 2], 2)

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"shape \(1, 4, 4, 2\)"):
        convolve_transposed(tf.ones((1, 3, 4, 2)))
    assert pop_kernel_names() == []


def test_tape_gradients_through_tf_function_match_native(x, w):
    def compute_second_order(nn):
        spec = tf.TensorSpec([None, None, None, 2])
        function = tf.function(lambda x: run_network(nn, x, w), input_signature=[spec])
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = function(x)
            dx = inner.gradient(y, x)
        return dx, outer.gradient(dx, w)

    assert_matches_native(compute_second_order)


def test_symbolic_gradients_match_native(x, w):
    @tf.function
    def compute_second_order(nn, x):
        [dx] = tf.gradients(run_network(nn, x, w), x)
        return dx, tf.gradients(dx, w)

    assert_matches_native(compute_second_order, x)


def test_second_order_gradients_through_cond_match_native(x, w):
    @tf.function
    def compute_second_order(nn, x):
        y = tf.cond(tf.reduce_max(x) > 0, lambda: run_network(nn, x, w), lambda: x[:, ::2, ::2])
        [dx] = tf.gradients(y, x)
        return tf.gradients(dx, w)

    assert_matches_native(compute_second_order, x)


def test_gradients_through_loop_and_cond_match_native(x, w):
    @tf.function
    def compute_gradient(nn, x):
        with tf.GradientTape() as tape:
            for i in tf.range(3):
                x = nn.max_pool2d(x, 2, 1, "SAME") if i == 1 else nn.conv2d(x, w, 1, "SAME")
        return tape.gradient(x, w)

    assert_matches_native(compute_gradient, x)


@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_forward_mode_matches_native(run, x, w):
    @run
    def compute_tangent(nn):
        with tf.autodiff.ForwardAccumulator(x, tf.sin(x)) as accumulator:
            y = run_network(nn, x, w)
        return accumulator.jvp(y)

    assert_matches_native(compute_tangent)


def compute_jacobians(nn, x, w):
    with tf.GradientTape() as outer:
        with tf.GradientTape(persistent=True) as inner:
            inner.watch(x)
            y = run_network(nn, x, w)
        input_jacobian = inner.jacobian(y, x)
        penalty = tf.reduce_sum(input_jacobian**2)
    return input_jacobian, inner.batch_jacobian(y, x), outer.gradient(penalty, w)


@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_jacobians_and_their_gradients_match_native(run, x, w):
    assert_matches_native(run(compute_jacobians), x, w)


def test_hessian_matches_native(x, w):
    def compute_hessian(nn):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                y = tf.tanh(nn.conv2d(x, w, 1, "SAME"))
            dw = inner.gradient(y, w)
        return outer.jacobian(dw, w)

    assert_matches_native(compute_hessian)


def test_vectorized_map_gradients_match_native(x, w):
    @tf.function(input_signature=[tf.TensorSpec([None, None, None, 2])])
    def compute_traced_gradient(batch):
        return compute_gradient(vt, batch)

    def compute_gradient(nn, batch):
        with tf.GradientTape() as tape:
            y = tf.vectorized_map(
                lambda example: run_network(nn, example[None], w) + run_network(nn, x, w), batch
            )
        return tape.gradient(y, w)

    np.testing.assert_allclose(
        compute_traced_gradient(x), compute_gradient(tf.nn, x), rtol=1e-4, atol=1e-4
    )


def test_vectorized_map_supports_unrelated_py_function():
    doubled = tf.vectorized_map(lambda v: tf.py_function(lambda v: 2 * v, [v], v.dtype), tf.ones(3))
    assert doubled.numpy().tolist() == [2, 2, 2]


def test_trace_runs_after_inner_function_is_collected():
    outer = tf.function(lambda x: tf.function(lambda x: vt.max_pool(x, 2, 2, "VALID"))(x))
    x = tf.constant([[[1], [5]]])
    outer(x)
    gc.collect()
    assert outer(x).numpy().item() == 5


def test_saved_model_differentiates_natively_and_original_still_runs_kernels(
    tmp_path, x, w, pop_kernel_names
):
    module = tf.Module()
    module.w = w
    module.run = tf.function(
        lambda x: run_network(vt, x, w), input_signature=[tf.TensorSpec(x.shape)]
    )
    tf.saved_model.save(module, tmp_path)
    gradients = []
    for model, uses_kernels in [(tf.saved_model.load(tmp_path), False), (module, True)]:
        with tf.GradientTape() as tape:
            y = model.run(x)
        gradients.append(tape.gradient(y, model.w))
        assert bool(pop_kernel_names()) == uses_kernels
    np.testing.assert_allclose(*gradients, rtol=1e-4, atol=1e-5)


def get_op_types(function, *inputs):
    graph = tf.function(function).get_concrete_function(*inputs).graph
    return {operation.type for operation in graph.get_operations()}


def test_gpu_placement_uses_native_ops(x, w, monkeypatch):
    def trace_on_device(device):
        def run(x):
            with tf.device(device):
                return run_network(vt, x, w)

        return get_op_types(run, x)

    native_ops = {"Conv2D", "MaxPool", "AvgPool"}
    assert trace_on_device("GPU:0") >= native_ops
    devices = [*tf.config.get_visible_devices(), tf.config.PhysicalDevice("/GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda: devices)
    assert trace_on_device("") >= native_ops
    assert not trace_on_device("CPU") & native_ops


def test_kernel_uses_voxwin_thread_count(x, kernel_calls, monkeypatch):
    monkeypatch.setattr(
        voxwin.runtime.threads, "_default", voxwin.runtime.threads.ThreadSettings(3)
    )
    vt.avg_pool(x, 2, 2, "SAME")
    assert [call.settings.threads for call in kernel_calls] == [3]


MIRRORED_STRATEGY_SCRIPT = """
import sys
import keras, numpy as np, tensorflow as tf
import voxwin, voxwin_tf
from voxwin.ops import OpDef, fallback

fallback.MIN_WORK.clear()
assert "torch" not in sys.modules
tf.config.threading.set_inter_op_parallelism_threads(1)
tf.config.threading.set_intra_op_parallelism_threads(2)
voxwin.set_num_threads(5)
[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
x = np.random.default_rng(0).random((4, 128, 128, 2), np.float32)
run, batches = OpDef.run, []

def spy(op, params, operands, allocate, settings):
    if op.name == "conv_weight":
        batches.append((len(operands[0]), settings.threads))
    return run(op, params, operands, allocate, settings)

OpDef.run = spy

def train_model(convert):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        layers = [keras.layers.Conv2D(4, 3), keras.layers.MaxPooling2D()]
        model = convert(keras.Sequential([keras.Input(x.shape[1:]), *layers]))
        model.compile("sgd", "mse")
    model.fit(x, np.ones((4, 63, 63, 4)), batch_size=4, shuffle=False, verbose=0)
    return model.get_weights()[0]

actual, expected = train_model(voxwin_tf.convert), train_model(lambda model: model)
np.testing.assert_allclose(actual, expected, atol=1e-6)
assert batches == [(2, 2), (2, 2)], batches
"""


def test_mirrored_strategy_trains_on_logical_cpus_with_capped_threads(run_python):
    run_python(MIRRORED_STRATEGY_SCRIPT)


def test_import_error_without_tensorflow_names_extra(run_python):
    run_python(
        "import sys, pytest\n"
        "sys.modules['tensorflow'] = None\n"
        "with pytest.raises(ImportError, match=r'voxwin\\[tensorflow\\]'):\n"
        "    import voxwin_tf"
    )
