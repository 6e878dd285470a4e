"""Threaded, vectorized copies between layouts and dtypes."""

import numpy as np

from voxwin import shapes
from voxwin.plans import machine
from voxwin.plans.copies import plan_copy
from voxwin.plans.layouts import find_dense_layouts, get_memory_order
from voxwin.primitives.launch import launch_kernel
from voxwin.runtime import memory
from voxwin.runtime.isa import get_element_type, kernels
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Shape


def copy(dst: Array, src: Array, settings: ThreadSettings | None) -> Array:
    """Copy between any layouts of up to six axes, and any dtypes that ``can_convert`` accepts."""
    src_inner_axis = get_memory_order(src.shape, src.strides)[0] if src.ndim else -1
    plan = plan_copy(dst.shape, dst.strides, dst.itemsize, src_inner_axis, machine.HOST)
    launch_kernel(kernels.copy_array, plan, settings, dst, src)
    return dst


def can_convert(src: np.dtype, dst: np.dtype) -> bool:
    """Whether the kernels can convert dtype ``src`` to ``dst``."""
    src_type, dst_type, types = get_element_type(src), get_element_type(dst), kernels.Element
    if dst_type in (types.F16, types.BF16):
        return bool(src_type == types.F32)
    return dst_type in (types.F32, types.F64) and src_type != types.OPAQUE


def cast(array: Array, dtype: np.dtype, settings: ThreadSettings | None = None) -> Array:
    """``array.astype(dtype, copy=False)``, multithreaded if the kernels support the dtypes."""
    if array.dtype == dtype:
        return array
    if not can_convert(array.dtype, dtype) or not array.size:
        return array.astype(dtype)
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    array = array.transpose(order)
    out = memory.empty(array.shape, dtype)
    if array.ndim > kernels.GRID_AXES:
        copy(out.ravel(), array.ravel(), settings)
    else:
        copy(out, array, settings)
    return out.transpose(np.argsort(order))


def allocate_dense(shape: Shape, channels_last: bool, dtype: np.dtype) -> Array:
    """Return an uninitialized dense array in the given layout, indexed (N, C, *spatial)."""
    storage_shape = shapes.join_shape(shape[0], shape[1], shape[2:], channels_last)
    return memory.view_channels_first(memory.empty(storage_shape, dtype), channels_last)


def reuse_or_allocate(array: Array, channels_last: bool, dtype: np.dtype | None = None) -> Array:
    """Return ``array`` if it is dense in the given layout and dtype, else an uninitialized one."""
    dtype = array.dtype if dtype is None else dtype
    is_dense = channels_last in find_dense_layouts(array.shape, array.strides, array.itemsize)
    return (
        array
        if is_dense and dtype == array.dtype
        else allocate_dense(array.shape, channels_last, dtype)
    )


def convert_layout(
    array: Array,
    channels_last: bool,
    settings: ThreadSettings | None,
    dtype: np.dtype | None = None,
) -> Array:
    """Return ``array`` if it is dense in the given layout and dtype, else a copy that is."""
    buffer = reuse_or_allocate(array, channels_last, dtype)
    return buffer if buffer is array or not array.size else copy(buffer, array, settings)
