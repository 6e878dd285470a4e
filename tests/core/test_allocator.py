"""The caching allocator reuses freed results within a bound, and never live ones."""

import concurrent.futures
import tracemalloc

import numpy as np
import pytest
from portable import needs_linux

import voxwin
from voxwin import ndimage
from voxwin.runtime import allocator, memory

MB = 2**20


@pytest.fixture(autouse=True)
def trace_allocations():
    voxwin.release_memory()
    tracemalloc.start()
    yield
    tracemalloc.stop()


def get_traced_bytes():
    return tracemalloc.get_traced_memory()[0]


def test_freed_result_is_reused_until_release_memory():
    x = np.ones((1, 4, 512, 1024), np.float32)
    address = voxwin.max_pool(x, 2).ctypes.data
    others = [np.ones(2 * MB + 128, np.uint8) for _ in range(4)]
    assert voxwin.max_pool(x, 2).ctypes.data == address not in [a.ctypes.data for a in others]
    before = get_traced_bytes()
    assert voxwin.release_memory() >= 2 * MB
    assert (
        round((before - get_traced_bytes()) / MB) == 2
    )  # Python objects add a few bytes of noise.
    assert voxwin.release_memory() == 0


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_filter_result_is_cached_and_has_input_memory_order(order, rng):
    x = rng.random((60, 70, 80), np.float32).transpose(order)[::-1]
    expected = ndimage.maximum_filter(x, 3, output=np.empty_like(x))
    result = ndimage.maximum_filter(x, 3)
    np.testing.assert_array_equal(result, expected)
    assert result.strides == expected.strides
    del result
    assert voxwin.release_memory() >= x.nbytes


@pytest.mark.parametrize(
    "make_reference",
    [
        lambda a: a,
        lambda a: a[5:].T,
        lambda a: a.base,
        lambda a: a.flat,
        memoryview,
        np.from_dlpack,
    ],
)
def test_referenced_memory_is_not_reused(make_reference):
    first = memory.empty((MB,), np.int16)
    address, reference = first.ctypes.data, make_reference(first)
    del first
    assert memory.empty((MB,), np.int16).ctypes.data != address
    del reference


def test_cache_size_is_bounded_by_peak_usage():
    for extra in range(40):
        memory.empty((4 * MB + 64 * extra,), np.uint8)
    assert get_traced_bytes() < allocator.HEADROOM * 4.1 * MB


def test_cache_size_is_bounded_by_max_cached_bytes(monkeypatch):
    monkeypatch.setattr(allocator, "MAX_CACHED_BYTES", 5 * MB)
    results = [memory.empty((size * MB,), np.uint8) for size in (2, 2, 2, 8, 2)]
    del results
    assert 4 * MB < get_traced_bytes() < 5 * MB


def test_threads_never_share_a_block():
    def fill_and_check(value):
        for _ in range(30):
            array = memory.empty((MB,), np.uint8)
            array.fill(value)
            assert array.min() == array.max() == value

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(fill_and_check, range(4)))


@needs_linux
def test_cache_is_disabled_under_cgroup_memory_limit(monkeypatch):
    memory.empty((4 * MB,), np.uint8)
    monkeypatch.setattr(allocator, "_HAS_CGROUP_LIMIT", True)
    memory.empty((8 * MB,), np.uint8)
    assert get_traced_bytes() < MB
