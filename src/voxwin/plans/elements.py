"""dtype queries for the planners."""

import numpy as np

from voxwin.runtime.isa import get_element_type, kernels

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def is_half(dtype: np.dtype) -> bool:
    """Whether ``dtype`` is float16 or bfloat16."""
    return get_element_type(dtype) in (kernels.Element.F16, kernels.Element.BF16)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_half(dtype)


def get_accumulator_dtype(result: np.dtype) -> np.dtype:
    """The float dtype in which a result of dtype ``result`` is accumulated."""
    return FLOAT64 if result.itemsize == 8 else FLOAT32


def get_extreme_value(dtype: np.dtype, highest: bool) -> float:
    if is_float(dtype):
        return np.inf if highest else -np.inf
    if dtype.kind == "b":
        return highest
    return np.iinfo(dtype).max if highest else np.iinfo(dtype).min


def to_bits(value: float, dtype: np.dtype) -> int:
    return int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
