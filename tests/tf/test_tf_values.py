"""Agreement with ``tf.nn``, cases where TensorFlow is wrong, special values, invalid calls."""

import inspect

import numpy as np
import pytest
import tensorflow as tf
import voxwin_tf as vt
from voxwin_tf import private

import voxwin

NAN, INF = np.nan, np.inf
EXPLICIT_PADDING = [[0, 0], [1, 0], [1, 1], [0, 0]]


@pytest.fixture(params=["kernels", "lowered"])
def execution_path(request, monkeypatch):
    """Runs a test on the kernels, and on the lowering that other devices use."""
    if request.param == "lowered":
        monkeypatch.setattr(private, "get_eager_device_type", lambda: "GPU")


def make_row_tensor(values, rank=1, dtype=np.float32):
    return tf.constant(np.array(values, dtype).reshape(1, *[1] * (rank - 1), -1, 1))


def flatten_to_list(x):
    return np.ravel(x).tolist()


def compute_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def get_native_function(name):
    return getattr(tf.nn, name, None) or getattr(tf.image, name, None) or getattr(tf, name)


# (function name, tensor shapes, remaining arguments)
NATIVE_CALLS = [
    ("conv1d", [(2, 9, 3), (3, 3, 4)], (2, "SAME")),
    ("conv1d", [(2, 9, 3), (3, 3, 4)], ([1, 2, 1], "VALID", "NHWC")),
    ("conv2d", [(2, 7, 8, 3), (3, 2, 3, 4)], ([1, 2, 3, 1], EXPLICIT_PADDING)),
    ("conv2d", [(3, 2, 7, 8, 3), (3, 2, 3, 4)], ([2], "SAME")),
    ("conv3d", [(1, 5, 6, 7, 2), (3, 3, 3, 2, 3)], ([1, 2, 1, 2, 1], "SAME")),
    ("convolution", [(1, 7, 8, 2), (3, 3, 2, 3)], (None, "SAME", None, [2, 1])),
    ("conv1d_transpose", [(2, 4, 3), (3, 2, 3)], ([2, 7, 2], 2)),
    ("conv2d_transpose", [(2, 3, 4, 3), (3, 3, 2, 3)], ([2, 6, 7, 2], 2, EXPLICIT_PADDING)),
    ("conv3d_transpose", [(1, 2, 3, 2, 3), (2, 2, 2, 4, 3)], ([1, 5, 6, 4, 4], 2, "VALID")),
    ("conv_transpose", [(2, 3, 4, 3), (3, 3, 2, 3)], (np.array([2, 5, 8, 2], np.int32), 2)),
    ("depthwise_conv2d", [(2, 7, 8, 3), (3, 2, 3, 2)], ([1, 2, 2, 1], "SAME")),
    ("separable_conv2d", [(2, 7, 8, 3), (3, 2, 3, 2), (1, 1, 6, 4)], ([1, 1, 1, 1], "VALID")),
    ("max_pool", [(2, 7, 8, 3)], (3, 2, EXPLICIT_PADDING)),
    ("max_pool1d", [(2, 9, 3)], (3, None, "VALID")),
    ("max_pool2d", [(2, 7, 8, 3)], ([3, 2], [1, 2, 2, 1], "SAME")),
    ("max_pool3d", [(1, 5, 6, 7, 2)], (2, 2, "SAME")),
    ("avg_pool", [(1, 5, 6, 7, 2)], (3, 2, "SAME", "NDHWC")),
    ("avg_pool1d", [(2, 9, 3)], (4, 3, "SAME")),
    ("avg_pool2d", [(2, 7, 8, 3)], (3, 2, "VALID")),
    ("avg_pool3d", [(1, 5, 6, 7, 2)], ([1, 2, 3, 2, 1], 1, "SAME")),
    ("pool", [(2, 7, 8, 3)], ([2, 2], "MAX", None, "VALID", None, [2, 3])),
    ("max_pool_with_argmax", [(2, 7, 8, 3)], (3, 2, "SAME")),
    ("max_pool_with_argmax", [(2, 7, 8, 3)], (2, 2, "VALID", "NHWC", tf.int64, True)),
    ("extract_patches", [(2, 7, 8, 3)], ([1, 3, 2, 1], [1, 2, 3, 1], [1, 1, 2, 1], "SAME")),
    ("extract_volume_patches", [(1, 5, 6, 7, 2)], ([1, 2, 3, 2, 1], [1, 2, 1, 2, 1], "SAME")),
    ("bias_add", [(2, 5, 3), (3,)], ()),
    ("bias_add", [(2, 3, 4, 5), (3,)], ("NC..",)),
]


