"""A Keras 3-D U-Net, and each implementation that runs it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.networks import measurement
from benchmarks.networks.measurement import FLOAT32, GRADIENT, Implementation

NETWORK, SHAPE = "Keras U-Net", (1, 64, 64, 64, 1)
IMPLEMENTATIONS = {
    "inference": ("tensorflow", "convert", "fused"),
    "training": ("tensorflow", "convert"),
}


def _build_unet(widths: tuple[int, ...] = (32, 64, 128)) -> Any:
    import keras
    from keras import layers

    def apply_block(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.Conv3D(width, 3, padding="same")(x)
            # With no momentum, one training call gives it the input's statistics.
            x = layers.ReLU()(layers.BatchNormalization(momentum=0)(x))
        return x

    keras.utils.set_random_seed(0)
    x = volume = keras.Input(SHAPE[1:])
    skips = []
    for width in widths[:-1]:
        skips.append(apply_block(x, width))
        x = layers.MaxPooling3D()(skips[-1])
    x = apply_block(x, widths[-1])
    for width in reversed(widths[:-1]):
        x = apply_block(layers.Concatenate()([skips.pop(), layers.UpSampling3D()(x)]), width)
    return keras.Model(volume, layers.Conv3D(1, 1)(x))


def prepare_files(network: str, directory: Path) -> None:
    """Store the model, its input and its native results, for every implementation."""
    model, x = _build_unet(), np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    model(x, training=True)
    model.save(directory / "model.keras")
    np.save(directory / "input.npy", x)
    for mode in IMPLEMENTATIONS:
        np.save(directory / f"{mode}.npy", _bind_step(model, x, mode)())


def build_implementation(
    network: str, name: str, mode: str, directory: Path, threads: int
) -> Implementation:
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    model = keras.saving.load_model(directory / "model.keras")
    implementation = functools.partial(
        Implementation, tolerance=GRADIENT if mode == "training" else FLOAT32
    )
    if name != "tensorflow":
        import voxwin_tf
        from voxwin_tf import placement

        import voxwin

        voxwin.set_num_threads(threads)
        # Each dispatch decision is made when the graph is traced.
        decisions = measurement.count_dispatch_decisions(placement, "is_native_faster")
        implementation = functools.partial(implementation, counts=decisions)
        model = voxwin_tf.fuse(model) if name == "fused" else voxwin_tf.convert(model)
    return implementation(_bind_step(model, np.load(directory / "input.npy"), mode))


def _bind_step(model: Any, x: np.ndarray, mode: str) -> Callable[[], Any]:
    import keras
    import tensorflow as tf

    optimizer, tensor = keras.optimizers.SGD(1e-4), tf.constant(x)

    def train(x: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True)))
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply(gradients, model.trainable_weights)
        return gradients

    if mode == "training":
        step = tf.function(train).get_concrete_function(tensor)
        return lambda: measurement.sample_gradients(gradient.numpy() for gradient in step(tensor))
    infer = tf.function(lambda x: model(x, training=False)).get_concrete_function(tensor)
    return lambda: infer(tensor)
