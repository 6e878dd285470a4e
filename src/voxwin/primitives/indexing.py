"""Gather and scatter by argmax indices."""

import math

import numpy as np

from voxwin.plans import machine
from voxwin.plans.layouts import has_channels_last
from voxwin.plans.pool.scatter_gather import ScatterGatherCall, plan_scatter_gather
from voxwin.primitives.launch import launch_kernel
from voxwin.runtime.isa import kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Axis, Bins

FLAG_DTYPE = np.dtype(np.uint8)


def gather(x: Array, indices: Array, out: Array, settings: ThreadSettings | None = None) -> None:
    """Read ``x`` at flat spatial ``indices``. An index of -1 gives 0."""
    if out.size:
        _move_values("gather", x, out, indices, (), settings)


def scatter(
    values: Array,
    indices: Array,
    out: Array,
    axes: tuple[Axis | Bins, ...] | None = None,
    add: bool = True,
    settings: ThreadSettings | None = None,
) -> None:
    """Zero ``out``, then add or assign ``values`` at flat spatial ``indices``, skipping -1.

    ``add`` needs real ``values`` and a float ``out``; assignment takes any dtype. If ``indices``
    came from ``select``, passing its ``axes`` lets several threads work on one sample.
    """
    if not values.size or not out.size:
        out.fill(0)
    else:
        _move_values("accumulate" if add else "assign", out, values, indices, axes or (), settings)


def mask_overwritten_indices(
    indices: Array, out: Array, spatial_size: int, settings: ThreadSettings | None = None
) -> None:
    """Copy ``indices``, with -1 for each whose value ``scatter(add=False)`` would overwrite."""
    if not spatial_size:
        out.fill(-1)
    elif out.size:
        flat = _flatten_spatial(out)
        channels_last = has_channels_last(out.shape, out.strides)
        call = ScatterGatherCall(
            "keep_first",
            out.shape[:2],
            spatial_size,
            flat.shape[2],
            (),
            FLAG_DTYPE,
            out.dtype,
            channels_last,
        )
        _launch_checked(call, settings, None, flat[..., ::-1], _flatten_spatial(indices)[..., ::-1])
        _write_back(flat, out)


def _move_values(
    action: str,
    indexed: Array,
    values: Array,
    indices: Array,
    axes: tuple[Axis | Bins, ...],
    settings: ThreadSettings | None,
) -> None:
    flat = _flatten_spatial(indexed), _flatten_spatial(values), _flatten_spatial(indices)
    target, written = (values, flat[1]) if action == "gather" else (indexed, flat[0])
    sizes = indexed.shape[:2], flat[0].shape[2], flat[1].shape[2]
    channels_last = has_channels_last(written.shape, written.strides)
    _launch_checked(
        ScatterGatherCall(action, *sizes, axes, indexed.dtype, values.dtype, channels_last),
        settings,
        *flat,
    )
    _write_back(written, target)


def _launch_checked(
    call: ScatterGatherCall,
    settings: ThreadSettings | None,
    indexed: Array | None,
    values: Array,
    indices: Array,
) -> None:
    plan = plan_scatter_gather(call, machine.HOST)
    if not launch_kernel(kernels.transfer_at_indices, plan, settings, indexed, values, indices):
        raise ValueError(
            f"indices must be from -1 to {call.position_count - 1}, "
            f"got {indices.min()} to {indices.max()}"
        )


def _flatten_spatial(array: Array) -> Array:
    """Reshape to (N, C, positions). Copies unless the spatial axes merge in row-major order."""
    shape = array.shape
    return array if len(shape) == 3 else array.reshape(shape[0], shape[1], math.prod(shape[2:]))


def _write_back(flat: Array, target: Array) -> None:
    if not np.may_share_memory(flat, target):
        target[...] = flat.reshape(target.shape)
