"""The description of the machine that a plan targets."""

import os
import platform
import sys
from typing import NamedTuple

from voxwin.plans.grids import ceil_div, round_up
from voxwin.runtime.isa import kernels

KB, MB = 2**10, 2**20
CACHE_LINE = 64


class Machine(NamedTuple):
    """Sizes are in bytes. The cache sizes are those that the planners assume for one core."""

    vector: int
    registers: int
    cores: int
    l1: int = 32 * KB
    l2: int = 1 * MB
    l3: int = 8 * MB
    red_zone: int = 0  # unused bytes after each scratch region, which tests check

    @property
    def has_many_cores(self) -> bool:
        """Whether cores may differ in speed, and the process may be allowed only a few."""
        return self.cores > 2

    def count_lanes(self, itemsize: int) -> int:
        return self.vector // itemsize

    def round_up_to_vector(self, size: int) -> int:
        return round_up(size, self.vector)

    def choose_task_bytes(self, total: int, max_bytes: int | None = None) -> int:
        """One task's part of ``total``: small enough to stay in cache and keep every core busy."""
        return min(max_bytes or self.l2 // 4, max(total // (4 * self.cores), self.l1))


# A performance core has 128 KB, and shares 12 or 16 MB with the three to five others of its
# cluster. Its fraction of that counts as L2, and the whole as L3. Efficiency cores have 64 KB and
# share 4 MB, but do little of the work.
APPLE_CACHES = {"l1": 128 * KB, "l2": 2 * MB, "l3": 12 * MB}


def detect_host() -> Machine:
    """Counts every core regardless of CPU affinity, so that `taskset` changes no result."""
    is_apple = sys.platform == "darwin" and platform.machine() == "arm64"
    caches = APPLE_CACHES if is_apple else {}
    return Machine(kernels.VECTOR_BYTES, kernels.VECTOR_REGISTERS, os.cpu_count() or 1, **caches)


HOST = detect_host()


def compute_padded_pitch(size: int) -> int:
    """A pitch of at least ``size`` bytes at which rows map to different cache sets."""
    lines = ceil_div(size, CACHE_LINE)
    return CACHE_LINE * (lines | 1 if lines < 256 else lines + (9 - lines) % 64)
