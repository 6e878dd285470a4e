"""Patches, pooling, convolution and a Keras U-Net in TensorFlow, native and through voxwin."""

from functools import partial

import brain
import keras
import numpy as np
import tensorflow as tf
import voxwin_tf
from comparison import Comparison, Timed, compare_results, time_call
from keras import layers
from tqdm import tqdm


def compare_ops(scan: brain.Scan) -> list[Comparison]:
    volume = tf.constant(scan.t1[None, ..., None])
    stem, dense = tf.random.normal((3, 3, 3, 1, 32)), tf.random.normal((3, 3, 3, 32, 32))
    ones = [1] * 5
    core = volume[:, ::2, ::2, ::2]
    features = tf.nn.relu(tf.nn.conv3d(core, stem, ones, "SAME"))
    calls = [
        (tf, "extract_volume_patches", "4x4x4, stride 2", volume, [1, 4, 4, 4, 1], [1, 2, 2, 2, 1]),
        (tf.nn, "max_pool3d", "3x3x3, stride 1", volume, 3, 1),
        (tf.nn, "avg_pool3d", "3x3x3, stride 1", volume, 3, 1),
        (tf.nn, "conv3d", "3x3x3, 1 to 32 channels", core, stem, ones),
        (tf.nn, "conv3d", "3x3x3, 32 to 32 channels", features, dense, ones),
    ]
    rows = []
    for module, name, detail, *arguments in tqdm(calls, "TensorFlow ops", unit="op"):
        graphs = [tf.function(getattr(library, name)) for library in (module, voxwin_tf)]
        both = [time_call(partial(graph, *arguments, "SAME"), repeats=5) for graph in graphs]
        rows.append(compare_results(f"TensorFlow {name}: {detail}", *both))
    return rows


def build_block(x, width: int):
    for _ in range(2):
        x = layers.Conv3D(width, 3, padding="same", activation="relu")(x)
    return x


def build_unet(width: int = 32) -> keras.Model:
    keras.utils.set_random_seed(0)
    image = keras.Input((None, None, None, 1))
    fine = build_block(image, width)
    coarse = layers.Conv3DTranspose(width, 2, 2)(
        build_block(layers.MaxPooling3D(2)(fine), 2 * width)
    )
    merged = build_block(layers.Concatenate()([fine, coarse]), width)
    return keras.Model(image, layers.Conv3D(len(brain.CLASSES), 1)(merged))


def fit_model(model: keras.Model, images: np.ndarray, labels: np.ndarray) -> list[float]:
    losses = []
    loss_callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
    )
    model.fit(images, labels, brain.BATCH, shuffle=False, verbose=0, callbacks=[loss_callback])
    return losses


def time_prediction(model: keras.Model, images: np.ndarray) -> Timed:
    predict = partial(model.predict, batch_size=brain.BATCH, verbose=0)
    predict(images[: 2 * brain.BATCH])  # The first call traces its graph, as that of fit does.
    return time_call(partial(predict, images))


def compare_unets(batches: list) -> list[Comparison]:
    images, labels = (np.concatenate(arrays) for arrays in zip(*batches, strict=True))
    images = images[..., None]
    predicted, fitted = [], []
    for model in tqdm(
        [build_unet(), voxwin_tf.convert(build_unet())], "Keras U-Nets", unit="model"
    ):
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        predicted.append(time_prediction(model, images))
        fit_model(model, images[: 2 * brain.BATCH], labels[: 2 * brain.BATCH])
        fitted.append(time_call(partial(fit_model, model, images, labels)))
    fused = time_prediction(voxwin_tf.fuse(build_unet()), images)
    return [
        compare_results(f"Keras U-Net: predict {len(images)} patches", *predicted),
        compare_results("Keras U-Net: the same, fused", predicted[0], fused),
        compare_results(f"Keras U-Net: fit {len(batches)} steps", *fitted),
    ]


def run_comparisons(scan: brain.Scan, batches: list) -> list[Comparison]:
    tf.random.set_seed(0)
    return compare_ops(scan) + compare_unets(batches)
