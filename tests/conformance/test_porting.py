"""One network with the same weights in PyTorch and Keras gives the same outputs and gradients."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import voxwin_tf
import voxwin_torch


def build_keras_network(layers):
    keras.utils.set_random_seed(0)
    options = {"padding": "same", "bias_initializer": "random_normal"}
    return keras.Sequential(
        [
            keras.Input((None, None, None, 2)),
            layers.Conv3D(16, (3, 4, 5), 2, activation="tanh", **options),
            layers.MaxPooling3D(3, 2, "same"),
            layers.Conv3D(16, 3, activation="tanh", **options),
            layers.Conv3DTranspose(4, 3, 2, activation="tanh", **options),
            layers.AveragePooling3D((2, 3, 3), 2, "same"),
            layers.Conv3D(3, 1, **options),
        ]
    )


def build_pytorch_network():
    return torch.nn.Sequential(
        voxwin_torch.Conv3d(2, 16, (3, 4, 5), 2, "same"),
        torch.nn.Tanh(),
        voxwin_torch.MaxPool3d(3, 2, "same"),
        voxwin_torch.Conv3d(16, 16, 3, 1, "same"),
        torch.nn.Tanh(),
        voxwin_torch.ConvTranspose3d(16, 4, 3, 2, "same"),
        torch.nn.Tanh(),
        voxwin_torch.AvgPool3d((2, 3, 3), 2, "same", count_include_pad=False),
        voxwin_torch.Conv3d(4, 3, 1),
    )


def convert_weight(weight):
    """The same transpose applies to convolutions and transposed convolutions."""
    array = np.asarray(weight)
    return torch.tensor(array.transpose(4, 3, 0, 1, 2) if array.ndim == 5 else array)


def convert_volume(volume):
    return torch.tensor(np.moveaxis(volume, -1, 1))


@pytest.mark.parametrize("sizes", [(16, 18, 20), (13, 15, 21)], ids=["even", "odd"])
@pytest.mark.parametrize("layers", [keras.layers, voxwin_tf.layers], ids=["native", "voxwin"])
@pytest.mark.tensorflow
def test_ported_network_matches_keras_outputs_and_gradients(rng, layers, sizes):
    source, target = build_keras_network(layers), build_pytorch_network()
    target.load_state_dict(
        dict(zip(target.state_dict(), map(convert_weight, source.weights), strict=True))
    )

    x = tf.Variable(rng.standard_normal((2, *sizes, 2), np.float32))
    with tf.GradientTape() as tape:
        y = source(x)
        loss = tf.reduce_sum(tf.sin(y))
    dx, *dweights = tape.gradient(loss, [x, *source.weights])
    expected_tensors = [
        convert_volume(y.numpy()),
        convert_volume(dx.numpy()),
        *map(convert_weight, dweights),
    ]

    x = convert_volume(x.numpy()).requires_grad_()
    y = target(x)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *target.parameters()])
    for actual, expected in zip([y, *gradients], expected_tensors, strict=True):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item()
        )
