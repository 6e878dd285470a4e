"""Runs a filter eagerly on a NumPy array, or lazily on a Dask array."""

from typing import Any

import numpy as np

from voxwin.ndimage.arrays import is_dask_array, resolve_output_dtype, run_filter
from voxwin.ndimage.operations import Filter


def apply_filter(op: Filter, x: Any, output: Any, is_complex: bool = False, *extra: Any) -> Any:
    """``x`` comes from ``check_array``. ``output`` is ``None``, a dtype or an array."""
    dtype = resolve_output_dtype(x, output, is_complex or x.dtype.kind == "c")
    target = output if isinstance(output, np.ndarray) else None
    if any(map(is_dask_array, (x, *extra))):
        from voxwin.ndimage import lazy

        return lazy.apply_lazily(op, dtype, target, x, *extra)
    return run_filter(op, dtype, target, None, x, *extra)
