"""``fuse``, compared with the unfused model."""

import concurrent.futures
import pickle
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import voxwin_tf as vt

native = keras.layers
ACTIVATIONS = ["relu", "relu6", "leaky_relu", "elu", "silu", "gelu", "sigmoid", "tanh", "hard_silu"]


@pytest.fixture
def pop_schedule_count(pop_kernel_names):
    """A function that returns the number of schedules run since its last call."""
    return lambda: pop_kernel_names().count("fused")


def randomize_weights(model, rng):
    for weight in model.weights:
        if len(weight.shape) == 1:
            weight.assign(
                rng.uniform(0.5, 1.5, weight.shape) - ("variance" not in weight.name) * 0.75
            )
        elif weight.name == "alpha":
            weight.assign(rng.uniform(-1, 1, weight.shape))
    return model


def assert_structures_close(actual, expected, tolerance=1e-4):
    keras.tree.assert_same_structure(actual, expected)
    for a, b in zip(*map(keras.tree.flatten, (actual, expected)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b[np.isfinite(b)]).max(initial=0))


def build_random_model(rng, pools=("Max", "Average")):
    """Build a model with branches, shared tensors and layers, nesting and unfusable layers."""
    rank = int(rng.integers(1, 4))

    def choose_one(*options):
        return options[rng.integers(len(options))]

    def make_layer(name, *args, **options):
        return getattr(native, name.format(f"{rank}D"))(*args, **options)

    def make_conv(width=None, **options):
        activation = choose_one(None, None, "softplus", choose_one(*ACTIVATIONS))
        options = (
            dict(padding="same", activation=activation, use_bias=choose_one(True, False)) | options
        )
        return make_layer(
            "Conv{}", width or choose_one(2, 5, 8, 18), choose_one(1, 2, 3, 3), **options
        )

    def choose_matching_tensor(x):
        """Pick a tensor with the spatial shape of ``x``, possibly ``x`` itself."""
        return choose_one(*[y for y in tensors if y.shape[:-1] == x.shape[:-1]])

    def apply_shared_conv(x):
        layer = make_conv(x.shape[-1])
        return layer(layer(x))

    def apply_nested_model(x):
        inner = keras.Sequential(
            [make_conv(x.shape[-1]), native.BatchNormalization(), native.ReLU()]
        )
        return inner(inner(x))

    def upsample_or_pool(x, layer):
        return (
            layer(x) if max(x.shape[1:-1]) < 12 else make_layer("AveragePooling{}", 2, 2, "same")(x)
        )

    steps = [
        lambda x: make_conv()(x),
        lambda x: make_conv(strides=2)(x),
        lambda x: make_conv(dilation_rate=2)(x),
        lambda x: make_conv(padding="valid")(make_layer("ZeroPadding{}", 1)(x)),
        lambda x: (make_layer("DepthwiseConv{}", 3, 1, "same", 2) if rank < 3 else make_conv())(x),
        lambda x: (make_layer("SeparableConv{}", 4, 3, 1, "same") if rank < 3 else make_conv())(x),
        lambda x: upsample_or_pool(
            x, make_layer("Conv{}Transpose", 3, choose_one(2, 3), 2, choose_one("same", "valid"))
        ),
        lambda x: upsample_or_pool(x, make_layer("UpSampling{}", 2)),
        lambda x: upsample_or_pool(x, native.UpSampling2D(2, None, "bilinear")) if rank == 2 else x,
        lambda x: make_layer(
            choose_one(*pools) + "Pooling{}", choose_one(2, 3), choose_one(1, 2), "same"
        )(x),
        lambda x: native.BatchNormalization(
            center=choose_one(True, False), scale=choose_one(True, False)
        )(x),
        lambda x: native.GroupNormalization(choose_one(1, -1), epsilon=0.1)(x),
        lambda x: native.Activation(choose_one(*ACTIVATIONS))(x),
        lambda x: choose_one(
            native.LeakyReLU(0.1), native.ELU(0.5), native.ReLU(2), native.Softmax()
        )(x),
        lambda x: native.PReLU(shared_axes=list(range(1, rank + 1)))(x),
        lambda x: native.Dense(6, choose_one(None, "gelu"))(native.Dropout(0.5)(x)),
        lambda x: native.Concatenate()(
            [x, *[choose_matching_tensor(x) for _ in range(choose_one(1, 2))]]
        ),
        lambda x: choose_one(native.Add, native.Subtract)()(
            [x, make_conv(x.shape[-1])(choose_matching_tensor(x))]
        ),
        lambda x: x * make_conv(1, activation="sigmoid")(choose_matching_tensor(x)) + 0.5,
        lambda x: native.Multiply()([x, make_layer("GlobalAveragePooling{}", keepdims=True)(x)]),
        lambda x: keras.ops.concatenate([2 - x, keras.ops.flip(x, 1)], -1),
        apply_shared_conv,
        apply_nested_model,
    ]
    sizes = rng.integers(5, 11, rank).tolist()
    inputs = [keras.Input((*sizes, choose_one(1, 3, 16))) for _ in range(choose_one(1, 2))]
    tensors = [make_conv()(x) for x in inputs]
    extra_outputs = tensors[:-1]
    for _ in range(10):
        tensors.append(choose_one(*steps)(choose_one(*tensors[-2:], tensors[-1])))
    return randomize_weights(
        keras.Model(inputs, [*extra_outputs, tensors[-1], choose_one(*tensors[-5:-1])]), rng
    )


