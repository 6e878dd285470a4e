"""Input validation, debugger support, and tolerance of missing private TensorFlow names."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import voxwin_tf as vt

X, W = np.ones((1, 4, 2), np.float32), np.ones((2, 2, 2), np.float32)
parametrize_modes = pytest.mark.parametrize(
    "run", [lambda f: f, tf.function], ids=["eager", "graph"]
)

TORCH_BACKEND_SCRIPT = """
import os
os.environ["KERAS_BACKEND"] = "torch"
import keras, pytest, voxwin_tf

layers = [cls for cls in vars(voxwin_tf.layers).values() if isinstance(cls, type)]
layers = [cls for cls in layers if issubclass(cls, keras.Layer) and "voxwin" in cls.__module__]
assert len(layers) > 35
for call in [*layers, lambda: voxwin_tf.convert(keras.Sequential())]:
    with pytest.raises(ValueError, match="not 'torch': set KERAS_BACKEND=tensorflow"):
        call()
"""


def test_layers_and_convert_reject_other_keras_backend(run_python):
    run_python(TORCH_BACKEND_SCRIPT)


def test_keras_2_model_raises_error_naming_tf_keras():
    legacy_class = type("Model", (), {"__module__": "tf_keras.src.engine.training"})
    value = type("Network", (legacy_class,), {})()
    for call in (vt.convert, vt.revert, vt.layers.Conv1D(1, 1), vt.global_max_pool):
        with pytest.raises(TypeError, match="needs Keras 3, but this Network is from tf_keras"):
            call(value)


def mask_first_element(array):
    return np.ma.masked_array(array, np.arange(np.size(array)).reshape(np.shape(array)) == 0)


MASKED_CALLS = [
    ("input", lambda: vt.avg_pool(mask_first_element(X), 2, 2, "VALID")),
    ("input", lambda: vt.max_pool(list(mask_first_element(X)), 2, 2, "VALID")),
    ("input", lambda: vt.conv1d(mask_first_element(X), W, 1, "SAME")),
    ("filters", lambda: vt.conv1d(X, mask_first_element(W), 1, "SAME")),
    ("bias", lambda: vt.conv1d(X, W, 1, "SAME", bias=mask_first_element(W[0, 0]))),
    ("value", lambda: vt.bias_add(mask_first_element(X), W[0, 0])),
    ("argmax", lambda: vt.max_unpool(X, mask_first_element(X.astype(int)), 2, 2, "VALID")),
    ("images", lambda: vt.extract_patches(mask_first_element(X), 2, 1, 1, "VALID")),
    ("patches", lambda: vt.fold(mask_first_element(X), [5], 2, 1, 1, "VALID")),
    ("weights", lambda: vt.fold(X, [5], 2, 1, 1, "VALID", weights=mask_first_element([1, 2]))),
    ("inputs", lambda: vt.layers.AveragePooling1D(2)(mask_first_element(X))),
    ("inputs", lambda: vt.convert(keras.layers.Conv1D(1, 1))(inputs=mask_first_element(X))),
]


@pytest.mark.parametrize(("name", "call"), MASKED_CALLS)
def test_ops_and_layers_reject_masked_elements(name, call):
    with pytest.raises(ValueError, match=f"{name} has masked elements"):
        call()


def test_avg_pool_accepts_masked_array_without_masked_elements():
    np.testing.assert_array_equal(vt.avg_pool(np.ma.masked_array(X), 2, 2, "VALID"), X[:, :2])


def test_gradient_is_unaffected_by_later_variable_reshape():
    x, w = (tf.Variable(array, shape=[None] * 3) for array in (X, W))
    with tf.GradientTape(persistent=True) as tape:
        y = vt.max_pool(vt.conv1d(x, w, 1, "SAME"), 2, 2, "VALID")
    expected = tape.gradient(y, [x, w])
    x.assign(tf.zeros((3, 1, 64)))
    w.assign(tf.zeros((1, 64, 64)))
    for a, b in zip(tape.gradient(y, [x, w]), expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_variable_reshape_in_graph_gives_correct_result_or_raises():
    x = tf.Variable(X, shape=[None] * 3)

    @tf.function
    def pool():
        y = vt.max_pool(x, 2, 2, "VALID")
        x.assign(tf.zeros((3, 64, 64)))
        return y

    try:
        np.testing.assert_array_equal(pool(), X[:, :2], strict=True)
    except tf.errors.InvalidArgumentError as error:  # tf.shape may run after the assignment
        assert "must have shape (1, 64, 2), got (1, 4, 2)" in error.message


def make_gradient_function(op):
    def compute_gradient(x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = op(x)
        return tape.gradient(y, x, dy)

    return compute_gradient


# In each case, the second operand's shape is incompatible with X.
SHAPE_MISMATCHES = [
    (lambda x, bias: vt.conv1d(x, W, 1, "SAME", bias=bias), (64,)),
    (lambda x, w: vt.conv1d(x, w, 1, "SAME"), (2, 3, 2)),
    (lambda x, w: vt.conv1d_transpose(x, w, [1, 4, 2], 1), (2, 2, 64)),
    (lambda x, y: vt.conv1d_transpose(y, W, [1, 4, 2], 1), (3, 4, 2)),
    (lambda x, p: vt.fold(p, tf.shape(x)[1:2], 2, 1, 1, "VALID"), (1, 2, 4)),
    (lambda x, i: vt.max_unpool(x, -tf.cast(i, tf.int64), 2, 2, "VALID"), (1, 1, 2)),
    (make_gradient_function(lambda x: vt.conv1d(x, W, 1, "SAME")), (1, 4, 1)),
    (make_gradient_function(lambda x: vt.avg_pool(x, 2, 2, "VALID")), (1, 1, 2)),
    (make_gradient_function(lambda x: vt.max_pool(x, 2, 2, "VALID")), (3, 2, 2)),
    (make_gradient_function(lambda x: vt.extract_patches(x, 2, 2, 1, "VALID")), (1, 2, 2)),
]


@pytest.mark.parametrize(("op", "shape"), SHAPE_MISMATCHES)
def test_graph_rejects_wrong_operand_shape_at_run_time(op, shape):
    specs = [tf.TensorSpec([None] * 3), tf.TensorSpec([None] * len(shape))]
    function = tf.function(op, autograph=False).get_concrete_function(*specs)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"shape|channels|grid"):
        function(tf.constant(X), tf.ones(shape))


@pytest.fixture
def checked_numerics():
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


@parametrize_modes
@pytest.mark.parametrize("size", [8, 2**21])
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
def test_check_numerics_checks_results_and_ignores_uninitialized_memory(run, size, dtype, request):
    x, nan = (tf.fill((1, size, 1), tf.constant(value, dtype)) for value in (1.0, np.nan))
    for _ in range(3):  # leaves NaNs in the memory that the next output reuses
        vt.max_pool(nan, 1, 1, "VALID")
    large = tf.fill(x.shape, tf.constant(3e38, dtype))
    request.getfixturevalue("checked_numerics")
    sum_windows = run(lambda x: vt.avg_pool(x, 2, 1, "SAME", divisor_override=1))
    assert sum_windows(x)[0, 0, 0] == 2
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\+Inf"):
        sum_windows(large)


@pytest.mark.parametrize(
    "module",
    [
        "eager.context",
        "ops.control_flow_util",
        "ops.gradients_util",
        "saved_model.save_context",
    ],
)
def test_ops_run_without_optional_private_module(module, monkeypatch, tmp_path, pop_kernel_names):
    def run_step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = vt.max_pool(vt.conv1d(x, W, 1, "SAME"), 2, 2, "VALID")
        return tape.gradient(y, x)

    x = tf.reshape(tf.range(8.0), X.shape)
    expected = run_step(x)
    pop_kernel_names()
    # TensorFlow has already imported the module, so only voxwin sees the empty replacement.
    monkeypatch.setitem(sys.modules, f"tensorflow.python.{module}", type(sys)(module))
    for function in (run_step, tf.function(run_step, autograph=False)):
        np.testing.assert_array_equal(function(x), expected)
        assert "conv_input" in pop_kernel_names()
    np.testing.assert_array_equal(
        tf.function(run_step, autograph=False, jit_compile=True)(x), expected
    )
    traced = tf.function(run_step, autograph=False, input_signature=[tf.TensorSpec(x.shape)])
    tf.saved_model.save(tf.Module(), tmp_path, traced)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()


def test_dataset_runs_without_private_set_func_list_attr(monkeypatch):
    monkeypatch.delattr(tf.Operation, "_set_func_list_attr")
    [y] = tf.data.Dataset.from_tensors(X).map(lambda x: vt.avg_pool(x, 2, 2, "VALID"))
    np.testing.assert_array_equal(y, X[:, :2])
