"""Unfold and its transpose."""

import numpy as np

from voxwin.plans import machine
from voxwin.plans.layouts import has_channels_last
from voxwin.plans.patches import plan_patches
from voxwin.primitives import halos
from voxwin.primitives.copies import allocate_dense
from voxwin.primitives.launch import launch_kernel
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Axis


def unfold(
    x: Array,
    patches: Array,
    axes: tuple[Axis, ...],
    border: str = "zeros",
    settings: ThreadSettings | None = None,
) -> None:
    """Fill ``patches``, an (N, C, *window, *grid) view, with exact copies in any dtype."""
    if patches.size:
        plan = plan_patches(
            patches.shape, patches.strides, patches.dtype, axes, border, False, machine.HOST
        )
        launch_kernel(kernels.run_patches, plan, settings, x, patches)


def pad_array(
    x: Array, axes: tuple[Axis, ...], border: str, settings: ThreadSettings | None
) -> Array:
    """Return a copy of ``x`` with the padding of ``axes``."""
    pad_axes = tuple(map(halos.make_pad_axis, axes))
    shape = (*x.shape[:2], *[axis.count for axis in pad_axes])
    out = allocate_dense(shape, has_channels_last(x.shape, x.strides), x.dtype)
    unfold(x, out[(slice(None), slice(None), *[None] * len(axes))], pad_axes, border, settings)
    return out


def fold(
    patches: Array,
    out: Array,
    axes: tuple[Axis, ...],
    border: str = "zeros",
    settings: ThreadSettings | None = None,
) -> None:
    """Sum (N, C, *window, *grid) ``patches`` into ``out``, which has their dtype.

    16-bit floats are summed in float32 and rounded once, integers wrap, and bools are ORed.
    Patches that do not overlap are copied, and may have any dtype.
    """
    if not patches.size:
        out.fill(0)
    elif out.size:
        plan = plan_patches(
            patches.shape, patches.strides, patches.dtype, axes, border, True, machine.HOST
        )
        launch_kernel(kernels.run_patches, plan, settings, out, patches)
        if out.dtype.kind == "b":
            np.not_equal(out.view(np.uint8), 0, out=out)