def make_inputs(model, rng, batch=2):
    return [rng.standard_normal((batch, *x.shape[1:]), np.float32) for x in model.inputs]


SEEDS = [*range(20), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 200)]]


@pytest.mark.parametrize("seed", SEEDS)
def test_fuse_matches_unfused_random_model(seed, pop_schedule_count):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    model = build_random_model(rng)
    fused, x = vt.fuse(model), make_inputs(model, rng)
    expected = model(x)
    assert_structures_close(fused(x), expected)
    count, schedule = pop_schedule_count(), fused.schedule()
    assert count == schedule.count("fused: ") > 0
    assert not re.search(r"in TensorFlow: \S+ to ", schedule)  # every partition has a plan
    if seed % 4 == 0:
        assert_structures_close(tf.function(fused)(x), expected)
        assert pop_schedule_count() == count


def build_unet(dtype=None, data_format="channels_last"):
    keras.utils.set_random_seed(0)
    axis, channels_last = (-1, True) if data_format == "channels_last" else (1, False)
    layout = dict(dtype=dtype, data_format=data_format)

    def make_block(width):
        conv = native.Conv2D(width, 3, padding="same", **layout)
        norm = native.BatchNormalization(axis, dtype=dtype)
        return keras.Sequential([conv, norm, native.LeakyReLU(dtype=dtype)])

    inputs = keras.Input(
        (None, None, 2) if channels_last else (2, None, None),
        dtype=(dtype == "float64" and dtype) or None,
    )
    skip = make_block(4)(inputs)
    x = native.UpSampling2D(**layout)(make_block(6)(native.AveragePooling2D(2, **layout)(skip)))
    x = make_block(4)(native.Concatenate(axis, dtype=dtype)([skip, x]))
    outputs = native.Conv2D(1, 1, activation="sigmoid", **layout)(x)
    return randomize_weights(keras.Model(inputs, outputs, name="unet"), np.random.default_rng(0))


@pytest.fixture
def images(rng):
    return rng.standard_normal((3, 12, 10, 2), np.float32)


@pytest.mark.parametrize("prepare", [lambda model: model, vt.convert], ids=["native", "converted"])
def test_fused_graph_runs_dynamic_sizes_in_one_call(prepare, images, pop_schedule_count):
    fused, model = vt.fuse(prepare(build_unet())), build_unet()
    function = tf.function(fused, input_signature=[tf.TensorSpec((None, None, None, 2))])
    for x in images, images[:1, :4, :6]:
        assert_structures_close(function(x), model(x))
        assert pop_schedule_count() == 1
    assert_structures_close(
        fused.predict(images, 2, verbose=0), model.predict(images, 2, verbose=0)
    )
    assert pop_schedule_count() == 2
    assert function(images[:0]).shape == (0, 12, 10, 1)
    with pytest.raises(tf.errors.OpError, match=r"(?i)concat"):
        function(images[:, :5])


def test_fuse_reads_updated_weights_and_statistics(images, rng):
    model = build_unet()
    fused = vt.fuse(model)
    function = tf.function(fused)
    assert all(a is b for a, b in zip(fused.weights, model.weights, strict=True))
    first = function(images)
    first_copy = first.numpy().copy()
    for change in lambda: randomize_weights(model, rng), lambda: model(images * 9, training=True):
        change()
        assert_structures_close([function(images), fused(images)], [model(images)] * 2)
    np.testing.assert_array_equal(first, first_copy)


