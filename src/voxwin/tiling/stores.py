"""Where the elements of a Zarr, HDF5 or NIfTI array are stored, and in which chunks."""

import contextlib
import io
import math
import os
import posixpath
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from voxwin.shapes import Shape
from voxwin.tiling.regions import Region, identify_file, make_file_region


def is_instance(value: Any, module: str, name: str) -> bool:
    """``isinstance`` for a class of a library that need not be imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def get_chunk_shape(array: Any) -> Shape:
    """The shape of the smallest block that can be written without rewriting other elements."""
    try:
        chunk_shape = getattr(array, "shards", None) or getattr(array, "chunks", None)
    except NotImplementedError:  # Zarr's rectilinear chunks vary in shape.
        chunk_shape = [max(sizes) for sizes in array.write_chunk_sizes]
    return tuple(
        map(
            min,
            chunk_shape or [1] * len(array.shape),
            [max(n, 1) for n in array.shape],
            strict=True,
        )
    )


def list_stored_regions(value: Any) -> list[Region] | None:
    """The regions that a path, file or file-backed array reads, or ``None`` for other objects."""
    if isinstance(value, str | os.PathLike | io.FileIO):
        return [make_file_region(value)]
    if is_instance(value, "nibabel.arrayproxy", "ArrayProxy"):
        size = math.prod(value.shape) * value.dtype.itemsize
        return [make_file_region(value.file_like, value.offset, size)]
    if is_instance(value, "h5py", "Dataset"):
        return [*_list_hdf5_regions(value, set())]
    if is_instance(value, "zarr", "Array"):
        if (version := sys.modules["zarr"].__version__).startswith("2."):
            raise TypeError(
                f"when out is on disk, map_patches needs zarr 3 or later, got zarr {version}"
            )
        return [*_list_zarr_regions(value.store, value.path)]
    return None


def _list_zarr_regions(store: Any, path: str) -> Iterator[Region]:
    wrapped = [
        inner_store
        for inner_store in vars(store).values()
        if is_instance(inner_store, "zarr.abc.store", "Store")
    ]
    for inner_store in wrapped:
        yield from _list_zarr_regions(inner_store, path)
    if wrapped:
        return
    if (root := _find_zarr_directory(store)) is not None:
        yield from map(make_file_region, Path(root, path).rglob("*", recurse_symlinks=True))
        return
    storage_ids: set[Any] = {(str(store), path)}
    if is_instance(store, "zarr.storage", "ZipStore"):
        storage_ids |= {(file, path) for file in identify_file(store.path)}
    elif is_instance(store, "zarr.storage", "FsspecStore"):
        storage_ids = {store.fs.unstrip_protocol(posixpath.join(store.path, path).rstrip("/"))}
    yield Region(frozenset(storage_ids), 0, (1,), (1,), 1)


def _find_zarr_directory(store: Any) -> Any:
    """The store's root, if that is on this machine's disk."""
    if is_instance(store, "zarr.storage", "FsspecStore"):
        return store.path if "local" in store.fs.protocol else None
    if is_instance(getattr(store, "store", None), "obstore.store", "LocalStore"):
        return store.store.prefix or "/"
    return store.root if is_instance(store, "zarr.storage", "LocalStore") else None


def _list_hdf5_regions(dataset: Any, visited: set[Any]) -> Iterator[Region]:
    h5py, file_name = sys.modules["h5py"], dataset.file.filename
    info, access = h5py.h5o.get_info(dataset.id), dataset.id.get_access_plist()
    # An in-memory file is identified only by its HDF5 file number.
    storage_ids = identify_file(file_name) | {("HDF5", info.fileno)}
    # Virtual datasets may form a cycle, and a file gets a new number each time that it is opened.
    if (identity := (identify_file(file_name) or storage_ids, info.addr)) in visited:
        return
    visited.add(identity)
    if dataset.external:
        for name, offset, size in dataset.external:
            for path in _list_candidate_paths(name, file_name, access.get_efile_prefix()):
                yield make_file_region(path, offset, size)
    elif dataset.is_virtual:
        for name, key in {(s.file_name, s.dset_name) for s in dataset.virtual_sources()}:
            if name == ".":
                yield from _list_source_regions(dataset.file, key, visited)
                continue
            for path in _list_candidate_paths(name, file_name, access.get_virtual_prefix()):
                try:
                    file = h5py.File(path, "r")
                except OSError:  # It is missing, or open with other flags.
                    yield make_file_region(path)
                    continue
                with file:
                    yield from _list_source_regions(file, key, visited)
    else:
        offset = dataset.id.get_offset()  # None if it is stored in chunks
        extent = () if offset is None else (offset, dataset.id.get_storage_size())
        yield make_file_region(file_name, *extent)._replace(
            storage_ids=storage_ids, dataset=info.addr
        )


def _list_source_regions(file: Any, key: str, visited: set[Any]) -> Iterator[Region]:
    """A key that names no dataset may be a pattern, so it counts as the whole file."""
    with contextlib.suppress(KeyError):
        return _list_hdf5_regions(file[key], visited)
    return iter([make_file_region(file.filename)])


def _list_candidate_paths(name: str, referrer: str, prefixes: bytes) -> set[Path]:
    """Every path that HDF5 may try for a file that the file ``referrer`` names."""
    parent = Path(referrer).parent
    prefix_list = os.fsdecode(prefixes).replace("${ORIGIN}", str(parent)).split(os.pathsep)
    directories = [str(parent), "", *prefix_list]
    # An absolute name that is missing is looked up again without its directory.
    lookup_name = Path(name).name if os.path.isabs(name) and not os.path.exists(name) else name
    return {Path(directory, lookup_name).absolute() for directory in directories}
