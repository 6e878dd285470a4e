"""Smooth and shrink a Zarr volume that is four times the memory limit of its two workers together.

Run `python examples/larger_than_memory.py`; it needs the `distributed` and `zarr` packages.
"""

import argparse
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from dask.utils import format_bytes
from distributed import Client, LocalCluster

import voxwin
import voxwin.dask

WORKERS = 2
MEMORY_LIMIT = 512 * 2**20
SIDE = 512
CHUNK = 128
BLUR = voxwin.gaussian_weights((3, 3, 3), sigma=0.3)[None, None]


def write_volume(path: Path, depth: int) -> None:
    """Ripples that compress well, so that the example needs little disk."""
    z, y, x = (da.arange(n, chunks=CHUNK, dtype=np.float32) for n in (depth, SIDE, SIDE))
    da.to_zarr((z[:, None, None] % 37 + y[:, None] % 23) * (x % 16), str(path))


def smooth_and_shrink(library, volume):
    """``library`` is ``voxwin`` or ``voxwin.dask``."""
    smooth = library.conv(volume[None, None], BLUR / BLUR.sum(), padding="same")
    return library.max_pool(smooth, 3, stride=2, padding=1)[0, 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=4096, help="planes of 1 MiB in the volume")
    depth = parser.parse_args().depth
    cluster = LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        memory_limit=MEMORY_LIMIT,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, Client(cluster), tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "volume.zarr"), Path(directory, "result.zarr")
        write_volume(source, depth)
        volume = da.from_zarr(str(source))
        print(f"{format_bytes(volume.nbytes)} on {WORKERS} workers of {format_bytes(MEMORY_LIMIT)}")

        start = time.perf_counter()
        da.to_zarr(smooth_and_shrink(voxwin.dask, volume), str(target))
        result = zarr.open_array(target)
        print(f"{volume.shape} became {result.shape} in {time.perf_counter() - start:.0f} s")

        # A corner that crosses chunk edges on every axis. Its last windows lack their neighbors.
        corner = zarr.open_array(source)[: CHUNK + 32, : CHUNK + 32, : CHUNK + 32]
        expected = smooth_and_shrink(voxwin, corner)[:-1, :-1, :-1]
        np.testing.assert_allclose(result[tuple(map(slice, expected.shape))], expected, rtol=1e-5)
        print("A corner matches the result computed in memory.")


if __name__ == "__main__":
    main()