def test_fuse_propagates_nan_like_unfused_model(images):
    model = build_unet()
    images[1, 0, 0, 0] = np.nan
    expected = model(images)
    assert 0 < np.isnan(expected).mean() < 1 / 3
    assert_structures_close(vt.fuse(model)(images), expected)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_fuse_supports_dtype_policies(policy, images, pop_schedule_count):
    model = build_unet(policy)
    fused = vt.fuse(model)
    for function in fused, tf.function(fused):
        assert_structures_close(
            function(images), model(images), 1e-6 if policy == "float64" else 2e-2
        )
        assert pop_schedule_count()


def test_fuse_supports_channels_first(images, pop_schedule_count):
    actual = vt.fuse(build_unet(data_format="channels_first"))(np.moveaxis(images, -1, 1))
    assert_structures_close(tf.transpose(actual, [0, 2, 3, 1]), build_unet()(images))
    assert pop_schedule_count() == 1


def test_fuse_supports_nested_structures_masks_and_forced_training(rng, pop_schedule_count):
    signal, tokens = keras.Input((8, 3), name="signal"), keras.Input((8,), dtype="int32")
    a, b = keras.Input((8, 4)), keras.Input((8, 4))
    inner = keras.Model({"b": b, "a": a}, [native.Conv1D(2, 3)(a) * 2, a - b])
    x = native.Conv1D(4, 3, padding="causal")(signal)
    embedded = native.BatchNormalization()(native.Embedding(5, 4, mask_zero=True)(tokens))
    outputs = {
        "inner": inner({"a": x, "b": native.Conv1D(4, 1)(x)})[1],
        "masked": native.GlobalAveragePooling1D(keepdims=True)(embedded),
        "trained": native.BatchNormalization()(x, training=True),
        "same": signal,
    }
    model = keras.Model({"signal": signal, "tokens": tokens}, outputs)
    inputs = {
        "signal": rng.standard_normal((2, 8, 3), np.float32),
        "tokens": np.eye(2, 8, dtype="i"),
    }
    assert_structures_close(vt.fuse(model)(inputs), model(inputs))
    assert pop_schedule_count() == 1


class ScaleByTrainingFlag(keras.Layer):
    def call(self, x, training=True):
        return x * (2.0 if training else 3.0)


@pytest.mark.parametrize("kwargs", [{}, {"training": False}], ids=str)
def test_fuse_passes_training_argument_like_native_model(kwargs, rng, pop_schedule_count):
    x = keras.Input((8, 3))
    inner = keras.Sequential([keras.Input((8, 4)), native.Conv1D(4, 1), ScaleByTrainingFlag()])
    y = native.Conv1D(4, 1)(x)
    outputs = [
        ScaleByTrainingFlag()(y),
        inner(y, training=False),
        native.Conv1D(2, 1)(native.BatchNormalization()(native.Conv1D(2, 3)(y), training=True)),
    ]
    for output in outputs:
        model, data = keras.Model(x, output), rng.standard_normal((2, 8, 3), np.float32)
        expected = model(data, **kwargs)
        assert_structures_close(vt.fuse(model)(data, **kwargs), expected)
        assert pop_schedule_count()
        assert_structures_close(tf.function(vt.convert(model))(data, **kwargs), expected)
        assert pop_schedule_count()
        vt.revert(model)


def test_fuse_matches_native_after_layer_with_training_true(rng):
    x = keras.Input((8, 3))
    y = native.BatchNormalization()(native.Conv1D(4, 1)(x), training=True)
    model = keras.Model(x, native.BatchNormalization()(native.Conv1D(2, 3)(y) + 5))
    data = rng.standard_normal((2, 8, 3), np.float32)
    expected = model(data)
    assert_structures_close(vt.fuse(model)(data), expected)
    assert_structures_close(tf.function(vt.convert(model))(data), expected)


def test_fuse_gradients_match_unfused_model(images):
    model, x = build_unet(), tf.constant(images)
    fused = vt.fuse(model)
    traced = tf.function(fused).get_concrete_function(x)

    def compute_gradients(function, **options):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x, **options)
        return tape.gradient(y, [x, model.weights[0], model.weights[-1]])

    for function in fused, traced:
        assert_structures_close(compute_gradients(function), compute_gradients(model))
    assert_structures_close(
        compute_gradients(fused, training=True), compute_gradients(model, training=True)
    )


