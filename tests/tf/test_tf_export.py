"""Functions traced for the kernels can still be compiled, frozen, saved and exported."""

import gc

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
import voxwin_tf as vt
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

native = keras.layers


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 6, 7, 2), np.float32)


@pytest.fixture
def model():
    keras.utils.set_random_seed(0)
    layers = [
        native.Conv2D(4, 3, padding="same", activation="tanh"),
        native.Conv2D(4, 2, groups=2),
        native.SeparableConv2D(3, 2, padding="same"),
        native.MaxPooling2D(2, 1),
        native.Conv2DTranspose(3, 2, 2),
        native.Conv2DTranspose(2, 2, dilation_rate=2),
        native.AveragePooling2D(3, 2, "same"),
        native.AdaptiveMaxPooling2D((4, 5)),
        vt.layers.MedianPooling2D(2, 1, "same"),
        vt.layers.ExtractPatches(2, 1, padding="same", border="reflect"),
        vt.layers.Fold((4, 5), 2, 1, padding="same", reduce="mean"),
        native.AdaptiveAveragePooling2D(3),
    ]
    return vt.convert(keras.Sequential([keras.Input((6, 7, 2)), *layers]))


@pytest.fixture
def traced(model, x, pop_kernel_names):
    """A function that has already run on the kernels."""
    function = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec(model.input_shape)])
    function(x)
    assert {"fused", "select", "average", "unfold", "fold"} == set(pop_kernel_names())
    return function


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_onnx_export_matches_model(model, x, tmp_path):
    expected = model.predict(x, verbose=0)
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    onnx.checker.check_model(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], expected)


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter")
def test_litert_export_matches_model(model, x, tmp_path):
    model.export(str(tmp_path / "model.tflite"), format="litert", verbose=False)
    interpreter = tf.lite.Interpreter(str(tmp_path / "model.tflite"))
    run = interpreter.get_signature_runner(min(interpreter.get_signature_list()))
    [name] = run.get_input_details()
    [y] = run(**{name: x[:1]}).values()
    assert_close(y, model(x[:1]))


def test_frozen_graph_contains_only_native_ops(model, traced, x, pop_kernel_names):
    frozen = convert_variables_to_constants_v2(traced.get_concrete_function())
    graph = frozen.graph.as_graph_def()
    assert {"Conv2D", "MaxPool", "AvgPool"} <= {node.op for node in graph.node}
    assert b"PyFunc" not in graph.SerializeToString()
    [y] = frozen(tf.constant(x))
    assert pop_kernel_names() == []
    assert_close(y, model(x))


def test_xla_compiles_pretraced_function_and_its_gradient(model, traced, x, pop_kernel_names):
    def run_step(x):
        with tf.GradientTape() as tape:
            y = traced(x)
        return [y, *tape.gradient(y, model.weights)]

    x, pretraced = tf.constant(x), tf.function(run_step)
    expected = pretraced(x)
    assert "conv_weight" in pop_kernel_names()
    for function in (run_step, pretraced):
        compiled = tf.function(lambda x, function=function: function(x), jit_compile=True)
        for a, b in zip(compiled(x), expected, strict=True):
            assert_close(a, b)
    assert pop_kernel_names() == []


RUN_SAVED = """
import sys
import numpy as np
import tensorflow as tf

sys.modules["voxwin"] = sys.modules["voxwin_tf"] = None
saved, arrays = tf.saved_model.load(sys.argv[1]), np.load(sys.argv[1] + "/arrays.npz")
x = tf.constant(arrays["x"])
with tf.GradientTape() as tape:
    tape.watch(x)
    y = saved.run(x)
np.testing.assert_allclose(y, arrays["y"], atol=1e-5)
np.testing.assert_allclose(tape.gradient(y, x), arrays["dx"], atol=1e-5)
"""


def test_saved_concrete_function_runs_and_differentiates_without_voxwin(
    model, traced, x, tmp_path, run_python
):
    module, x = tf.Module(), tf.constant(x)
    module.weights = [weight.value for weight in model.weights]
    module.run = traced.get_concrete_function()
    tf.saved_model.save(module, tmp_path, signatures=module.run)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
    np.savez(tmp_path / "arrays.npz", x=x, y=y, dx=tape.gradient(y, x))
    run_python(RUN_SAVED, tmp_path)


def test_saved_model_lowers_pretraced_function_in_cond(tmp_path):
    x = tf.constant([[[1], [5], [2]]])
    pool = tf.function(lambda x: vt.max_pool(x, 2, 1, "SAME")).get_concrete_function(x)
    branching = tf.function(lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: pool(x), lambda: x))
    tf.saved_model.save(tf.Module(), tmp_path, branching.get_concrete_function(x))
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    [y] = tf.saved_model.load(tmp_path).signatures["serving_default"](x).values()
    assert np.ravel(y).tolist() == [5, 5, 2]


def test_conv_without_lowering_runs_but_raises_on_save(tmp_path):
    spec = tf.TensorSpec([None] * 3)
    conv = tf.function(lambda x, w: vt.conv1d(x, w, 1, "CAUSAL")).get_concrete_function(spec, spec)
    assert np.ravel(conv(tf.ones((1, 3, 1)), tf.ones((2, 1, 1)))).tolist() == [1, 2, 2]
    with pytest.raises(ValueError, match="filters must have known sizes"):
        tf.saved_model.save(tf.Module(), tmp_path, conv)


def test_traces_with_different_params_use_separate_kernels():
    x = tf.constant([[[1.0], [5.0], [2.0]]])
    functions = [
        tf.function(lambda x, pool=pool: pool(x, 3, 1, "VALID"), autograph=False)
        for pool in (vt.max_pool, vt.min_pool, vt.median_pool)
    ]
    traces = [function.get_concrete_function(x) for function in functions]
    keras.backend.clear_session()
    gc.collect()
    assert [trace(x).numpy().item() for trace in traces] == [5, 1, 2]
