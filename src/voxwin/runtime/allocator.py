"""A caching allocator for results, since page faults cost more than most kernels.

The cache tracks each large block that it allocates, and a block is idle once nothing else
references it. The cache is not notified of that, so its bounds apply to all tracked blocks. For
the same reason it cannot free an idle block when another library's allocation would fail, so
caching is disabled under a memory limit.
"""

import os
import sys
import threading
from typing import Any

from voxwin.runtime import cgroups

if sys.platform == "linux":
    import resource

# malloc caches smaller blocks itself.
MIN_BLOCK_BYTES = 2**20
MAX_CACHED_BYTES = 2**31
# A block is reused only for its exact size, so the cache must exceed the peak usage.
HEADROOM = 1.0625


class Block:
    """An allocation, ``memory``, which all its users reference. A subclass allocates it."""

    memory: Any

    def __init__(self, size: int) -> None:
        self.size, self._idle_refcount = size, self.count_references()

    def count_references(self) -> int:
        return sys.getrefcount(self.memory)

    def is_idle(self) -> bool:
        return self.count_references() == self._idle_refcount

    def is_reusable(self) -> bool:
        """Whether its last user left it in a state that allows reuse."""
        return True


class _BlockCache:
    def __init__(self) -> None:
        self.blocks: list[Block] = []  # least recently allocated first
        self.peak_bytes = 0
        self.lock = threading.Lock()

    def allocate_block(self, block_type: type[Block], size: int) -> Any:
        for block in reversed(self.blocks):  # The most recent may still be in the CPU cache.
            if block.size == size and type(block) is block_type and block.is_idle():
                self.blocks.remove(block)
                if block.is_reusable():
                    self.blocks.append(block)
                    return block.memory
                break
        self.evict_blocks(size)
        self.blocks.append(block_type(size))
        return self.blocks[-1].memory

    def evict_blocks(self, size: int) -> None:
        idle = [block for block in self.blocks if block.is_idle()]
        tracked_bytes = size + sum([block.size for block in self.blocks])
        self.peak_bytes = max(self.peak_bytes, tracked_bytes - sum([block.size for block in idle]))
        excess = tracked_bytes - min(HEADROOM * self.peak_bytes, MAX_CACHED_BYTES)
        while excess > 0:
            # A block that is evicted while in use is freed when its last reference is dropped.
            block = idle.pop(0) if idle else self.blocks[0]
            self.blocks.remove(block)
            excess -= block.size


_cache = _BlockCache()
_HAS_CGROUP_LIMIT = cgroups.has_memory_limit()


def has_memory_limit() -> bool:
    """A program may set its resource limits at any time, and only Linux enforces them."""
    if sys.platform != "linux":
        return False
    resources = resource.RLIMIT_AS, resource.RLIMIT_DATA
    limits = {resource.getrlimit(each)[0] for each in resources}
    return _HAS_CGROUP_LIMIT or limits != {resource.RLIM_INFINITY}


def allocate_block(block_type: type[Block], size: int) -> Any:
    """Return the memory of an idle or new block. It is in use while it is referenced."""
    if has_memory_limit():
        release_memory()
        return block_type(size).memory
    cache = _cache
    # Waiting could deadlock a finalizer or a signal handler that interrupts this thread.
    if not MIN_BLOCK_BYTES <= size <= MAX_CACHED_BYTES or not cache.lock.acquire(blocking=False):
        return block_type(size).memory
    try:
        return cache.allocate_block(block_type, size)
    finally:
        cache.lock.release()


def reserve_bytes(size: int) -> None:
    """Evict blocks for a result of ``size`` bytes that another library is about to allocate."""
    cache = _cache
    if size <= MAX_CACHED_BYTES and cache.lock.acquire(blocking=False):
        try:
            cache.evict_blocks(size)
        finally:
            cache.lock.release()


def release_memory() -> int:
    """Release the cached memory of freed results, and return its size in bytes.

    Results that are still in use release their memory when they are freed.
    """
    global _cache
    blocks, _cache = list(_cache.blocks), _BlockCache()
    return sum([block.size for block in blocks if block.is_idle()])


# In a forked child, writing to a cached block would copy each page.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=release_memory)
