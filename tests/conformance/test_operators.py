"""Values, shapes and gradients of every operator, in every framework that supports it."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import torch
import voxwin_tf
import voxwin_torch
from conformance.operators import NATIVE_TENSORFLOW, OPERATORS, TensorFlowOps

# Relative to the largest expected value.
TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}

all_operators = pytest.mark.parametrize("name", OPERATORS)
numpy_operators = pytest.mark.parametrize(
    "name", [name for name in OPERATORS if OPERATORS[name][0].numpy]
)
dtypes = pytest.mark.parametrize("dtype", TOLERANCE)
layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])


def draw_distinct(rng, shape):
    """Values that are exact in float32, and too far apart for any framework to see a tie."""
    size = int(np.prod(shape))
    return (rng.permutation(size).reshape(shape) - size // 2 + 0.5) / 1024


@functools.cache
def build_case(name):
    """The inputs, a cotangent, and the float64 output and gradients."""
    operator, rng = OPERATORS[name][0], np.random.default_rng(0)
    inputs = [draw_distinct(rng, shape) for shape in operator.inputs]
    y = operator.reference(*inputs)
    dy = draw_distinct(rng, y.shape)
    return inputs, dy, [y, *operator.gradients(dy, *inputs)]


def run_pytorch(name, functional, inputs, dy, dtype, channels_last=False):
    x, *rest = [torch.from_numpy(array.astype(dtype)) for array in inputs]
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    tensors = [tensor.requires_grad_() for tensor in (x, *rest)]
    y = OPERATORS[name][0].pytorch(functional, *tensors)
    gradients = torch.autograd.grad(y, tensors, torch.from_numpy(dy.astype(dtype)))
    return [tensor.detach().numpy() for tensor in (y, *gradients)]


def run_tensorflow(name, library, inputs, dy, dtype, channels_last=True):
    tensors = [tf.constant(array, dtype) for array in inputs]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        y = OPERATORS[name][0].tensorflow(TensorFlowOps(library, channels_last), *tensors)
    return [tensor.numpy() for tensor in (y, *tape.gradient(y, tensors, tf.constant(dy, dtype)))]


def assert_all_close(actual, expected, dtype):
    for i, (actual_array, expected_array) in enumerate(zip(actual, expected, strict=True)):
        label = f"the gradient of input {i - 1}" if i else "the output"
        assert (actual_array.shape, actual_array.dtype) == (expected_array.shape, dtype), label
        scale = np.abs(expected_array[np.isfinite(expected_array)]).max(initial=0)
        np.testing.assert_allclose(
            actual_array, expected_array, 0, TOLERANCE[dtype] * scale, err_msg=label
        )


@numpy_operators
@dtypes
def test_numpy_matches_the_reference(name, dtype):
    inputs, _, expected = build_case(name)
    assert_all_close(
        [OPERATORS[name][0].numpy(*[array.astype(dtype) for array in inputs])], expected[:1], dtype
    )


@all_operators
@dtypes
@layouts
def test_pytorch_matches_the_reference(name, dtype, channels_last):
    inputs, dy, expected = build_case(name)
    actual = run_pytorch(name, voxwin_torch.functional, inputs, dy, dtype, channels_last)
    assert_all_close(actual, expected, dtype)


@all_operators
@dtypes
@layouts
@pytest.mark.tensorflow
def test_tensorflow_matches_the_reference(name, dtype, channels_last):
    inputs, dy, expected = build_case(name)
    assert_all_close(
        run_tensorflow(name, voxwin_tf, inputs, dy, dtype, channels_last), expected, dtype
    )


@pytest.mark.parametrize("name", [name for name in OPERATORS if "pytorch" in OPERATORS[name][1]])
def test_pytorch_adapter_matches_native(name):
    case = *build_case(name)[:2], np.float64
    native = run_pytorch(name, torch.nn.functional, *case)
    assert_all_close(run_pytorch(name, voxwin_torch.functional, *case), native, np.float64)


@pytest.mark.parametrize("name", [name for name in OPERATORS if "tensorflow" in OPERATORS[name][1]])
@pytest.mark.tensorflow
def test_tensorflow_adapter_matches_native(name):
    case = *build_case(name)[:2], np.float32
    native = run_tensorflow(name, NATIVE_TENSORFLOW, *case)
    assert_all_close(run_tensorflow(name, voxwin_tf, *case), native, np.float32)


@all_operators
@pytest.mark.tensorflow
def test_adapters_agree_on_ties_and_nan(name):
    (x, *rest), dy, _ = build_case(name)
    x = np.sign(x)
    x.flat[x.size // 3] = np.nan
    case = [x, *rest], dy, np.float32
    expected = run_pytorch(name, voxwin_torch.functional, *case)
    assert_all_close(run_tensorflow(name, voxwin_tf, *case), expected, np.float32)


@all_operators
def test_static_shapes_match_the_reference(name):
    (operator, _), expected = OPERATORS[name], build_case(name)[2][0].shape
    meta = [torch.empty(shape, device="meta") for shape in operator.inputs]
    assert operator.pytorch(voxwin_torch.functional, *meta).shape == expected
    graph = tf.function(
        functools.partial(operator.tensorflow, TensorFlowOps(voxwin_tf)), autograph=False
    )
    assert (
        graph.get_concrete_function(*map(tf.TensorSpec, operator.inputs)).output_shapes == expected
    )
