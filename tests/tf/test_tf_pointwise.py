"""Norms, upsampling and activations: the ops, their lowering, and the Keras layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import voxwin_tf as vt
from voxwin_tf import dispatch, placement

from voxwin import ops

native = keras.layers
BN, GN = "BatchNormalization", "GroupNormalization"

LAYERS = [
    (BN, (5, 3), {}),
    (BN, (2, 5, 4, 3, 17), dict(momentum=0.5, epsilon=0.1)),
    (BN, (2, 3, 5, 4), dict(axis=1, center=False)),
    (BN, (2, 3, 5, 4), dict(axis=-2, scale=False)),
    (BN, (3, 4, 5), dict(axis=0)),
    (BN, (2, 2, 3, 2, 2, 3), {}),
    (BN, (2, 5, 3), dict(trainable=False)),
    (GN, (3, 8), dict(groups=2)),
    (GN, (2, 5, 4, 3, 6), dict(groups=3)),
    (GN, (2, 5, 4, 6), dict(groups=-1, center=False)),
    (GN, (2, 6, 5), dict(groups=1, axis=1, scale=False)),
    (GN, (2, 4, 2, 3, 2, 2), dict(groups=2, axis=1)),
    ("UpSampling1D", (2, 5, 3), dict(size=3)),
    ("UpSampling2D", (2, 5, 4, 3), dict(size=(2, 3))),
    ("UpSampling2D", (2, 5, 4, 3), dict(size=(3, 2), interpolation="bilinear")),
    ("UpSampling2D", (2, 3, 5, 4), dict(interpolation="bilinear", data_format="channels_first")),
    ("UpSampling3D", (2, 3, 4, 2, 5), dict(size=(1, 2, 3))),
    ("UpSampling3D", (2, 3, 4, 2, 5), dict(data_format="channels_first")),
]


@pytest.fixture
def force_lowering(monkeypatch):
    return lambda: monkeypatch.setattr(placement, "needs_native_ops", lambda operands: True)


def make_layer_pair(name, shape, options, rng):
    """Return a native layer and its voxwin counterpart, with equal weights."""
    layers = [getattr(module, name)(**options) for module in (native, vt.layers)]
    for layer in layers:
        layer.build(shape)
    weights = [rng.uniform(0.5, 1.5, w.shape) for w in layers[0].weights]
    for layer in layers:
        layer.set_weights(weights)
    return layers


def run_step(layer, x, **options):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, **options)
        loss = tf.sin(y)
    return [y, *tape.gradient(loss, [x, *layer.trainable_weights])]


def assert_all_close(actual, expected, tolerance=2e-5):
    for a, b in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(np.abs(b).max(), 1))


@pytest.mark.parametrize(("name", "shape", "options"), LAYERS)
def test_layer_and_lowering_match_native(
    name, shape, options, rng, pop_kernel_names, force_lowering
):
    x = tf.constant(rng.standard_normal(shape), tf.float32)
    native_layer, voxwin_layer = make_layer_pair(name, shape, options, rng)
    for on_kernels in True, False:
        for training in True, False:
            assert_all_close(
                run_step(voxwin_layer, x, training=training),
                run_step(native_layer, x, training=training),
            )
            assert_all_close(voxwin_layer.get_weights(), native_layer.get_weights())
            assert len(pop_kernel_names()) == 2 * on_kernels
        force_lowering()
    assert type(vt.convert(native_layer)) is type(voxwin_layer)
    assert type(vt.revert(native_layer)) is getattr(native, name)


@pytest.mark.parametrize(("name", "shape", "options"), [LAYERS[i] for i in (1, 3, 8, 13, 16)])
def test_layer_graph_with_dynamic_sizes_runs_and_compiles(
    name, shape, options, rng, pop_kernel_names
):
    x = tf.constant(rng.standard_normal(shape), tf.float32)
    native_layer, voxwin_layer = make_layer_pair(name, shape, options, rng)
    channel_axis = options.get("axis", -1) % len(shape)
    spec = tf.TensorSpec([n if i == channel_axis else None for i, n in enumerate(shape)])
    graph = tf.function(lambda x: run_step(voxwin_layer, x, training=True), input_signature=[spec])
    for function, call_count in (graph, 2), (tf.function(graph, jit_compile=True), 0):
        assert_all_close(function(x), run_step(native_layer, x, training=True))
        assert_all_close(voxwin_layer.get_weights(), native_layer.get_weights())
        assert len(pop_kernel_names()) == call_count


def test_bilinear_upsampling_compiles_to_native_op_with_correct_gradient(rng, pop_kernel_names):
    """The native op's gradient is incorrect under XLA."""
    x = tf.constant(rng.standard_normal((2, 5, 4, 3)), tf.float32)
    dy = tf.constant(rng.standard_normal((2, 15, 8, 3)), tf.float32)
    native_layer, voxwin_layer = make_layer_pair(*LAYERS[14], rng)

    def compute_vjp(layer, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return [y, tape.gradient(y, x, dy)]

    spec = tf.TensorSpec((None, None, None, 3))
    graph = tf.function(lambda x: compute_vjp(voxwin_layer, x), [spec])
    expected = compute_vjp(native_layer, x)
    assert_all_close(graph(x), expected)
    assert pop_kernel_names() == ["resample", "resample_transpose"]
    expected[0] = tf.function(native_layer, jit_compile=True)(x)
    assert_all_close(tf.function(graph, jit_compile=True)(x), expected)


def test_inference_batch_norm_gradients_match_native_when_compiled_after_tracing(rng):
    x = tf.constant(rng.standard_normal((2, 5, 3)), tf.float32)
    native_layer, voxwin_layer = make_layer_pair(BN, x.shape, {}, rng)
    graph = tf.function(
        lambda x: run_step(voxwin_layer, x), input_signature=[tf.TensorSpec(x.shape)]
    )
    assert_all_close(graph(x), run_step(native_layer, x))
    assert_all_close(tf.function(graph, jit_compile=True)(x), run_step(native_layer, x))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
@pytest.mark.parametrize(("name", "shape", "options"), [LAYERS[i] for i in (1, 8, 13, 14)])
def test_layer_dtypes_match_native(name, shape, options, policy, rng):
    x = tf.constant(rng.standard_normal(shape), "float64" if policy == "float64" else "float32")
    native_layer, voxwin_layer = make_layer_pair(name, shape, options | {"dtype": policy}, rng)
    for training in True, False:
        actual, expected = (
            run_step(layer, x, training=training) for layer in (voxwin_layer, native_layer)
        )
        assert_all_close(actual, expected, 1e-6 if policy == "float64" else 2e-2)


def compute_penalty_gradients(layer, x):
    """Return the gradients of a gradient penalty, and a forward-mode tangent."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        penalty = tf.add_n([tf.reduce_sum(g**2) for g in run_step(layer, x, training=True)[1:]])
    with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as forward:
        y = layer(x, training=True)
    return [*tape.gradient(penalty, [x, *layer.trainable_weights]), forward.jvp(y)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (BN, {}),
        (GN, dict(groups=2)),
        ("Conv1D", dict(filters=3, kernel_size=2, activation="tanh")),
    ],
)
def test_second_derivatives_and_tangents_match_native(name, options, rng):
    x = tf.constant(rng.standard_normal((2, 5, 4)) / 4)
    native_layer, voxwin_layer = make_layer_pair(name, x.shape, options | {"dtype": "float64"}, rng)
    expected = compute_penalty_gradients(native_layer, x)
    assert_all_close(compute_penalty_gradients(voxwin_layer, x), expected, 1e-7)
    assert_all_close(
        tf.function(compute_penalty_gradients, autograph=False)(voxwin_layer, x), expected, 1e-7
    )


def test_norms_are_accurate_with_large_mean(rng):
    x = (1000 + rng.standard_normal((2, 500, 4)) / 10).astype(np.float32)
    x64 = x.astype(np.float64)
    for y, axes in (
        (vt.batch_norm(x, epsilon=0).output, (0, 1)),
        (vt.group_norm(x, -1, epsilon=0), 1),
    ):
        expected = (x64 - x64.mean(axes, keepdims=True)) / x64.std(axes, keepdims=True)
        np.testing.assert_allclose(y, expected, atol=1e-3)


@pytest.mark.parametrize("shape", [(2, 7, 3), (2, 7, 5, 3), (1, 4, 7, 5, 2)])
@pytest.mark.parametrize(
    ("method", "align_corners"), [("nearest", 0), ("linear", 0), ("linear", 1)]
)
def test_resize_lowering_matches_kernel(shape, method, align_corners, rng, force_lowering):
    x, size = tf.constant(rng.standard_normal(shape), tf.float32), [11, 3, 10][: len(shape) - 2]
    y = vt.resize(x, size, method, align_corners=align_corners)
    if len(shape) == 4 and not align_corners:
        assert_all_close([y], [tf.image.resize(x, size, method.replace("linear", "bilinear"))])
    force_lowering()
    assert_all_close([vt.resize(x, size, method, align_corners=align_corners)], [y])


def test_upsample_is_exact_for_long_signal():
    x = np.arange(3_000_000, dtype=np.int32).reshape(1, -1, 1)
    np.testing.assert_array_equal(vt.upsample(x, 3), x.repeat(3, 1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: vt.batch_norm(x, mean=[0.0] * 4), ValueError, "given together"),
        (lambda x: vt.batch_norm(x, [1.0] * 3), ValueError, "weight"),
        (lambda x: vt.batch_norm(x, axis=3), ValueError, "axis 3"),
        (lambda x: vt.batch_norm(x, epsilon=-1), ValueError, "epsilon"),
        (lambda x: vt.batch_norm(tf.cast(x, tf.int32)), TypeError, "float"),
        (lambda x: vt.group_norm(x, 3), ValueError, "groups=3"),
        (lambda x: vt.group_norm(x, 0), ValueError, "groups"),
        (lambda x: vt.group_norm(x, 2, axis=0), ValueError, "axis"),
        (lambda x: vt.upsample(x, 0), ValueError, "factors"),
        (lambda x: vt.upsample(x, 2, "cubic"), ValueError, "method"),
        (lambda x: vt.resize(x, [2, 2]), ValueError, "size"),
    ],
)
def test_invalid_call_error_names_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(tf.ones((2, 5, 4)))


FUSED = ["relu", "relu6", "leaky_relu", "elu", "tanh", native.LeakyReLU(0.1), native.ReLU(6)]
FUSED_WITHOUT_A_TAPE = ["silu", "gelu", "hard_silu", native.ELU(0.5)]


@pytest.mark.parametrize("name", ["Conv2D", "Conv2DTranspose"])
@pytest.mark.parametrize("activation", [*FUSED, *FUSED_WITHOUT_A_TAPE, "softmax"], ids=str)
def test_conv_layer_fuses_activation(name, activation, rng, monkeypatch):
    x = tf.constant(rng.standard_normal((2, 5, 6, 3)), tf.float32)
    native_layer, voxwin_layer = make_layer_pair(
        name, x.shape, dict(filters=4, kernel_size=2, activation=activation), rng
    )
    called_ops, run = [], dispatch.bridge.run_kernel
    monkeypatch.setattr(
        dispatch.bridge, "run_kernel", lambda *a: called_ops.append(a[0]) or run(*a)
    )
    assert_all_close([voxwin_layer(x)], [native_layer(x)])
    assert_all_close(run_step(voxwin_layer, x), run_step(native_layer, x))
    fused = [hasattr(op, "activation") for op in called_ops[:2]]
    assert fused == [activation != "softmax", activation in FUSED]


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_traced_activation_supports_later_gradient_and_xla(activation, rng):
    x = tf.constant(rng.standard_normal((2, 9, 3)), tf.float32)
    options = dict(filters=4, kernel_size=2, activation=activation)
    native_layer, voxwin_layer = make_layer_pair("SeparableConv1D", x.shape, options, rng)
    graph = tf.function(voxwin_layer).get_concrete_function(x)
    graph.trainable_weights = voxwin_layer.trainable_weights
    assert_all_close(run_step(graph, x), run_step(native_layer, x))
    assert_all_close([tf.function(lambda x: graph(x), jit_compile=True)(x)], [native_layer(x)])


def test_crossentropy_recovers_logits_of_conv_sigmoid():
    layer = vt.layers.Conv1D(1, 1, activation="sigmoid", kernel_initializer="ones")
    loss = keras.losses.binary_crossentropy(tf.zeros((1, 1, 1)), layer(tf.fill((1, 1, 1), 50.0)))
    assert loss.numpy().item() == 50


def build_unet():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, None, None, 1))
    skip = native.ReLU()(
        native.BatchNormalization()(native.Conv3D(4, 3, 1, "same", use_bias=False)(inputs))
    )
    x = native.Conv3D(4, 3, padding="same", activation="relu")(native.AveragePooling3D(2)(skip))
    x = native.UpSampling3D()(native.GroupNormalization(2)(x))
    return keras.Model(inputs, native.Conv3D(1, 1)(native.Concatenate()([skip, x])))


def test_converted_network_trains_saves_and_exports_like_native(rng, tmp_path, pop_kernel_names):
    x = rng.standard_normal((3, 4, 6, 4, 1), np.float32)
    models = [vt.convert(build_unet()), build_unet()]
    for model in models:
        model.compile("sgd", "mse")
        model.fit(x, x, batch_size=2, epochs=2, shuffle=False, verbose=0)
    assert {"norm_with_statistics", "norm_gradient", "resample_transpose"} < set(pop_kernel_names())
    assert_all_close(*[model.get_weights() for model in models])
    models[0].save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert list(map(type, loaded.layers)) == list(map(type, models[0].layers))
    assert_all_close([loaded(x)], [models[1](x)])
    assert "norm_given" in pop_kernel_names()
    loaded.export(tmp_path / "saved", verbose=False)
    saved = tf.saved_model.load(tmp_path / "saved")
    assert_all_close([saved.serve(x)], [models[1](x)])
    assert pop_kernel_names() == []


def test_report_lists_fallback_reasons(rng, pop_kernel_names):
    class CustomUpSampling(native.UpSampling1D):
        pass

    def build_model():
        inputs = keras.Input((6, 4))
        x = native.BatchNormalization(name="masked")(native.Masking()(inputs))
        inner = [native.BatchNormalization(synchronized=True, name="shared"), native.Dense(4)]
        y = keras.Sequential([*inner, native.MaxPooling1D(name="pool")], name="inner")(inputs)
        y = native.Reshape((6, 2, 2))(CustomUpSampling(name="custom")(y))
        y = native.GroupNormalization(2, axis=2, name="middle")(y)
        y = native.UpSampling2D(interpolation="bicubic", name="cubic")(y)
        return keras.Model(inputs, [x, y])

    model, other = build_model(), build_model()
    model.set_weights(other.get_weights())
    assert vt.report(model).left["inner/pool"] == "convert has not been called on it"
    report = vt.report(vt.convert(model))
    assert report.converted == ["inner/pool"] and str(report).startswith("1 converted, 5 left\n")
    substrings = {
        "masked": "mask",
        "inner/shared": "synchronized",
        "custom": "CustomUpSampling",
        "middle": "axis",
    }
    assert all(
        substring in report.left[name]
        for name, substring in (substrings | {"cubic": "bicubic"}).items()
    )
    x = rng.standard_normal((2, 6, 4), np.float32)
    x[:, 4:] = 0
    assert_all_close(model(x, training=True), other(x, training=True))
    assert pop_kernel_names() == ["select"]


def test_converted_layer_falls_back_for_small_graph_calls(
    shipped_thresholds, monkeypatch, tmp_path, rng, pop_kernel_names
):
    monkeypatch.setattr(ops.fallback, "MIN_WORK", shipped_thresholds)
    layers = [native.Conv2D(64, 3, activation="relu"), native.BatchNormalization()]
    model = vt.convert(keras.Sequential([keras.Input((None, None, 64)), *layers]))
    model.save(tmp_path / "model.keras")
    small, large = (rng.standard_normal((1, n, n, 64), np.float32) for n in (6, 96))
    for network in model, keras.saving.load_model(tmp_path / "model.keras"):
        actual = tf.function(network)(small)
        assert pop_kernel_names() == []
        assert_all_close([actual], [network(small)])
        assert pop_kernel_names() == ["conv", "norm_given"]
        tf.function(network)(large)
        assert pop_kernel_names() == ["fused"]
        tf.function(network)(large, training=True)
        assert "conv" in pop_kernel_names()
    tf.function(vt.layers.Conv2D(2, 3))(small)
    assert pop_kernel_names() == ["conv"]


def test_converted_layer_falls_back_on_cpu_with_matrix_units(monkeypatch, pop_kernel_names):
    layer, x = vt.convert(native.Conv1D(16, 1, dtype="mixed_bfloat16")), tf.ones((1, 4, 16))
    for flags, expected in (frozenset(), ["conv"]), (frozenset(["amx_bf16"]), []):
        monkeypatch.setattr(ops.fallback, "get_cpu_flags", lambda flags=flags: flags)
        layer(x)
        assert pop_kernel_names() == expected
        model = vt.convert(keras.Sequential([keras.Input((None, 16)), layer]))
        spec = tf.TensorSpec(model.input_shape)
        tf.function(model, [spec])(x)
        assert pop_kernel_names() == ["fused"] * len(expected)
        tf.function(layer, [spec])(x)
        assert pop_kernel_names() == expected