@pytest.mark.parametrize(("name", "shapes", "args"), NATIVE_CALLS)
def test_op_matches_native(name, shapes, args, rng):
    inputs = [tf.constant(rng.standard_normal(shape), tf.float32) for shape in shapes]

    def compute_results(function):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = tf.nest.flatten(function(*inputs, *args))
            loss = tf.sin(outputs[0])
        return outputs + tape.gradient(loss, inputs)

    for actual, expected in zip(
        compute_results(getattr(vt, name)), compute_results(get_native_function(name)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", sorted({name for name, *_ in NATIVE_CALLS}))
def test_signature_matches_native(name):
    expected = inspect.signature(get_native_function(name)).parameters.values()
    actual = inspect.signature(getattr(vt, name)).parameters.values()
    for a, b in zip(list(actual)[: len(expected)], expected, strict=True):
        assert a.name == b.name
        assert b.default in (a.default, b.empty) or (a.name, a.default) == ("data_format", None)


def test_explicit_padding_follows_the_data_format(rng):
    x = rng.random((1, 2, 4, 5), np.float32)
    y = vt.max_pool2d(x, [1, 1, 2, 3], 1, [[0, 0], [0, 0], [1, 0], [0, 2]], "NCHW")
    np.testing.assert_array_equal(y, voxwin.max_pool(x, (2, 3), 1, [(1, 0), (0, 2)]))


def test_conv_transpose_infers_batch_size_of_minus_one():
    y, w = tf.ones((5, 2, 2)), tf.ones((2, 3, 2))
    assert vt.conv1d_transpose(y, w, [-1, 4, 3], 2).shape == (5, 4, 3)


def test_int32_convolution_is_exact():
    y = vt.conv1d(
        make_row_tensor([2**24 + 1, 2], dtype=np.int32), tf.ones((2, 1, 1), tf.int32), 1, "VALID"
    )
    assert y.dtype == tf.int32 and flatten_to_list(y) == [2**24 + 3]


def test_avg_pool_accepts_any_byte_order_and_strides(rng):
    x = rng.random((1, 6, 2), np.float32)
    expected = vt.avg_pool(x[:, ::-1].copy(), 2, 1, "SAME")
    np.testing.assert_array_equal(vt.avg_pool(x.astype(">f4")[:, ::-1], 2, 1, "SAME"), expected)


def test_conv_passes_method_to_forward_and_gradient_kernels(kernel_calls):
    x, w = tf.Variable(tf.ones((1, 4, 2))), tf.Variable(tf.ones((3, 2, 2)))
    with tf.GradientTape() as tape:
        y = vt.conv1d(x, w, 1, "SAME", method="direct")
    tape.gradient(y, [x, w])
    assert [call.params.method for call in kernel_calls] == ["direct"] * 3


# Cases that TensorFlow computes incorrectly or rejects


def test_max_pool_preserves_nan_and_negative_infinity():
    for rank in (1, 2, 3):
        y = vt.max_pool(
            make_row_tensor([NAN, 3, -INF, -INF], rank), [*[1] * (rank - 1), 2], 2, "VALID"
        )
        np.testing.assert_array_equal(flatten_to_list(y), [NAN, -INF])


@pytest.mark.parametrize(("x", "expected"), [([1, 2, 2, 2], [0, 1, 0, 0]), ([0, 5e-6], [0, 1])])
def test_max_pool3d_gradient_goes_to_one_element(x, expected):
    dx = compute_gradient(
        lambda v: vt.max_pool3d(v, (1, 1, len(x)), 1, "VALID"), make_row_tensor(x, 3)
    )
    assert flatten_to_list(dx) == expected


def test_3d_pools_support_float64(execution_path):
    x = np.arange(8.0).reshape(1, 2, 2, 2, 1)
    assert flatten_to_list(vt.max_pool3d(x, 2, 2, "VALID")) == [7]
    assert flatten_to_list(vt.avg_pool3d(x, 2, 2, "VALID")) == [3.5]
    assert flatten_to_list(vt.max_pool_with_argmax(x, 2, 2, "VALID").argmax) == [7]


def test_volume_patches_never_pad_negatively(execution_path):
    assert flatten_to_list(
        vt.extract_volume_patches(make_row_tensor([1, 2, 3, 4], 3), 1, 4, "SAME")
    ) == [1]


def test_volume_patch_gradient_supports_dynamic_sizes():
    @tf.function(input_signature=[tf.TensorSpec([None] * 5)])
    def compute_coverage(x):
        return compute_gradient(lambda v: vt.extract_volume_patches(v, (1, 1, 2), 1, "VALID"), x)

    assert flatten_to_list(compute_coverage(make_row_tensor([1, 1, 1], 3))) == [1, 2, 1]


def test_patch_gradient_of_a_large_image_is_exact():
    x = tf.reshape(tf.cast(tf.range(4100 * 4100) % 251, tf.float32), (1, 4100, 4100, 1))
    dx = compute_gradient(lambda v: tf.nn.l2_loss(vt.extract_patches(v, 4, 4, 1, "VALID")), x)
    assert np.array_equal(dx, x)


def test_conv2d_of_empty_batch_has_correct_shape():
    assert vt.conv2d(tf.ones((0, 3, 3, 1)), tf.ones((2, 2, 1, 4)), 1, "VALID").shape == (0, 2, 2, 4)


def test_conv3d_supports_groups(execution_path):
    x = tf.reshape([1.0, 2, 3, 4], (1, 1, 1, 1, 4))
    assert flatten_to_list(vt.conv3d(x, tf.ones((1, 1, 1, 2, 2)), 1, "VALID")) == [3, 7]


def test_unpool_gradient_counts_duplicate_argmax_once(execution_path):
    def pool_and_unpool(x):
        return vt.max_unpool(*vt.max_pool_with_argmax(x, 2, 1, "VALID"), 2, 1, "VALID")

    for run in (
        compute_gradient,
        tf.function(compute_gradient),
        tf.function(compute_gradient, jit_compile=True),
    ):
        assert flatten_to_list(run(pool_and_unpool, make_row_tensor([1, 8, 2]))) == [0, 1, 0]


def test_unpool_keeps_and_differentiates_the_last_of_two_writes(execution_path):
    def unpool(y):
        return vt.max_unpool(y, [[[1], [1], [-1]]], 2, 1, "VALID")

    assert flatten_to_list(unpool(make_row_tensor([3, 4, 5]))) == [0, 4, 0, 0]
    assert flatten_to_list(compute_gradient(unpool, make_row_tensor([3, 4, 5]))) == [0, 1, 0]


# Special values and dtypes


@pytest.mark.parametrize("kind", ["max", "min", "median"])
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "uint16", "int32", "uint32", "int64", "uint64", "float16"]
)
def test_selection_pools_match_numpy_on_ties_extremes_and_empty_windows(
    kind, dtype, execution_path, rng
):
    if dtype == "bool":
        values = [False, True]
    elif dtype == "float16":
        values = [-INF, INF, NAN, *[0, 1, 2] * 4]
    else:
        values = [np.iinfo(dtype).min, 1, np.iinfo(dtype).max - 1, np.iinfo(dtype).max]
    x = rng.choice(np.array(values, dtype), (2, 5, 6, 2))
    pads = [(2, 1), (0, 3)]
    values, indices = getattr(voxwin, f"{kind}_pool")(
        x, (2, 3), 1, pads, channels_last=True, return_indices=True
    )
    y, argmax = getattr(vt, f"{kind}_pool_with_arg{kind}")(x, (2, 3), 1, pads)
    np.testing.assert_array_equal(y, values, strict=True)
    np.testing.assert_array_equal(getattr(vt, f"{kind}_pool")(x, (2, 3), 1, pads), values)
    np.testing.assert_array_equal(argmax, np.where(indices < 0, -1, indices * 2 + [0, 1]))
    restored = vt.max_unpool(y, argmax, (2, 3), 1, pads)
    expected = voxwin.max_unpool(values, indices, (2, 3), 1, pads, channels_last=True)
    np.testing.assert_array_equal(restored, expected, strict=True)


