"""``map_patches`` rejects an ``out`` that aliases an input, however either is wrapped."""

import contextlib
import io
import mmap
import os
import sys

import dask.array as da
import h5py
import nibabel
import numpy as np
import pytest
import xarray
import zarr
from core.operations import assert_same

import voxwin
from voxwin.tiling import aliasing

DATA = np.arange(1, 121, dtype=np.float32).reshape(10, 12)


class Wrapper:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.ndim = array.ndim

    def __getitem__(self, index):
        return self.array[index].copy()


WRAPPERS = {
    "plain": np.asarray,
    "flipped": np.flip,
    "rows": list,
    "masked": np.ma.asarray,
    "xarray": xarray.DataArray,
    "wrapper": Wrapper,
    "dask": lambda x: da.from_array(Wrapper(x), 5) + 1,
    "dask closure": lambda x: da.map_blocks(lambda: x, chunks=((10,), (12,)), meta=x[:0, :0]),
}


def assert_rejected(x, out, name="x", **options):
    original = out.copy()
    with pytest.raises(ValueError, match=f"out must not share memory or a file with {name}"):
        voxwin.map_patches(np.negative, x, (10, 12), out=out, **options)
    assert_same(out, original)


def assert_allowed(x, out):
    voxwin.map_patches(np.negative, x, (4, 4), out=out)
    assert_same(np.asarray(out), -DATA)


def open_memmap(path, offset=0, mode="r+"):
    return np.memmap(path, np.float32, mode, offset, DATA.shape)


