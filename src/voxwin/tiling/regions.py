"""Strided elements in memory or in a file, and whether two such regions overlap."""

import os
import stat
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxwin.runtime.memory import Array


class Region(NamedTuple):
    """Strided elements in device memory or a file, identified by any of ``storage_ids``."""

    storage_ids: frozenset[Any]
    start: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int
    dataset: int | None = None  # HDF5 object address; distinct datasets never overlap

    def overlaps(self, other: Region) -> bool:
        """Assumes that the two regions have a storage id in common."""
        if self.dataset is not None and other.dataset is not None:
            return self.dataset == other.dataset
        try:
            return np.shares_memory(
                self._make_dummy_array(), other._make_dummy_array(), max_work=10**6
            )
        except np.exceptions.TooHardError:
            return True

    def _make_dummy_array(self) -> Array:
        """A dummy array at these addresses, never read. The offset of 1 avoids a null pointer."""
        interface = {"version": 3, "data": (self.start + 1, True), "typestr": f"V{self.itemsize}"}
        interface |= {"shape": tuple(self.shape), "strides": tuple(self.strides)}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def make_file_region(file: Any, offset: int = 0, size: int = 2**62) -> Region:
    return Region(identify_file(file), offset, (min(size, 2**62),), (1,), 1)


def identify_file(file: Any) -> frozenset[Any]:
    """The device and inode of a path or an open file, which all its links share."""
    is_path = isinstance(file, str | os.PathLike)
    try:
        status = os.stat(file if is_path else file.fileno())
        if is_path and not status.st_ino and stat.S_ISREG(status.st_mode):
            # Windows may report the inode of a file in use only through an open handle.
            with open(file, "rb") as opened:
                return identify_file(opened)
    except OSError, ValueError, AttributeError:  # not a file
        return frozenset()
    if not status.st_ino:  # Some network and cloud drives on Windows have no inodes.
        return frozenset([Path(str(file if is_path else file.name)).resolve()])
    return frozenset([(status.st_dev, status.st_ino)])
