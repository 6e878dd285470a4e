"""The Keras layers, ``convert`` and ``revert``."""

import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import voxwin_tf as vt

import voxwin

STORED_MODEL_PATH = pathlib.Path(__file__).with_name("stored.keras")
native = keras.layers

# (layer name, spatial rank, constructor arguments)
LAYERS = [
    ("Conv1D", 1, dict(filters=3, kernel_size=3, padding="causal", dilation_rate=2)),
    ("Conv2D", 2, dict(filters=6, kernel_size=3, groups=2, activation="relu")),
    ("Conv2D", 2, dict(filters=3, kernel_size=3, lora_rank=2)),
    ("Conv3D", 3, dict(filters=3, kernel_size=(3, 2, 3), strides=2, padding="same")),
    ("Conv1DTranspose", 1, dict(filters=3, kernel_size=2, strides=3, use_bias=False)),
    ("Conv2DTranspose", 2, dict(filters=3, kernel_size=3, strides=2, output_padding=1)),
    ("Conv3DTranspose", 3, dict(filters=2, kernel_size=3, strides=2, padding="same")),
    ("DepthwiseConv1D", 1, dict(kernel_size=3, strides=2, depth_multiplier=2)),
    ("DepthwiseConv2D", 2, dict(kernel_size=3, padding="same", dilation_rate=2)),
    ("SeparableConv1D", 1, dict(filters=3, kernel_size=3, depth_multiplier=2)),
    ("SeparableConv2D", 2, dict(filters=3, kernel_size=2, strides=2, padding="same")),
    *[
        (f"{name}{rank}D", rank, options)
        for rank in (1, 2, 3)
        for name, options in [
            ("MaxPooling", dict(pool_size=3, strides=2, padding="same")),
            ("AveragePooling", dict(pool_size=2, padding="same")),
            ("AdaptiveMaxPooling", dict(output_size=3)),
            ("AdaptiveAveragePooling", dict(output_size=4)),
            ("GlobalMaxPooling", dict(keepdims=True)),
            ("GlobalAveragePooling", dict()),
        ]
    ],
]


