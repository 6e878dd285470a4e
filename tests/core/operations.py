"""One call of each public function, on an (N, 4, H, W) array, for the tests that cover them all."""

import numpy as np

import voxwin

WEIGHT = np.random.default_rng(1).standard_normal((4, 4, 3, 3)).astype(np.float32)


def _unpool(x, transform):
    indices = np.arange(x.shape[2] * x.shape[3]).reshape(x.shape[2:]) * 4
    return voxwin.max_unpool(x, transform(np.broadcast_to(indices, x.shape).copy()), 2)


def _fold(x, **options):
    return voxwin.fold(x, (x.shape[2] + 1, x.shape[3] + 1), 2, **options)


def _neibs2images(x, transform):
    return voxwin.neibs2images(transform(voxwin.images2neibs(x, 2)), 2, x.shape)


# Each takes x, and a function that transforms the call's other array arguments.
OPERATIONS = {
    "conv": lambda x, a: voxwin.conv(x, a(WEIGHT), a(WEIGHT[0, :, 0, 0]), 1, 1),
    "conv direct": lambda x, a: voxwin.conv(
        x, a(WEIGHT), None, 2, 2, border="wrap", method="direct"
    ),
    "conv depthwise": lambda x, a: voxwin.conv(x, a(WEIGHT[:, :1]), groups=4),
    "conv_transpose": lambda x, a: voxwin.conv_transpose(x, a(WEIGHT), a(WEIGHT[0, :, 0, 0]), 2),
    "max_pool": lambda x, a: voxwin.max_pool(x, 3, 1, 1),
    "max_pool indices": lambda x, a: voxwin.max_pool(x, 2, return_indices=True)[1],
    "min_pool": lambda x, a: voxwin.min_pool(x, 3, 2, "same"),
    "median_pool": lambda x, a: voxwin.median_pool(x, 3, 1, 1),
    "mode_pool": lambda x, a: voxwin.mode_pool(x > 0, 2),
    "median_pool edge": lambda x, a: voxwin.median_pool(x, 13, 1, 6, border="edge", skip_nan=True),
    "avg_pool": lambda x, a: voxwin.avg_pool(x, 3, 2, 1),
    "lp_pool": lambda x, a: voxwin.lp_pool(x, 2, 2),
    "adaptive_max_pool": lambda x, a: voxwin.adaptive_max_pool(x, 5),
    "adaptive_avg_pool": lambda x, a: voxwin.adaptive_avg_pool(x, 5),
    "global_max_pool": lambda x, a: voxwin.global_max_pool(x),
    "global_avg_pool": lambda x, a: voxwin.global_avg_pool(x),
    "max_unpool": _unpool,
    "unfold": lambda x, a: voxwin.unfold(x, 3, 2, 2, border="reflect"),
    "fold": lambda x, a: _fold(x),
    "fold weights": lambda x, a: _fold(x, weights=a(np.array([[1.0, 2.0], [3.0, 4.0]]))),
    "bias_add": lambda x, a: voxwin.bias_add(x, a(WEIGHT[0, :, 0, 0])),
    "images2neibs": lambda x, a: voxwin.images2neibs(x, 3, 2, "wrap_centered"),
    "neibs2images": _neibs2images,
    "extract_image_patches": lambda x, a: voxwin.extract_image_patches(x, 3, 2, 2, "same_lower"),
    "map_patches": lambda x, a: voxwin.map_patches(np.square, x, 16),
}


def run_operation(name, x):
    return OPERATIONS[name](x, np.asarray)


def to_channels_last(array):
    """A contiguous channels-last copy of ``array``."""
    return np.ascontiguousarray(np.moveaxis(array, 1, -1))


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal shapes, and values within ``tolerance`` times the largest expected magnitude."""
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