@pytest.mark.parametrize("size", [4, 2**21])
@pytest.mark.parametrize(
    "dtype", [tf.bool, tf.int8, tf.uint16, tf.int64, tf.bfloat16, tf.complex128]
)
def test_patches_are_exact_copies(dtype, size, execution_path):
    x = tf.cast(tf.reshape(tf.range(2 * size) % 7, (1, 1, 2, size)), dtype)
    neibs = vt.images2neibs(x, 2)
    np.testing.assert_array_equal(neibs, voxwin.images2neibs(x.numpy(), 2), strict=True)
    np.testing.assert_array_equal(vt.neibs2images(neibs, 2, x.shape), x, strict=True)


def test_max_pool_supports_float8():
    y = vt.max_pool(
        tf.cast(make_row_tensor([1, 4, 2]), tf.dtypes.experimental.float8_e5m2), 2, 1, "VALID"
    )
    assert y.dtype.name == "float8_e5m2" and flatten_to_list(tf.cast(y, tf.float32)) == [4, 4]


def test_a_patch_larger_than_the_image_gives_no_patches(execution_path):
    assert vt.extract_patches(tf.ones((1, 2, 5, 1)), 3, 1, 1, "VALID").shape == (1, 0, 3, 9)


def test_fold_of_integers_does_not_wrap(execution_path):
    patches = tf.fill((1, 3, 2), np.uint8(200))
    assert flatten_to_list(vt.fold(patches, [4], 2, 1, 1, "VALID")) == [200, 400, 400, 200]
    assert flatten_to_list(vt.fold(patches, 4, 2, 1, 1, "VALID", reduce="mean")) == [200] * 4


