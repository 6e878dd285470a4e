"""Converts a filter's input, and allocates or validates its output."""

import sys
import warnings
from typing import Any

import numpy as np

from voxwin import dtypes
from voxwin.arguments import as_array, check_unmasked
from voxwin.ndimage.arguments import ArgumentError
from voxwin.ndimage.operations import Filter, cast_into
from voxwin.runtime import allocator, memory
from voxwin.runtime.isa import get_element_type, kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings


def is_dask_array(value: Any) -> bool:
    """Does not import Dask: if ``value`` is a Dask array, Dask is already imported."""
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def check_array(name: str, value: Any, allow_complex: bool = False) -> Any:
    """Return ``value`` as a NumPy or Dask array with a supported numeric dtype."""
    if is_dask_array(getattr(value, "data", None) if hasattr(value, "__dask_graph__") else None):
        value = value.data  # unwrap an xarray
    array = value if is_dask_array(value) else as_array(name, value)
    _check_dtype(name, array.dtype, allow_complex)
    return array


def run_filter(
    op: Filter,
    dtype: np.dtype,
    target: Array | None,
    settings: ThreadSettings | None,
    x: Array,
    *extra: Array,
) -> Array:
    result = _empty_like(x, dtype) if target is None else target
    if not x.size:
        return result
    out = result_view = np.asarray(result)
    src = x.astype(_get_kernel_dtype(x.dtype), copy=False)
    kernel_dtype = _get_kernel_dtype(dtype)
    if kernel_dtype != dtype or any([np.may_share_memory(out, a) for a in (src, *extra)]):
        out = _empty_like(src, kernel_dtype)
    if x.ndim:
        op.run(src, out, settings, *extra)
    else:
        op.add_unit_axis().run(src[None], out[None], settings, *[array[None] for array in extra])
    if out is not result_view:
        cast_into(result_view, out)
    return result


def _empty_like(array: Array, dtype: np.dtype) -> Array:
    """``np.empty_like`` is faster for a result below the caching allocator's minimum size."""
    is_small = array.size * dtype.itemsize < allocator.MIN_BLOCK_BYTES
    return np.empty_like(array, dtype) if is_small else memory.empty_like(array, dtype)


def _check_dtype(name: str, dtype: np.dtype, allow_complex: bool) -> None:
    if not (allow_complex and dtype.kind == "c" and dtype.itemsize <= 16):
        dtypes.get_selection_dtypes(name, dtype)


def _get_kernel_dtype(dtype: np.dtype) -> np.dtype:
    native = dtype if dtype.isnative else dtype.newbyteorder()
    is_supported = dtype.kind == "c" or get_element_type(native) != kernels.Element.OPAQUE
    return native if is_supported else np.dtype(np.float32)


def resolve_output_dtype(x: Any, output: Any, is_complex: bool) -> np.dtype:
    if output is None:
        dtype = dtypes.get_copy_dtype("input", x.dtype)
        return np.promote_types(dtype, np.complex64) if is_complex else dtype
    if isinstance(output, np.ndarray):
        check_unmasked("output", output)
        if output.shape != x.shape:
            raise ArgumentError(f"output must have the input's shape {x.shape}, got {output.shape}")
        if not output.flags.writeable:
            raise ArgumentError("output is read-only")
        dtype = output.dtype
    else:
        try:
            if not isinstance(output, str | type | np.dtype):
                raise TypeError
            dtype = np.dtype(output)
        except TypeError:
            raise TypeError(f"output must be a dtype or a NumPy array, got {output!r}") from None
    _check_dtype("output", dtype, True)
    if is_complex and dtype.kind != "c":
        if isinstance(output, np.ndarray | str):
            raise ArgumentError(f"output must be complex for a complex result, got {dtype}")
        warnings.warn(f"output is {dtype}, and is promoted to complex", stacklevel=4)
        return np.promote_types(dtype, np.complex64)
    return dtype
