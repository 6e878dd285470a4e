"""Patches, pooling and convolution in 1-D to 3-D on NumPy arrays.

Arrays are ``(N, C, *spatial)``, or ``(N, *spatial, C)`` with ``channels_last=True``.
"""

from voxwin import shapes
from voxwin.blending import gaussian_weights, hann_weights
from voxwin.convolution import bias_add, conv, conv_plan, conv_transpose
from voxwin.patches import extract_image_patches, fold, images2neibs, neibs2images, unfold
from voxwin.pooling import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    lp_pool,
    max_pool,
    max_unpool,
    median_pool,
    min_pool,
    mode_pool,
)
from voxwin.runtime.allocator import release_memory
from voxwin.runtime.threads import get_num_threads, set_num_threads
from voxwin.tiling import map_patches

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "bias_add",
    "conv",
    "conv_plan",
    "conv_transpose",
    "extract_image_patches",
    "fold",
    "gaussian_weights",
    "get_num_threads",
    "global_avg_pool",
    "global_max_pool",
    "hann_weights",
    "images2neibs",
    "lp_pool",
    "map_patches",
    "max_pool",
    "max_unpool",
    "median_pool",
    "min_pool",
    "mode_pool",
    "neibs2images",
    "release_memory",
    "set_num_threads",
    "shapes",
    "unfold",
]