def test_weighted_fold_is_differentiable_in_weights(execution_path, rng):
    x = tf.constant(rng.standard_normal((1, 7, 2)))
    weights = tf.Variable([1.0, 2.0, 4.0], dtype=tf.float64)
    patches = vt.extract_patches(x, 3, 2, 1, "SAME")
    np.testing.assert_allclose(vt.fold(patches, [7], 3, 2, 1, "SAME", weights=weights), x)
    noisy = patches + rng.standard_normal(patches.shape)
    [exact], [numeric] = tf.test.compute_gradient(
        lambda w: vt.fold(noisy, [7], 3, 2, 1, "SAME", weights=w), [weights.value()]
    )
    np.testing.assert_allclose(exact, numeric, atol=1e-6)


@pytest.mark.parametrize("data_format", ["NWC", "NCW"])
def test_lp_pool_neither_overflows_nor_underflows(data_format, execution_path):
    x = make_row_tensor([3e30, -4e30, 3e-30, 4e-30, 0, 0])
    x = x if data_format == "NWC" else tf.transpose(x, [0, 2, 1])
    np.testing.assert_allclose(
        flatten_to_list(vt.lp_pool(x, 2, 2, 2, 0, data_format)), [5e30, 5e-30, 0], 1e-6
    )
    np.testing.assert_allclose(
        flatten_to_list(vt.lp_pool(x, INF, 2, 2, 0, data_format)), [4e30, 4e-30, 0], 1e-6
    )
    dx = compute_gradient(lambda v: vt.lp_pool(v, 2, 2, 2, 0, data_format), x)
    np.testing.assert_allclose(flatten_to_list(dx), [0.6, -0.8, 0.6, 0.8, 0, 0], 1e-6)


X, W = np.ones((1, 4, 4, 2), np.float32), np.ones((2, 2, 2, 3), np.float32)
ARGMAX = np.zeros((1, 4, 4, 2), np.int64)

