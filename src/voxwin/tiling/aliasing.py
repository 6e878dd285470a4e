"""Detects aliasing between an output and an input, in memory or through a file."""

import collections
import gc
import mmap
import os
import sys
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxwin.arguments import is_tensor
from voxwin.tiling.regions import Region, identify_file
from voxwin.tiling.stores import list_stored_regions

# Types that are not traversed: they reference the rest of the program, not an array's data.
_OPAQUE_TYPES = (
    type,
    types.ModuleType,
    types.FrameType,
    types.GeneratorType,
    types.CoroutineType,
    threading.Thread,
)


class _Mapping(NamedTuple):
    """An address range mapped to a file. Writes reach the file only if ``is_shared``."""

    addresses: range
    offset: int
    is_shared: bool
    path: Any
    file_id: tuple[int, int] | None = None  # (device, inode), valid even after unlink


def is_aliased(out: Any, source: Any) -> bool:
    """Whether ``out``, in memory or on disk, overlaps anything reachable from ``source``."""
    mappings, written = _read_process_mappings(), collections.defaultdict(list)
    stored = list_stored_regions(out)
    for target in _list_array_regions(out, mappings, is_write=True) if stored is None else stored:
        for storage_id in target.storage_ids:
            written[storage_id].append(target)
    return any(
        region.overlaps(target)
        for region in _find_regions(
            source, mappings, include_files=bool(stored) or len(written) > 1
        )
        for storage_id in region.storage_ids
        for target in written.get(storage_id, ())
    )


def _find_regions(source: Any, mappings: list[_Mapping], include_files: bool) -> Iterator[Region]:
    """Traverse references, since wrappers such as xarray's and Dask's nest arbitrarily."""
    pending, visited = [source], {}
    while pending:
        value = pending.pop()
        if id(value) in visited or isinstance(value, (int, float, *_OPAQUE_TYPES)):
            continue
        visited[id(value)] = value
        if isinstance(value, np.ndarray) or is_tensor(value):
            yield from _list_array_regions(value, mappings)
        elif isinstance(value, mmap.mmap | bytearray):
            if not getattr(value, "closed", False):
                yield from _list_array_regions(np.frombuffer(value, np.uint8), mappings)
        elif isinstance(value, types.FunctionType):
            pending += [value.__closure__, value.__defaults__]
        elif include_files and (stored := list_stored_regions(value)) is not None:
            yield from stored
        else:
            pending += gc.get_referents(value)


def _list_array_regions(
    array: Any, mappings: list[_Mapping], is_write: bool = False
) -> Iterator[Region]:
    if is_tensor(array):
        device, start, size = str(array.device), array.data_ptr(), array.element_size()
        strides = [step * size for step in array.stride()]
    else:
        device, start, size, strides = "cpu", array.ctypes.data, array.itemsize, array.strides
    if device == "meta":
        return
    region = Region(frozenset([device]), start, array.shape, strides, size)
    yield region
    for mapping in mappings or _list_memmap_mappings(array):
        if device == "cpu" and start in mapping.addresses and (mapping.is_shared or not is_write):
            offset = start - mapping.addresses.start + mapping.offset
            # On an overlay file system, /proc and stat may give different device and inode.
            storage_ids = identify_file(mapping.path).union(filter(None, [mapping.file_id]))
            yield region._replace(storage_ids=storage_ids, start=offset)


def _read_process_mappings() -> list[_Mapping]:
    """Linux lists every mapped file, whichever library mapped it."""
    mappings: list[_Mapping] = []
    maps_path = Path("/proc/self/maps")
    if sys.platform != "linux" or not maps_path.exists():
        return mappings
    # With both frameworks loaded it has thousands of lines, several for each library.
    with maps_path.open("rb") as lines:
        for line in lines:
            addresses, permissions, offset, device, inode, *path = os.fsdecode(line[:-1]).split(
                None, 5
            )
            if int(inode):
                start, stop = [int(address, 16) for address in addresses.split("-")]
                file_id = os.makedev(*[int(part, 16) for part in device.split(":")]), int(inode)
                rest = int(offset, 16), "s" in permissions, sys.intern("".join(path)), file_id
                mappings.append(_Mapping(range(start, stop), *rest))
    return mappings


def _list_memmap_mappings(array: Any) -> list[_Mapping]:
    """Without ``/proc/self/maps``, only a base ``numpy.memmap`` identifies the file."""
    while array is not None and not isinstance(getattr(array, "base", None), mmap.mmap):
        array = getattr(array, "base", None)
    if not isinstance(array, np.memmap) or array.filename is None:
        return []
    addresses = range(array.ctypes.data, array.ctypes.data + array.nbytes)
    return [_Mapping(addresses, array.offset, array.mode != "c", array.filename)]
