"""The components of every plan: a kernel's struct, its integer tables and its scratch layout."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from voxwin.plans.grids import round_up
from voxwin.plans.machine import CACHE_LINE, MB, Machine
from voxwin.runtime.memory import Array

SCRATCH_LIMIT = 16 * MB

# A plan takes a few kilobytes, and a network needs up to three for each layer and input shape.
cached = functools.lru_cache(maxsize=8192)


class Scratch:
    """Lays out named regions consecutively."""

    def __init__(self, machine: Machine) -> None:
        self.size, self._red_zone = 0, machine.red_zone
        self.red_zones: list[slice] = []

    def allocate(self, size: int) -> dict[str, int]:
        """Reserve ``size`` bytes on a cache line, and return the kernels' ``ScratchRegion``."""
        region = {"offset": self.size, "size": size}
        self.size += round_up(size + self._red_zone, CACHE_LINE)
        if self._red_zone:
            self.red_zones.append(slice(region["offset"] + size, self.size))
        return region


class Tables:
    """Collects a plan's integer tables in one array."""

    def __init__(self) -> None:
        self._values = [0]

    def add(self, values: Iterable[int]) -> int:
        """Append ``values`` and return their start index."""
        start = len(self._values)
        self._values += values
        return start

    def add_rows(self, rows: Iterable[Iterable[int]]) -> int:
        return self.add(itertools.chain.from_iterable(rows))

    def to_array(self) -> Array:
        return np.array(self._values, np.intp)


NO_SCRATCH = Scratch(Machine(0, 0, 0))


class Plan(NamedTuple):
    """One kernel call."""

    spec: Any  # the fields of the kernel's plan struct, or the struct's bytes
    tables: Array | None
    cycles: float
    scratch: Scratch = NO_SCRATCH  # per thread
    workspace: Scratch = NO_SCRATCH  # shared by the call, located after every thread's scratch