INVALID_CALLS = [
    (lambda: vt.conv3d(X, W, 1, "SAME"), ValueError, "filters must have rank 5"),
    (lambda: vt.conv2d(X[0], W, 1, "SAME"), ValueError, "input must have rank 4"),
    (lambda: vt.conv2d(X, W, [2, 1, 1, 1], "SAME"), ValueError, "strides must be 1 on the batch"),
    (lambda: vt.conv2d(X, W, 0, "SAME"), ValueError, "strides on axis 0 must be at least 1"),
    (lambda: vt.conv2d(X, W, 2.0, "SAME"), TypeError, "strides on axis 0 must be an integer"),
    (lambda: vt.conv2d(X, W, [1] * 3, "SAME"), ValueError, "strides has 3 entries"),
    (lambda: vt.conv2d(X[..., :1], W, 1, "SAME"), ValueError, "1 channels, not a multiple of"),
    (lambda: vt.conv2d(X, W[:, :, :1], 1, "SAME"), ValueError, "groups=2 does not divide 3"),
    (lambda: vt.conv2d(X, W, 1, "SOME"), ValueError, "padding must be one of"),
    (lambda: vt.conv2d(X, W, 1, [[1, 1]] * 4), ValueError, r"padding must be \(0, 0\) on"),
    (lambda: vt.conv2d(X, W, 1, "SAME", "NWC"), ValueError, "data_format must be one of"),
    (lambda: vt.conv2d(X, W, 1, "SAME", bias=[1.0]), ValueError, r"bias must have shape \(3,\)"),
    (lambda: vt.conv2d(X, W, 1, "SAME", border="no"), ValueError, "border must be one of"),
    (lambda: vt.conv2d(X, W, 1, "SAME", method="no"), ValueError, "method must be one of"),
    (lambda: vt.conv2d(X, W, 1, "VALID", dilations=4), ValueError, "axis 0 spans 5 elements"),
    (lambda: vt.conv2d(X > 0, W > 0, 1, "SAME"), TypeError, "input must be a float"),
    (lambda: vt.conv2d(tf.cast(X, tf.half), tf.constant(W), 1, 0), TypeError, "filters is float32"),
    (lambda: vt.conv2d_transpose(X, W, [1, 8, 8, 2], 2), ValueError, r"shape \(1, 4, 4, 3\)"),
    (lambda: vt.conv2d_transpose(X, W, [1, 8, 2], 2), ValueError, "output_shape must have 4"),
    (lambda: vt.depthwise_conv2d(X, W[:, :, :1], 1, "SAME"), ValueError, "2 channels, but filter"),
    (lambda: vt.separable_conv2d(X, W, W, 1, "SAME"), ValueError, "window of 1"),
    (lambda: vt.max_pool(X, [1, 2, 2, 2], 1, "SAME"), ValueError, "ksize must be 1 on the batch"),
    (lambda: vt.max_pool(X, 2**40, 1, "SAME"), ValueError, "ksize on axis 0 must be at most"),
    (lambda: vt.max_pool(X, 2, 1, "SAME", rounding="up"), ValueError, "rounding must be one of"),
    (lambda: vt.max_pool3d(X, 2, 1, "SAME"), ValueError, "input must have rank 5"),
    (lambda: vt.max_pool(X[0, 0], 2, 1, "SAME"), ValueError, "has rank 2"),
    (lambda: vt.max_pool(X * 1j, 2, 1, "SAME"), TypeError, "input must be bool, an integer"),
    (lambda: vt.max_pool_with_argmax(X, 2, 1, 0, None, tf.int8), TypeError, "output_dtype"),
    (lambda: vt.avg_pool(ARGMAX, 2, 1, "SAME"), TypeError, "input must be a float"),
    (lambda: vt.avg_pool(X, 2, 1, 0, divisor_override=0), ValueError, "divisor_override"),
    (lambda: vt.lp_pool(X, 0, 2, 1, "SAME"), ValueError, "p must be positive"),
    (lambda: vt.max_unpool(X, X, 2, 2, "VALID"), TypeError, "argmax must be integers"),
    (lambda: vt.max_unpool(X, ARGMAX[:, 1:], 2, 2, 0), ValueError, "argmax must have the input's"),
    (lambda: vt.max_unpool(X, ARGMAX, 2, 2, 0, None, [1, 8, 8, 3]), ValueError, "and channels"),
    (lambda: vt.extract_patches([[["a"]]], 1, 1, 1, "SAME"), TypeError, "images must be bool"),
    (lambda: vt.fold(X, (4, 4), 3, 1, 1, "SAME"), ValueError, "not a multiple of the window's 9"),
    (lambda: vt.fold(X, (5, 5), 1, 1, 1, "SAME"), ValueError, r"grid of \(4, 4\)"),
    (lambda: vt.fold(X, (4, 4), 1, 1, 1, 0, weights=[1, 2]), ValueError, "weights must have"),
    (lambda: vt.images2neibs(X, (3, 2)), ValueError, "must tile axis 0"),
    (lambda: vt.neibs2images(X[0, 0], 2, (1, 1, 4, 4)), ValueError, r"must have shape \(4, 4\)"),
    (lambda: vt.bias_add(X, [1.0, 2, 3]), ValueError, "bias has size 3 on axis 3"),
    (lambda: vt.bias_add(X, [1.0, 2], "CHWN"), ValueError, "data_format must be"),
]


@pytest.mark.parametrize(("call", "error", "message"), INVALID_CALLS)
def test_invalid_call_raises_eagerly_and_while_tracing(call, error, message, pop_kernel_names):
    for attempt in (call, tf.function(call, autograph=False).get_concrete_function):
        with pytest.raises(error, match=message):
            attempt()
    assert pop_kernel_names() == []


@pytest.mark.parametrize("argmax", [[0, 0], [0, 9], [-3, 1]])
def test_max_unpool_rejects_out_of_range_or_cross_channel_index(argmax, execution_path):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="indices"):
        vt.max_unpool(tf.ones((1, 1, 2)), [[argmax]], 2, 2, "VALID")
