"""The input, compute and result dtypes of each family of ops.

Every returned dtype is in native byte order.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

type DType = np.dtype[Any]

_FLOAT32 = np.dtype(np.float32)
_REAL_DESCRIPTION = "bool, an integer or a float of up to 64 bits"

_cached = functools.lru_cache(maxsize=256)


class OpDTypes(NamedTuple):
    """The dtype that a kernel computes in, and the dtype of its result."""

    compute_dtype: DType
    result_dtype: DType


@_cached
def get_copy_dtype(name: str, dtype: DType) -> DType:
    """The result dtype of an op that only copies values."""
    if dtype.kind not in "biufc" and not _is_narrow_float(dtype):
        raise TypeError(f"{name} must be bool, an integer, a float or complex, got {dtype}")
    return dtype if dtype.isnative else dtype.newbyteorder()


@_cached
def get_selection_dtypes(name: str, dtype: DType) -> OpDTypes:
    """The dtypes of max, min and median. The result keeps ``dtype``."""
    if _is_narrow_float(dtype):
        return OpDTypes(_FLOAT32, get_copy_dtype(name, dtype))
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{name} must be {_REAL_DESCRIPTION}, got {dtype}")
    return OpDTypes(get_copy_dtype(name, dtype), get_copy_dtype(name, dtype))


@_cached
def get_mode_dtypes(name: str, dtype: DType) -> OpDTypes:
    """The dtypes of the mode, which accepts only bool and integers."""
    if dtype.kind not in "biu":
        raise TypeError(f"{name} must be bool or an integer for a mode, got {dtype}")
    return get_selection_dtypes(name, dtype)


@_cached
def get_float_dtypes(name: str, dtype: DType) -> OpDTypes:
    """The dtypes of an average: float32 for bool and integers to 16 bits, float64 for wider."""
    types = get_selection_dtypes(name, dtype)
    if dtype.kind in "biu":
        promoted = np.promote_types(dtype, _FLOAT32)
        return OpDTypes(promoted, promoted)
    return types


@_cached
def get_conv_dtypes(x: DType, weight: DType, bias: DType | None = None) -> OpDTypes:
    """The dtypes of a convolution: the widest of its operands' float dtypes."""
    operand_dtypes = {"x": x, "weight": weight, "bias": bias}
    types = {
        get_float_dtypes(name, dtype) for name, dtype in operand_dtypes.items() if dtype is not None
    }
    if len(types) == 1:
        return types.pop()
    promoted = np.result_type(*[entry.compute_dtype for entry in types])
    return OpDTypes(promoted, promoted)


@_cached
def get_fold_dtypes(dtype: DType, is_mean: bool) -> OpDTypes:
    """The dtypes of fold. As in ``numpy.sum``, a sum of bool or integers has 64 bits."""
    copy_dtype = get_copy_dtype("patches", dtype)
    if dtype.kind == "c" and dtype.itemsize <= 16:
        return OpDTypes(copy_dtype, copy_dtype)
    if dtype.kind in "biu" and not is_mean:
        promoted = np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
        return OpDTypes(promoted, promoted)
    return get_float_dtypes("patches", dtype)


def _is_narrow_float(dtype: DType) -> bool:
    # ml_dtypes gives bfloat16 and most 8-bit floats the kind "V", so test the name.
    return dtype.itemsize < 4 and dtype.name.startswith(("float", "bfloat"))
