"""Allocates result tensors through the caching allocator, ``voxwin.runtime.allocator``."""

import ctypes
import functools
import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxwin.runtime import allocator
from voxwin_torch import private

CPU = torch.device("cpu")


@functools.cache
def _load_madvise() -> Any:
    return ctypes.CDLL(None).madvise


class _Storage(allocator.Block):
    """A cached storage. Tensors, views and DLPack capsules hold C++ references to it.

    It has exactly one Python object.
    """

    def __init__(self, size: int) -> None:
        self.memory = torch.UntypedStorage(size, device=CPU)
        self.address = self.memory.data_ptr()
        if hasattr(mmap, "MADV_HUGEPAGE"):  # voxwin's kernels advise this, native ops do not.
            start = self.address - self.address % mmap.PAGESIZE
            _load_madvise()(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        super().__init__(size)

    def count_references(self) -> int:
        return super().count_references() + private.get_use_count(self.memory)

    def is_reusable(self) -> bool:
        """Resizing or sharing a storage moves it, and ``numpy()`` makes it non-resizable."""
        storage = self.memory
        if vars(storage) or weakref.getweakrefcount(storage) or storage.is_shared():
            return False
        is_unchanged = storage.nbytes() == self.size and storage.data_ptr() == self.address
        return bool(is_unchanged and storage.resizable())


def empty_strided(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: Any = CPU
) -> Tensor:
    """A CPU tensor with these strides, which must be dense, and a storage of its own size."""
    size = math.prod(shape) * dtype.itemsize
    if size < allocator.MIN_BLOCK_BYTES:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    storage = allocator.allocate_block(_Storage, size)
    with private.no_version_bump():  # Otherwise set_ counts as an in-place change.
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