def test_fused_model_saves_exports_and_compiles_as_native_model(
    images, tmp_path, pop_schedule_count
):
    model = build_unet()
    fused, expected = vt.fuse(model), model(images)
    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]
    module.run = tf.function(fused, input_signature=[tf.TensorSpec(images.shape)])
    assert_structures_close(module.run(images), expected)
    assert pop_schedule_count() == 1
    fused.save(tmp_path / "model.keras")
    fused.export(tmp_path / "exported", verbose=False)
    tf.saved_model.save(module, tmp_path / "saved")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    exported, saved = (tf.saved_model.load(tmp_path / name) for name in ("exported", "saved"))
    assert type(loaded) is type(model)
    compiled = [tf.function(function, jit_compile=True) for function in (fused, module.run)]
    for function in loaded, exported.serve, saved.run, *compiled:
        assert_structures_close(function(images), expected)
    assert pop_schedule_count() == 0
    assert_structures_close(pickle.loads(pickle.dumps(fused))(images), expected)
    assert pop_schedule_count() == 1


def test_fused_sequential_model_loads_native_weight_file(images, tmp_path, rng):
    def build_model():
        layers = [
            native.Conv2D(3, 3),
            native.BatchNormalization(),
            native.Flatten(),
            native.Dense(2),
        ]
        return randomize_weights(keras.Sequential([keras.Input(images.shape[1:]), *layers]), rng)

    fused, other = vt.fuse(build_model()), build_model()
    other.save_weights(tmp_path / "model.weights.h5")
    fused.load_weights(tmp_path / "model.weights.h5")
    assert_structures_close(fused(images), other(images))


def test_fused_model_runs_in_threads_and_datasets(images, pop_schedule_count):
    model = build_unet()
    fused, batches = vt.fuse(model), [images * i for i in range(1, 7)]
    expected = [model(x) for x in batches]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert_structures_close(list(pool.map(tf.function(fused), batches)), expected)
    assert_structures_close(list(tf.data.Dataset.from_tensor_slices(batches).map(fused)), expected)
    assert pop_schedule_count() == 12


def test_schedule_lists_fused_and_unfused_layers():
    fused = vt.fuse(build_unet())
    first, *_, last = fused.schedule((1, 8, 8, 2)).splitlines()
    assert first.startswith("fused: ") and "convolutions: 4, other passes: 1" in first
    assert last.startswith("in TensorFlow: ") and "sigmoid" in last
    with pytest.raises(ValueError, match="every size"):
        fused.schedule()


def test_fuse_rejects_model_without_layer_graph(images):
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.conv = native.Conv2D(2, 3)

        def call(self, inputs):
            return self.conv(inputs)

    model, inputs = Network(), keras.Input(images.shape[1:])
    with pytest.raises(TypeError, match="Network overrides call"):
        vt.fuse(model)
    assert_structures_close(vt.fuse(keras.Model(inputs, model.call(inputs)))(images), model(images))
    with pytest.raises(ValueError, match="built"):
        vt.fuse(keras.Sequential([native.Conv2D(2, 3)]))
    with pytest.raises(TypeError, match="must be a Keras model"):
        vt.fuse(tf.Module())


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_converted_model_fuses_layers_in_their_state_at_trace_time(
    policy, images, tmp_path, pop_kernel_names
):
    keras.config.set_dtype_policy(policy)
    try:
        model, reference = vt.convert(build_unet()), build_unet()
    finally:
        keras.config.set_dtype_policy("float32")
    model.save(tmp_path / "model.keras")
    loaded, tolerance = keras.saving.load_model(tmp_path / "model.keras"), 1e-4
    if policy != "float32":
        tolerance = 2e-2
    for network in model, loaded:
        assert_structures_close(tf.function(network)(images), reference(images), tolerance)
        assert pop_kernel_names() == ["fused"]
    for network in model, reference:
        network.layers[-1].activation = keras.activations.tanh
    vt.revert(model.layers[1])
    assert_structures_close(tf.function(model)(images), reference(images), tolerance)
    assert pop_kernel_names() == ["fused"]
    assert type(model.layers[1]) is keras.Sequential and type(vt.revert(model)) is type(reference)


@pytest.mark.parametrize("prepare", [vt.fuse, vt.convert])
def test_fused_conv_of_standardized_constant_patch_equals_bias(prepare, pop_schedule_count):
    x = keras.Input((24, 24, 24, 1))
    mean, deviation = (f(x, (1, 2, 3), keepdims=True) for f in (keras.ops.mean, keras.ops.std))
    conv = native.Conv3D(32, 3, bias_initializer=keras.initializers.Constant(0.11))
    model = keras.Model(x, native.Conv3D(32, 3)(y := conv((x - mean) / (deviation + 1e-8))))
    model = keras.Model(x, [y, model.output])
    patch = np.full((1, 24, 24, 24, 1), -1000, np.float32)
    result = prepare(model).predict(patch, verbose=0)[0]
    assert pop_schedule_count() and (result == np.float32(0.11)).all()
