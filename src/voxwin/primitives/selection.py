"""Pooling that selects one element of each window, with a border or with masked elements."""

import numpy as np

from voxwin.plans.elements import get_extreme_value, is_float
from voxwin.plans.layouts import has_channels_last
from voxwin.primitives import halos
from voxwin.primitives.copies import allocate_dense
from voxwin.primitives.indexing import gather
from voxwin.primitives.patches import pad_array
from voxwin.primitives.pooling import Axes, reduce_extrema
from voxwin.primitives.ranks import STATISTICS, select_by_rank
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Axis


def select(
    x: Array,
    out: Array,
    indices: Array | None,
    axes: Axes,
    kind: str,
    settings: ThreadSettings | None = None,
    border: str | None = None,
    skip_nan: bool = False,
    missing: Array | None = None,
) -> None:
    """Select each window's "max", "min", "median" or "mode", in the dtype of ``x``.

    "mode" does not support floats. Padding is ignored unless there is a ``border``, and so are
    the elements where the bool array ``missing`` is true. The optional ``indices`` is int32 or
    int64 and receives the flat spatial index of each selected element, or -1 for zero padding. An
    empty window gets index -1. Its value is NaN with ``skip_nan``, and otherwise the dtype's
    minimum for "max" and "mode" and its maximum for the others.
    """
    if not out.size:
        return
    skip_nan, is_rank_based = skip_nan and is_float(x.dtype), kind in STATISTICS
    is_masked = skip_nan or missing is not None
    sliding = tuple([axis for axis in axes if isinstance(axis, Axis)]) if border else ()
    if not any(axis.before or axis.after for axis in sliding):
        border = None
    if border and (
        indices is not None
        or (any(map(halos.compute_overhang, sliding)) if is_rank_based else is_masked)
    ):
        padded_indices = None if indices is None else np.empty_like(indices, np.int64)
        mask = None if missing is None else pad_array(missing, sliding, border, settings)
        x, inner = (
            pad_array(x, sliding, border, settings),
            tuple(map(halos.make_prepadded_axis, sliding)),
        )
        select(x, out, padded_indices, inner, kind, settings, None, skip_nan, mask)
        if padded_indices is not None and indices is not None:
            _unpad_indices(padded_indices, indices, sliding, border, settings)
    elif is_rank_based:
        select_by_rank(x, out, indices, axes, kind, settings, border, skip_nan, missing)
    elif is_masked:
        _reduce_masked_extrema(x, out, indices, axes, kind, settings, skip_nan, missing)
    else:
        reduce_extrema(x, out, indices, axes, kind, settings, border)


def _unpad_indices(
    padded_indices: Array,
    out: Array,
    axes: tuple[Axis, ...],
    border: str,
    settings: ThreadSettings | None,
) -> None:
    """Map flat indices into the padded array to flat indices into the unpadded one."""
    sizes = [axis.size for axis in axes]
    index_map = np.arange(1, np.prod(sizes) + 1, dtype=out.dtype).reshape(1, 1, *sizes)
    index_map = pad_array(index_map, axes, border, settings)
    gather(
        np.broadcast_to(index_map, (*out.shape[:2], *index_map.shape[2:])),
        padded_indices,
        out,
        settings,
    )
    out -= 1


def _reduce_masked_extrema(
    x: Array,
    out: Array,
    indices: Array | None,
    axes: Axes,
    kind: str,
    settings: ThreadSettings | None,
    skip_nan: bool,
    missing: Array | None,
) -> None:
    """Replace masked elements with the identity, then recheck windows whose result equals it."""
    identity = np.array(get_extreme_value(x.dtype, kind == "min"), x.dtype)
    mask = missing
    if skip_nan:
        mask = x != x if missing is None else (x != x) | missing
    assert mask is not None
    reduce_extrema(
        np.where(mask, identity, x) if mask.any() else x, out, indices, axes, kind, settings
    )
    is_ambiguous = out == identity
    if (skip_nan or indices is not None) and is_ambiguous.any():
        is_nonempty = allocate_dense(
            out.shape, has_channels_last(out.shape, out.strides), np.dtype(bool)
        )
        first_valid = None if indices is None else np.empty_like(indices)
        reduce_extrema(~mask, is_nonempty, first_valid, axes, "max", settings)
        if indices is not None and first_valid is not None:
            np.copyto(indices, np.where(is_nonempty, first_valid, -1), where=is_ambiguous)
        if skip_nan:
            np.copyto(out, np.array(np.nan, out.dtype), where=~is_nonempty)