@pytest.fixture
def path(tmp_path):
    np.stack([DATA, DATA]).tofile(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture(params=["procfs", "numpy.memmap"])
def mappings(request, monkeypatch):
    if request.param == "numpy.memmap":
        monkeypatch.setattr(aliasing, "_read_process_mappings", list)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_aliasing_is_detected_through_wrappers(wrap, path, mappings):
    x = DATA.copy()
    assert_rejected(wrap(x), x)
    assert_rejected(wrap(open_memmap(path, mode="r")), np.asarray(open_memmap(path, 476)))
    voxwin.map_patches(abs, wrap(open_memmap(path, mode="r")), (4, 4), out=open_memmap(path, 480))


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("mode", ["r", "c"])
def test_aliasing_is_detected_through_links(link, mode, path, mappings):
    with contextlib.suppress(OSError if os.name == "nt" else ()):
        link(path, other := path.with_name("other name"))
    if os.name == "nt" and not other.exists():
        pytest.skip("a symbolic link needs a privilege on Windows, and Wine makes none")
    assert_rejected(open_memmap(other, mode=mode), open_memmap(path))


def test_disjoint_elements_are_allowed(path, mappings):
    interleaved = np.stack([DATA, DATA], -1)
    assert_allowed(interleaved[..., 0], interleaved[..., 1])
    assert_allowed(open_memmap(path), open_memmap(path, mode="c"))
    np.stack([DATA, DATA], -1).tofile(path)
    x, out = (np.memmap(path, np.float32, "r+", 0, interleaved.shape) for _ in range(2))
    assert_allowed(x[..., 1], out[..., 0])
    assert_rejected(x[::-1, :, 1], out[..., 1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
def test_aliasing_is_detected_through_a_raw_mmap_of_a_deleted_file(path):
    with open(path, "rb") as file:
        x = np.ndarray(DATA.shape, DATA.dtype, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    out = open_memmap(path)
    path.unlink()
    assert_rejected(x, out)


def test_aliasing_is_detected_without_inodes(path, monkeypatch):
    DATA.tofile(other := path.with_name("other"))
    x, same, disjoint, stat = (
        open_memmap(path, mode="r"),
        open_memmap(path),
        open_memmap(other),
        os.stat,
    )

    def stat_without_inode(*arguments, **options):
        mode, _, *rest = stat(*arguments, **options)
        return os.stat_result([mode, 0, *rest])

    monkeypatch.setattr(aliasing, "_read_process_mappings", list)
    monkeypatch.setattr(os, "stat", stat_without_inode)
    assert_rejected(x, same)
    assert_allowed(x, disjoint)


def test_out_aliasing_weights_is_rejected():
    weights = DATA.copy()
    assert_rejected(DATA, weights, "weights", weights=weights)


@pytest.mark.parametrize("wrap", [lambda x: x, np.asarray, da.from_array, Wrapper])
def test_aliasing_is_detected_through_a_nifti_file(wrap, tmp_path):
    path = tmp_path / "scan.nii"
    nibabel.save(nibabel.Nifti1Image(DATA, np.eye(4)), path)
    os.truncate(path, 352 + 2 * DATA.nbytes)
    x = wrap(nibabel.load(path).dataobj)
    assert_rejected(x, open_memmap(path, 352))
    assert_allowed(x, open_memmap(path, 352 + DATA.nbytes))


@pytest.mark.parametrize("wrap", [lambda x: x, da.from_array])
def test_aliasing_is_detected_through_an_hdf5_file(wrap, tmp_path, path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file["x"], file["y"] = DATA, DATA
        file.create_dataset("raw", DATA.shape, DATA.dtype, external=[(str(path), 0, 480)])
        layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
        layout[...] = h5py.VirtualSource(file["x"])
        file.create_virtual_dataset("view", layout)
    with h5py.File(tmp_path / "scan.h5") as file:
        same, other = (open_memmap(file.filename, file[name].id.get_offset()) for name in "xy")
        assert_rejected(wrap(file["x"]), same)
        assert_rejected(wrap(file["view"]), same)
        assert_rejected(wrap(file["raw"]), open_memmap(path))
        assert_allowed(wrap(file["x"]), other)


@pytest.mark.parametrize("wrap", [lambda x: x, da.from_zarr])
def test_aliasing_is_detected_through_a_zarr_chunk(wrap, tmp_path, path):
    x = zarr.create_array(tmp_path / "scan.zarr", data=DATA, chunks=DATA.shape, compressors=None)
    assert_rejected(wrap(x), open_memmap(tmp_path / "scan.zarr/c/0/0"))
    assert_allowed(wrap(x), open_memmap(path))


def test_aliasing_is_detected_through_paths_in_a_dask_graph(tmp_path):
    da.to_npy_stack(tmp_path, da.from_array(DATA))
    assert_rejected(da.from_npy_stack(tmp_path), np.load(tmp_path / "0.npy", mmap_mode="r+"))


def assert_stored_rejected(x, out):
    with pytest.raises(ValueError, match="out must not share memory or a file with x"):
        voxwin.map_patches(np.negative, x, (4, 4), out=out)
    assert_same(out[...], DATA)


@pytest.mark.parametrize("wrap", [lambda x: x, da.from_array, Wrapper])
@pytest.mark.parametrize("chunks", [None, (5, 5)])
@pytest.mark.parametrize("on_disk", [True, False])
def test_aliasing_is_detected_for_an_hdf5_output(wrap, chunks, on_disk, tmp_path):
    with h5py.File(tmp_path / "scan.h5" if on_disk else io.BytesIO(), "w") as file:
        x = file.create_dataset("x", data=DATA, chunks=chunks)
        file["link"] = x
        assert_stored_rejected(wrap(x), file["link"])
        assert_allowed(wrap(x), file.create_dataset("y", DATA.shape, DATA.dtype, chunks=chunks))
        if on_disk and not chunks:
            file.flush()
            assert_stored_rejected(open_memmap(file.filename, x.id.get_offset(), "r"), x)


@pytest.mark.parametrize("wrap", [lambda x: x, da.from_zarr, Wrapper])
@pytest.mark.parametrize("on_disk", [True, False])
def test_aliasing_is_detected_for_a_zarr_output(wrap, on_disk, tmp_path):
    group = zarr.open_group(tmp_path / "scan.zarr" if on_disk else None, mode="w")
    group.create_array("x", data=DATA, chunks=(5, 6))
    x = zarr.open_array(group.store, path="x", mode="r")
    assert_stored_rejected(wrap(x), group["x"])
    assert_allowed(wrap(x), group.create_array("y", shape=DATA.shape, dtype=DATA.dtype))
    with pytest.raises(ValueError, match="out must be writeable"):
        voxwin.map_patches(abs, DATA, (4, 4), out=x)


ZARR_STORES = {
    "local": lambda path: zarr.storage.LocalStore(path),
    "wrapper": lambda path: zarr.storage.WrapperStore(zarr.storage.LocalStore(path)),
    "nested wrappers": lambda path: zarr.storage.WrapperStore(
        zarr.storage.LoggingStore(zarr.storage.LocalStore(path), "ERROR")
    ),
    "fsspec": lambda path: zarr.storage.FsspecStore.from_url(path.as_uri()),
}


@pytest.mark.parametrize("out_store", ZARR_STORES)
@pytest.mark.parametrize("x_store", ZARR_STORES)
def test_aliasing_is_detected_across_zarr_store_types(x_store, out_store, tmp_path):
    for name in "xy":
        zarr.create_array(tmp_path, name=name, data=DATA, chunks=(5, 6))
    x = zarr.open_array(ZARR_STORES[x_store](tmp_path / "x"))
    assert_stored_rejected(x, zarr.open_array(ZARR_STORES[out_store](tmp_path), path="x"))
    assert_allowed(x, zarr.open_array(ZARR_STORES[out_store](tmp_path), path="y"))


def test_aliasing_is_detected_for_a_wrapped_in_memory_zarr_store():
    x = zarr.array(DATA)
    assert_stored_rejected(x, zarr.open_array(zarr.storage.WrapperStore(x.store)))


def test_zarr_2_is_rejected_with_its_version(monkeypatch):
    out = zarr.array(DATA)
    monkeypatch.setattr(zarr, "__version__", "2.18.7")
    with pytest.raises(TypeError, match=r"needs zarr 3 or later, got zarr 2\.18\.7"):
        voxwin.map_patches(abs, DATA, (4, 4), out=out)


def write_virtual_dataset(path, source_name, source_key):
    layout = h5py.VirtualLayout(DATA.shape, DATA.dtype)
    layout[...] = h5py.VirtualSource(source_name, source_key, DATA.shape)
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("view", layout)


@pytest.mark.parametrize("chunks", [None, (5, 5)])
@pytest.mark.parametrize("is_relative", [True, False])
def test_aliasing_is_detected_through_nested_virtual_datasets(chunks, is_relative, tmp_path):
    paths = [tmp_path / f"{name}.h5" for name in ("source", "inner", "outer")]
    with h5py.File(paths[0], "w") as file:
        for name in "xy":
            file.create_dataset(name, data=DATA, chunks=chunks)
    names = [path.name if is_relative else str(path) for path in paths]
    with h5py.File(paths[1], "w") as file:
        file["link"] = h5py.ExternalLink(names[0], "x")
    write_virtual_dataset(paths[1], ".", "link")
    write_virtual_dataset(paths[2], names[1], "view")
    with h5py.File(paths[0], "r+") as source, h5py.File(paths[2], "r+") as outer:
        assert_stored_rejected(outer["view"], source["x"])
        assert_stored_rejected(source["x"], outer["view"])
        assert_allowed(outer["view"], source["y"])
