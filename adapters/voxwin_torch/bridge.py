"""Runs an op of ``ops.TABLE`` on NumPy views of tensors, using PyTorch's thread pool."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from voxwin.dtypes import DType, get_fold_dtypes
from voxwin.ops import TABLE, Role
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import compute_dense_strides
from voxwin_torch import private
from voxwin_torch.storages import CPU, empty_strided

_forked = False


def _mark_forked() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)


def is_forked() -> bool:
    return _forked


def get_thread_settings() -> ThreadSettings:
    """PyTorch's thread pool, or voxwin's at the same size after a fork, where OpenMP hangs."""
    return ThreadSettings(torch.get_num_threads(), 0 if _forked else private.get_parallel_for())


def call_fork_safe[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Call ``function`` single-threaded after a fork, where PyTorch's parallel ops would hang."""
    if not _forked or torch.compiler.is_compiling() or (threads := torch.get_num_threads()) == 1:
        return function(*args)
    torch.set_num_threads(1)
    try:
        return function(*args)
    finally:
        torch.set_num_threads(threads)


class _Memory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """An unbounded buffer at an address. ``owner`` keeps the memory alive."""

    __slots__ = ("owner",)


def _find_numpy_dtype(dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    return getattr(np, name, None) or ("float" in name and getattr(ml_dtypes, name, None))


_ALL_DTYPES = [value for value in vars(torch).values() if isinstance(value, torch.dtype)]
TORCH_DTYPES = {
    np.dtype(_find_numpy_dtype(dtype)): dtype for dtype in _ALL_DTYPES if _find_numpy_dtype(dtype)
}
# A packed dtype can only be copied, so it maps to the unsigned integer of its itemsize.
NUMPY_DTYPES = {
    dtype: np.dtype(_find_numpy_dtype(dtype) or f"u{dtype.itemsize}") for dtype in _ALL_DTYPES
}
NUMPY_DTYPES[torch.complex32] = np.dtype(np.complex64)  # converted before each kernel


@private.assume_constant_result
def get_mean_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, torch.dtype]:
    """The compute dtype for a mean of patches, and its real counterpart."""
    compute_dtype = TORCH_DTYPES[get_fold_dtypes(NUMPY_DTYPES[dtype], True).compute_dtype]
    return compute_dtype, compute_dtype.to_real()


def as_numpy(tensor: Tensor) -> Array:
    """A view of the tensor's memory, checked to lie within its storage.

    ``Tensor.numpy`` makes the storage non-resizable, and NumPy's DLPack import lacks bfloat16.
    """
    dtype, storage = NUMPY_DTYPES[tensor.dtype], tensor.untyped_storage()
    size, itemsize = storage.nbytes(), dtype.itemsize
    memory = _Memory.from_address(storage.data_ptr())
    memory.owner = storage
    strides = None if tensor.is_contiguous() else [stride * itemsize for stride in tensor.stride()]
    try:
        if size:  # NumPy would allocate in place of an empty buffer.
            start = tensor.storage_offset() * itemsize
            return np.ndarray(tensor.shape, dtype, memoryview(memory)[:size], start, strides)
    except ValueError, TypeError:
        pass
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    raise RuntimeError(
        f"a tensor of shape {tuple(tensor.shape)} does not fit its storage, "
        f"which was freed or resized to {size} bytes"
    )


class Call(NamedTuple):
    """An op's params, and which of its tensors have the channels-last memory format."""

    params: Any
    src_last: bool = False
    dst_last: bool = False
    weight_last: bool = False

    def is_channels_last(self, role: Role) -> bool:
        return role.side in _SIDES and self[_SIDES[role.side]]


_SIDES = {"src": 1, "dst": 2, "weight": 3}


def run_op(name: str, call: Call, *tensors: Any) -> Any:
    """Run op ``name`` on plain CPU tensors, bypassing autograd."""
    input_dtype = tensors[0].dtype
    if input_dtype is torch.complex32:  # NumPy has no such dtype.
        return call_fork_safe(lambda: run_op(name, call, tensors[0].cfloat(), *tensors[1:]).chalf())

    def allocate(role: Role, shape: Sequence[int], dtype: DType) -> tuple[Tensor, Array]:
        result = allocate_tensor(
            shape,
            get_dim_order(len(shape), call.is_channels_last(role)),
            _get_result_dtype(dtype, input_dtype),
        )
        return result, as_numpy(result)

    arrays = [None if tensor is None else as_numpy(tensor) for tensor in tensors]
    if not private.is_profiling():
        return unwrap_singleton(
            TABLE[name].run(call.params, arrays, allocate, get_thread_settings())
        )
    with torch.profiler.record_function(f"voxwin::{name}_kernel"):
        return unwrap_singleton(
            TABLE[name].run(call.params, arrays, allocate, get_thread_settings())
        )


def infer_op(name: str, call: Call, *tensors: Any) -> Any:
    """Uninitialized results like those of :func:`run_op`, for fake and meta tensors."""
    if len({tensor.device for tensor in tensors if tensor is not None}) > 1:
        raise RuntimeError(f"the operands of {name} must be on one device")
    shapes = [None if tensor is None else tuple(tensor.shape) for tensor in tensors]
    dtypes = [None if tensor is None else NUMPY_DTYPES[tensor.dtype] for tensor in tensors]
    results, like = [], tensors[0]
    for role, shape, dtype in TABLE[name].infer(call.params, shapes, dtypes):
        order, torch_dtype = (
            get_dim_order(len(shape), call.is_channels_last(role)),
            _get_result_dtype(dtype, like.dtype),
        )
        results.append(torch.empty_permuted(shape, order, dtype=torch_dtype, device=like.device))
    return unwrap_singleton(results)


def unwrap_singleton(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def allocate_tensor(
    shape: Sequence[int], order: Sequence[int], dtype: torch.dtype, device: Any = CPU
) -> Tensor:
    """``torch.empty_permuted`` on the CPU, through the caching allocator."""
    return empty_strided(shape, _get_dense_strides(tuple(shape), tuple(order)), dtype, device)


def _get_result_dtype(dtype: DType, input_dtype: torch.dtype) -> torch.dtype:
    """The PyTorch dtype for ``dtype``, mapped back to ``input_dtype`` if that is a packed dtype."""
    return input_dtype if dtype == NUMPY_DTYPES[input_dtype] else TORCH_DTYPES[dtype]


@functools.cache
def get_dim_order(rank: int, channels_last: bool) -> tuple[int, ...]:
    """The axes in memory order, outermost first."""
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


_get_dense_strides = functools.lru_cache(maxsize=2**13)(compute_dense_strides)
