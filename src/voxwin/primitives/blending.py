"""The weighted mean of overlapping patches, accumulated one batch at a time."""

from collections.abc import Sequence

import numpy as np

from voxwin.plans import machine
from voxwin.plans.layouts import pad_to_rank3
from voxwin.plans.pointwise.blending import plan_blend
from voxwin.primitives.launch import launch_kernel
from voxwin.runtime.isa import get_element_type, kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings


def blend(
    accumulator: Array,
    origin: Sequence[int],
    patches: Array,
    weights: Array,
    starts: Sequence[Array],
    patch_indices: Array,
    settings: ThreadSettings | None = None,
) -> bool:
    """Add ``patches`` to ``accumulator``; return whether every completed position had any weight.

    ``starts`` lists the patch offsets along each spatial axis, followed by the axis's size. Each
    row of ``patch_indices`` holds a patch's sample index and its index into ``starts`` for each
    axis. Across all calls, every patch must occur once, in row-major order. A position may be
    uninitialized before its first patch, and holds the mean after its last.

    ``accumulator`` is the region of the output that begins at ``origin``, a sample index and a
    position. It is float32, float64 or complex. ``weights`` has its real dtype, and the shape of
    a patch without channels.
    """
    if not patches.size:
        return True
    if accumulator.dtype.kind == "c":
        rest = weights, starts, patch_indices, settings
        imaginary = patches.imag if patches.dtype.kind == "c" else np.broadcast_to(0, patches.shape)
        blend(accumulator.imag, origin, imaginary, *rest)
        return blend(accumulator.real, origin, patches.real, *rest)
    if get_element_type(patches.dtype) == kernels.Element.OPAQUE:
        patches = patches.astype(accumulator.dtype)
    # The kernel treats samples, channels and absent spatial axes as extra axes of the patch grid.
    first_sample, channels = origin[0], accumulator.shape[1]
    leading_starts = [
        np.arange(len(accumulator) + 1, dtype=np.intp),
        np.array([0, channels], np.intp),
    ]
    grid_indices = np.zeros((len(patch_indices), 5), np.intp)
    grid_indices[:, 0], grid_indices[:, -len(starts) :] = (
        patch_indices[:, 0] - first_sample,
        patch_indices[:, 1:],
    )
    arrays = patches, np.broadcast_to(weights, (1, channels, *weights.shape))
    layout = [*leading_starts, *pad_to_rank3(starts, np.arange(2, dtype=np.intp))], grid_indices
    plan = plan_blend(
        accumulator.shape, accumulator.strides, accumulator.dtype, patches.shape, machine.HOST
    )
    padded_origin = [0, 0, *pad_to_rank3(origin[1:], 0)]
    return bool(
        launch_kernel(
            kernels.blend_patches, plan, settings, accumulator, padded_origin, *arrays, *layout
        )
    )