def compute_output_and_gradients(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
        loss = tf.sin(y)
    return [y, *tape.gradient(loss, [x, *layer.trainable_weights])]


def assert_all_close(actual, expected, tolerance=1e-4):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


def randomize_weights(layer, rng):
    layer.set_weights([rng.standard_normal(w.shape) / 4 for w in layer.get_weights()])


@pytest.mark.parametrize(("name", "rank", "options"), LAYERS)
def test_layer_matches_native(name, rank, options, rng, pop_kernel_names):
    x = tf.constant(rng.standard_normal((2, *[7, 6, 5][:rank], 4)), tf.float32)
    native_layer, voxwin_layer = (
        getattr(module, name)(name="layer", **options) for module in (native, vt.layers)
    )
    channels_first_layer = getattr(vt.layers, name)(data_format="channels_first", **options)
    native_layer(x), voxwin_layer(x), channels_first_layer(keras.ops.moveaxis(x, -1, 1))
    randomize_weights(native_layer, rng)
    for layer in (voxwin_layer, channels_first_layer):
        layer.set_weights(native_layer.get_weights())
    assert (
        isinstance(voxwin_layer, type(native_layer))
        and voxwin_layer.get_config() == native_layer.get_config()
    )
    assert pop_kernel_names()
    assert_all_close(
        compute_output_and_gradients(voxwin_layer, x), compute_output_and_gradients(native_layer, x)
    )
    assert_all_close(
        [np.moveaxis(channels_first_layer(keras.ops.moveaxis(x, -1, 1)), 1, -1)], [native_layer(x)]
    )
    assert type(vt.convert(native_layer)) is type(voxwin_layer)


def build_unet(dtype=None):
    """Build a functional model with a nested Sequential, a shared layer and dynamic sizes."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, None, None, 1))
    shared = native.Conv3D(4, 3, padding="same", activation="relu", dtype=dtype)
    skip = shared(native.Conv3D(4, 3, padding="same", dtype=dtype)(inputs))
    down = keras.Sequential([native.MaxPooling3D(dtype=dtype)])
    up = native.Conv3DTranspose(4, 2, 2, dtype=dtype)(shared(down(skip)))
    return keras.Model(inputs, native.Conv3D(1, 1)(native.Concatenate()([skip, up])))


@pytest.fixture
def volumes(rng):
    return rng.standard_normal((3, 4, 6, 4, 1), np.float32)


def fit_model(model, x, **options):
    model.compile("adam", "mse", **options)
    return model.fit(x, x, batch_size=2, epochs=3, shuffle=False, verbose=0).history["loss"]


def test_fit_runs_kernels_and_matches_native_losses(volumes, pop_kernel_names):
    expected = fit_model(build_unet(), volumes)
    assert pop_kernel_names() == []
    np.testing.assert_allclose(fit_model(vt.convert(build_unet()), volumes), expected, rtol=1e-4)
    kernels, steps = pop_kernel_names(), 6
    assert kernels.count("conv_weight") == 5 * steps
    assert kernels.count("conv_input") == (1 + 3) * steps  # none for the network's input
    np.testing.assert_allclose(
        fit_model(vt.convert(build_unet()), volumes, jit_compile=True), expected, 1e-4
    )
    assert pop_kernel_names() == []


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_converted_model_trains_in_mixed_precision(policy, volumes):
    model = vt.convert(build_unet(policy))
    assert model.layers[1](volumes).dtype == policy.removeprefix("mixed_")
    float32_model = vt.convert(build_unet())
    assert_all_close(
        *[
            compute_output_and_gradients(m, tf.constant(volumes))[:1]
            for m in (model, float32_model)
        ],
        2e-2,
    )
    losses_by_epoch = fit_model(model, volumes)
    assert losses_by_epoch[-1] < losses_by_epoch[0] and model.weights[0].dtype == "float32"


def test_convert_and_revert_preserve_model_and_reset_traces(volumes, pop_kernel_names):
    model = build_unet()
    weights, config = model.weights, model.get_config()
    expected = model.predict(volumes, verbose=0)
    assert vt.convert(model, method="direct") is model
    assert_all_close([model.predict(volumes, verbose=0)], [expected])
    assert pop_kernel_names() == ["fused"]
    assert_all_close([model(volumes)], [expected])
    assert pop_kernel_names() == ["conv"] * 4 + ["conv_input", "select"]
    assert model.layers[1].get_config()["method"] == "direct"
    assert vt.revert(model) is model
    np.testing.assert_array_equal(model.predict(volumes, verbose=0), expected)
    assert pop_kernel_names() == [] and model.get_config() == config
    assert all(a is b for a, b in zip(model.weights, weights, strict=True))


def test_convert_recurses_into_subclassed_model_and_skips_subclassed_layer(pop_kernel_names):
    class Doubled(native.Conv1D):
        def call(self, inputs):
            return 2 * super().call(inputs)

    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.steps = [Doubled(2, 1), native.Conv1D(2, 1)]

        def call(self, inputs):
            return self.steps[1](self.steps[0](inputs))

    model = vt.convert(Network())
    assert [type(layer) for layer in model.steps] == [Doubled, vt.layers.Conv1D]
    assert model(tf.ones((1, 3, 2))).shape == (1, 3, 2) and pop_kernel_names() == ["conv"]
    with pytest.raises(TypeError, match="must be a Keras model"):
        vt.convert(tf.Module())


def test_conv_layer_calls_overridden_convolution_op(pop_kernel_names):
    class Negated(vt.layers.Conv2D):
        def convolution_op(self, inputs, kernel):
            return super().convolution_op(inputs, -kernel)

    layer = Negated(1, 2, kernel_initializer="ones", bias_initializer="ones")
    assert layer(tf.ones((1, 2, 2, 1))).numpy().item() == -3 and pop_kernel_names() == ["conv"]


def test_global_average_pooling_supports_masks_and_integers():
    x, layer = tf.constant([[[1.0], [3.0], [0.0]]]), vt.layers.GlobalAveragePooling1D()
    assert layer(native.Masking()(x)).numpy().item() == 2
    assert layer(tf.constant([[[1], [2]]])).numpy().item() == 1.5


def build_extension_model():
    layers = vt.layers
    return keras.Sequential(
        [
            keras.Input((6, 6, 6, 2)),
            layers.Conv3D(2, 3, padding="same", method="direct"),
            layers.DepthwiseConv3D(3, padding="same", depth_multiplier=2),
            layers.MedianPooling3D(3, 1, "same"),
            layers.MinPooling3D(2, 1),
            layers.ExtractPatches((2, 3, 2), 2, padding="same", border="edge"),
            layers.Fold((5, 5, 5), (2, 3, 2), 2, padding="same", border="edge", weights="hann"),
        ]
    )


def compute_extension_reference(x, kernel, bias, depthwise, depthwise_bias):
    layout = {"channels_last": True}
    x = voxwin.conv(x, kernel.transpose(4, 3, 0, 1, 2), bias, 1, "same", **layout)
    depthwise = depthwise.reshape(3, 3, 3, 1, 4).transpose(4, 3, 0, 1, 2)
    x = voxwin.conv(x, depthwise, depthwise_bias, 1, "same", groups=2, **layout)
    return voxwin.min_pool(voxwin.median_pool(x, 3, 1, "same", **layout), 2, 1, **layout)


def test_extension_layers_round_trip_through_keras_file(tmp_path, rng):
    model, x = build_extension_model(), rng.standard_normal((2, 6, 6, 6, 2), np.float32)
    assert model.output_shape == (None, 5, 5, 5, 4)
    randomize_weights(model, rng)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert list(map(type, loaded.layers)) == list(map(type, model.layers))
    assert_all_close([loaded(x)], [compute_extension_reference(x, *model.get_weights())])


@pytest.mark.skipif(
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16),
    reason="Keras cannot read the initializers that a later Keras wrote",
)
def test_load_model_reads_first_release_file(rng):
    model = keras.saving.load_model(STORED_MODEL_PATH)
    x = rng.standard_normal((2, 6, 6, 6, 2), np.float32)
    assert list(map(type, model.layers)) == list(map(type, build_extension_model().layers))
    assert model.layers[0].method == "direct"
    assert_all_close([model(x)], [compute_extension_reference(x, *model.get_weights())])


def test_load_model_restores_converted_model_from_0_3():
    model = keras.saving.load_model(STORED_MODEL_PATH.with_name("model-0.3.keras"))
    with np.load(STORED_MODEL_PATH.with_name("model-0.3.npz")) as stored:
        assert_all_close([model(stored["input"])], [stored["output"]])
    _, conv, inner, maximum, mean, *_ = model.layers
    assert [type(model), type(inner)] == [vt.models.Functional, vt.models.Sequential]
    assert conv.method == "direct" and (maximum.border, mean.skip_nan) == ("wrap", True)
    assert all(layer.converted for layer in [conv, *inner.layers]) and not maximum.converted
    assert len(vt.report(model).converted) == 8


def test_border_skip_nan_and_mode_pools_persist_through_revert_and_save(tmp_path):
    pools = [
        vt.layers.MaxPooling1D(2, 1, "same", skip_nan=True),
        vt.layers.AveragePooling1D(2, 1, "same", border="wrap"),
        vt.layers.MedianPooling1D(3, 1, "same", border="edge"),
        vt.layers.ModePooling1D(2),
    ]
    signal, labels = keras.Input((4, 1)), keras.Input((4, 1), dtype="int32")
    outputs = [pools[2](pools[1](pools[0](signal))), pools[3](labels)]
    vt.revert(keras.Model([signal, labels], outputs)).save(tmp_path / "model.keras")
    inputs = np.array([[1, np.nan, 3, 9], [7, 7, 5, 2]])[:, None, :, None]
    results = keras.saving.load_model(tmp_path / "model.keras")([inputs[0], inputs[1].astype("i4")])
    assert [np.ravel(result).tolist() for result in results] == [[2, 6, 6, 5], [7, 2]]


def test_registered_names_are_stable():
    names = {name for name, *_ in LAYERS} | {"DepthwiseConv3D", "ExtractPatches", "Fold"}
    names |= {f"{kind}Pooling{rank}D" for kind in ("Min", "Median", "Mode") for rank in (1, 2, 3)}
    for name in names:
        assert keras.saving.get_registered_object(f"voxwin>{name}") is getattr(vt.layers, name)


def test_converted_files_and_weights_are_interchangeable(tmp_path, volumes, rng):
    model, other = vt.convert(build_unet()), build_unet()
    randomize_weights(model, rng)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded.layers[1]) is vt.layers.Conv3D
    other.load_weights(tmp_path / "model.keras")
    assert_all_close([loaded(volumes), other(volumes)], [model(volumes)] * 2)


def test_export_writes_native_ops(tmp_path, volumes, pop_kernel_names):
    model = vt.convert(build_unet())
    expected = model.predict(volumes, verbose=0)
    model.export(tmp_path, verbose=False)
    graph = (tmp_path / "saved_model.pb").read_bytes()
    assert b"PyFunc" not in graph and b"MaxPool3D" in graph and b"Conv3DBackpropInput" in graph
    pop_kernel_names()
    loaded = tf.saved_model.load(tmp_path)
    assert_all_close([loaded.serve(volumes)], [expected])
    assert pop_kernel_names() == []
