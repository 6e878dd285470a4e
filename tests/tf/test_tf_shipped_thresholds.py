"""With the shipped fallback thresholds, one model mixes voxwin kernels with native ops."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import voxwin_tf as vt

from voxwin.ops import fallback


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("is_training", [True, False])
def test_converted_model_matches_native(
    is_training, is_traced, shipped_thresholds, pop_kernel_names, monkeypatch, rng
):
    def run_step(x):
        if not is_training:
            return [model(x, training=False)]
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        return [y, *tape.gradient(y, model.trainable_weights, tf.cos(y))]

    monkeypatch.setattr(fallback, "MIN_WORK", shipped_thresholds)
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((32, 32, 32, 8)),
            layers.Conv3D(16, 3, padding="same", activation="tanh"),
            layers.AveragePooling3D(16),
            layers.Conv3D(4, 1),
            layers.GroupNormalization(2),
            layers.UpSampling3D(2),
        ]
    )
    x = tf.constant(rng.standard_normal((2, 32, 32, 32, 8), np.float32))
    expected = run_step(x)
    vt.convert(model)
    results = tf.function(run_step)(x) if is_traced else run_step(x)
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, reference, 0, 1e-4 * np.abs(reference).max())
    names = set(pop_kernel_names())
    assert names & {"conv", "fused"}
    if is_training:  # An eager call is in Python either way, so only a graph has the fallback.
        assert ("resample" in names) != is_traced
