"""The array-library interface that tiling uses. ``voxwin_torch.tiling`` implements it for torch."""

import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from voxwin import dtypes, primitives
from voxwin.arguments import as_array
from voxwin.runtime import memory
from voxwin.runtime.memory import Array
from voxwin.runtime.threads import ThreadSettings
from voxwin.shapes import Shape

# Below this size, a NumPy copy takes less time than a kernel launch.
_MIN_THREADED_BYTES = 2**18


class Library:
    """The NumPy implementation, and the base class of the others."""

    xp: Any = np
    is_numpy = True

    def convert_array(self, name: str, value: Any) -> Any:
        """Convert ``value`` to this library's base array type."""
        array = as_array(name, value)
        dtypes.get_copy_dtype(name, array.dtype)
        return array

    def get_common_dtype(self, arrays: Sequence[Any]) -> Any:
        return dtypes.get_copy_dtype("x", np.result_type(*{array.dtype for array in arrays}))

    def empty(self, shape: Shape, dtype: Any, like: Any) -> Any:
        """Allocate on the device of ``like``."""
        return memory.empty(shape, dtype)

    def copy(self, dst: Any, src: Any) -> None:
        is_supported = dst.dtype == src.dtype and dst.itemsize <= 8 and dst.shape == src.shape
        if is_supported and dst.nbytes >= _MIN_THREADED_BYTES:
            primitives.copy(dst, src, None)
        else:
            dst[...] = src

    def to_numpy(self, array: Any) -> Array:
        """A NumPy array in host memory, without gradients or metadata."""
        return np.asarray(array)

    def get_kernel_arrays(self, sums: Any, results: Any) -> tuple[Array, Array] | None:
        """NumPy views of both arguments, or ``None`` if the blend kernel cannot add them."""
        return (sums, results) if sums.dtype.char in "fdFD" else None

    def get_thread_settings(self) -> ThreadSettings | None:
        return None

    def attach_metadata(
        self, output: Any, scales: Sequence[Fraction], is_preallocated: bool
    ) -> Any:
        """Return the finished ``output`` with the input's metadata, adjusted for ``scales``."""
        return output


@functools.cache
def load_library(name: str) -> Any:
    """The subclass of ``Library`` that an adapter registers for a framework's tensors."""
    from importlib.metadata import entry_points  # slow to import

    return entry_points(group="voxwin.array_libraries")[name].load()
