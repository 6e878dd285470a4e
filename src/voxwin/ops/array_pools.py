"""Pooling over resolved axes on plain or masked arrays, for the NumPy API and Dask blocks."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxwin import dtypes
from voxwin.arguments import is_masked
from voxwin.ops import MASKED_OPS, TABLE, Averaging, OpDef, PoolMask, Selection
from voxwin.primitives import halos
from voxwin.runtime.memory import Array, view_channels_first
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Axis

# An array, or with ``return_indices`` a pair of them.
type SelectionResult = Any


class PoolSpec(NamedTuple):
    """The windows, layout, padding mode and thread settings of a pooling call."""

    axes: tuple[Any, ...]
    channels_last: bool
    border: str | None = None
    skip_nan: bool = False
    settings: ThreadSettings | None = None


def run_selection_pool(
    x: Array, spec: PoolSpec, kind: str, return_indices: bool = False
) -> SelectionResult:
    """Max, min, median or mode pooling."""
    axes, channels_last, border, skip_nan, settings = spec
    name = "select_with_indices" if return_indices else "select"
    params = Selection(axes, kind, bool(channels_last), True, border, bool(skip_nan))
    if is_masked(x):
        results = run_op(MASKED_OPS[name], params, settings, np.asarray(x), np.ma.getmaskarray(x))
        results[0] = _mask_result(x, results[0], spec)
    else:
        results = run_op(TABLE[name], params, settings, x)
    return tuple(results) if return_indices else results[0]


def run_average_pool(
    x: Array, spec: PoolSpec, count_include_pad: bool = False, divisor: int | None = None
) -> Array:
    """Average pooling."""
    if not _has_masked_elements(x, spec):
        return _compute_average(x, spec, count_include_pad, divisor)
    if count_include_pad and not spec.border:
        spec = spec._replace(border="zeros")
    out = _find_masked_elements(x, spec).mean(np.asarray(x), divisor)
    return _mask_result(x, _cast_result(out, x), spec)


def run_lp_pool(x: Array, spec: PoolSpec, p: float) -> Array:
    """Lp pooling."""
    if not _has_masked_elements(x, spec):
        return _cast_result(_compute_norm(x, spec, p), x)
    masked = _find_masked_elements(x, spec)
    out = masked.fill_empty_with_nan(
        _compute_norm(masked.zero_masked(np.asarray(x)), spec._replace(skip_nan=False), p)
    )
    return _mask_result(x, _cast_result(out, x), spec)


def run_op(
    op: OpDef,
    params: Selection | Averaging,
    settings: ThreadSettings | None,
    *operands: Array,
) -> list[Array]:
    """Run ``op`` on batched or unbatched operands."""
    if operands[0].ndim > len(params.axes):
        return op.run(params, operands, settings=settings)
    if params.channels_last:
        params = params._replace(channels_last=False)
    batched = [array[None, None] for array in operands]
    return [out[0, 0] for out in op.run(params, batched, settings=settings)]


def _compute_average(
    x: Array, spec: PoolSpec, count_include_pad: bool, divisor: int | None
) -> Array:
    axes, channels_last, border, _, settings = spec
    params = Averaging(axes, bool(count_include_pad), divisor, bool(channels_last), border)
    return run_op(TABLE["average"], params, settings, x)[0]


def _has_masked_elements(x: Array, spec: PoolSpec) -> bool:
    return is_masked(x) or (bool(spec.skip_nan) and x.dtype.kind not in "biu")


def _find_masked_elements(x: Array, spec: PoolSpec) -> PoolMask:
    compute_dtype, data = dtypes.get_float_dtypes("x", x.dtype).compute_dtype, np.asarray(x)
    mask = data != data if spec.skip_nan else np.ma.getmaskarray(x)
    if spec.skip_nan and is_masked(x):
        mask |= np.ma.getmaskarray(x)

    def sum_windows(array: Array, border: str | None) -> Array:
        if dtypes.get_float_dtypes("x", array.dtype).result_dtype != compute_dtype:
            array = array.astype(compute_dtype)
        return _compute_average(array, spec._replace(border=border), False, 1)

    return PoolMask(mask, spec.border, sum_windows, _masked_fill)


def _masked_fill(array: Array, where: Array, value: float) -> Array:
    return np.where(where, np.array(value, array.dtype), array) if where.any() else array


def _mask_result(x: Any, out: Array, spec: PoolSpec) -> Array:
    """If ``x`` is a masked array, mask ``out`` where a window has no unmasked element."""
    if not is_masked(x):
        return out
    mask, mask_spec = np.ma.getmaskarray(x), spec._replace(skip_nan=False)
    # A zero border counts as unmasked, and ignored padding leaves the minimum True.
    return np.ma.MaskedArray(out, run_selection_pool(mask, mask_spec, "min"))


def _cast_result(out: Array, x: Array) -> Array:
    result_dtype = dtypes.get_float_dtypes("x", x.dtype).result_dtype
    if out.dtype == result_dtype:
        return out
    with np.errstate(over="ignore"):
        return out.astype(result_dtype)


def _compute_norm(x: Array, spec: PoolSpec, p: float) -> Array:
    compute_dtype = dtypes.get_float_dtypes("x", x.dtype).compute_dtype
    if p == math.inf:
        out = run_selection_pool(
            np.abs(x, dtype=compute_dtype), spec._replace(skip_nan=False), "max"
        )
        return np.maximum(out, 0, out=out)
    out_of_range = []
    with np.errstate(over="call", under="call", call=lambda *error: out_of_range.append(error)):
        powers = np.square(x, dtype=compute_dtype) if p == 2 else np.abs(x, dtype=compute_dtype)
        if p not in (1, 2):
            powers **= p
    out = _compute_average(powers, spec, False, 1)
    if out_of_range or np.isinf(out).any():
        logs = _compute_norm_in_log_space(_view_channels_first(x, spec), spec.axes, spec.border, p)
        _view_channels_first(out, spec)[...] = logs
    else:
        out **= 1 / p
    return out


@np.errstate(divide="ignore", invalid="ignore", under="ignore")
def _compute_norm_in_log_space(
    x: Array, axes: tuple[Axis, ...], border: str | None, p: float
) -> Array:
    """The slow path, for powers outside the float range whose norm is within it."""
    logs = p * np.log(np.abs(x, dtype=np.float64))
    for axis in axes:
        logs, leading_pads = np.moveaxis(logs, 2, -1), [(0, 0)] * (logs.ndim - 1)
        if border not in (None, "zeros"):
            mode: Any = border
            logs = np.pad(logs, [*leading_pads, (axis.before, axis.after)], mode)
            axis = halos.make_prepadded_axis(axis)
        pads = [*leading_pads, (axis.before, max(axis.get_span(0, axis.count)[1] - axis.size, 0))]
        window_view = sliding_window_view(
            np.pad(logs, pads, constant_values=-np.inf), axis.extent, -1
        )
        taps = window_view[..., : axis.count * axis.stride : axis.stride, :: axis.dilation]
        logs = np.logaddexp.reduce(taps, axis=-1)
    return np.exp(logs / p)


def _view_channels_first(array: Array, spec: PoolSpec) -> Array:
    """View a batched or unbatched array as (N, C, *spatial)."""
    if array.ndim == len(spec.axes):
        return array[None, None]
    return view_channels_first(array, spec.channels_last)
