"""Runs kernels for a random ``Machine``, with poisoned outputs and scratch between guard bands."""

import contextlib
import ctypes
import math
from unittest import mock

import numpy as np

from fuzz.generators import choose, randomize_unit_strides
from voxwin import shapes
from voxwin.plans import machine
from voxwin.primitives import launch

# AddressSanitizer adds its own red zones around an allocation, and they catch reads too.
SANITIZER = ctypes.pythonapi  # Except on Windows, this resolves any symbol in the process.
IS_SANITIZED = hasattr(SANITIZER, "__asan_poison_memory_region")
GUARD_BYTES, RED_ZONE_BYTES, POISON = 0 if IS_SANITIZED else 256, 256, 0xFF


def draw_machine(rng):
    """Small caches and many cores make small arrays span many tiles."""
    host, divisor = machine.HOST, choose(rng, [1, 16, 256])
    caches = {name: getattr(host, name) // divisor for name in ("l1", "l2", "l3")}
    return host._replace(cores=choose(rng, [1, 2, 6, 16, 256]), red_zone=RED_ZONE_BYTES, **caches)


def notify_sanitizer(action, zone):
    if IS_SANITIZED:
        start, size = ctypes.c_void_p(zone.ctypes.data), ctypes.c_size_t(zone.size)
        getattr(SANITIZER, f"__asan_{action}_memory_region")(start, size)


class GuardedAllocator:
    """Allocates poisoned arrays, and checks on exit that their guard bands are intact."""

    def __init__(self, rng):
        self.rng, self.bands, self.red_zones = rng, [], []

    def _allocate_poisoned(self, size):
        raw = np.full(size + 2 * GUARD_BYTES, POISON, np.uint8)
        self.bands += [raw[:GUARD_BYTES], raw[raw.size - GUARD_BYTES :]]
        return raw[GUARD_BYTES : raw.size - GUARD_BYTES]

    def empty(self, shape, dtype, order=None):
        order = range(len(shape)) if order is None else order
        raw = self._allocate_poisoned(math.prod(shape) * np.dtype(dtype).itemsize)
        array = np.ndarray([shape[axis] for axis in order], dtype, raw)
        return randomize_unit_strides(self.rng, array).transpose(np.argsort(order))

    def allocate(self, shape, dtype, channels_last):
        return self.empty(
            shape, dtype, shapes.join_shape(0, 1, range(2, len(shape)), channels_last)
        )

    def allocate_any_order(self, shape, dtype, channels_last):
        """Sometimes uses a random axis order in memory."""
        if self.rng.random() < 0.15:
            return self.empty(shape, dtype, self.rng.permutation(len(shape)))
        return self.allocate(shape, dtype, channels_last)

    def prepare_pool(self, pool, plan, settings):
        """One allocation holds every region, so only the red zones between them show an overrun."""
        size = plan.scratch.size
        pool.threads, pool.host, pool.scratch_bytes = 2, 0, size
        pool.start_workers(1)
        pool.scratch = self._allocate_poisoned(2 * size + plan.workspace.size)
        for start, regions in ((0, plan.scratch), (size, plan.scratch), (2 * size, plan.workspace)):
            for zone in regions.red_zones:
                self.red_zones.append(pool.scratch[start:][zone])
                notify_sanitizer("poison", self.red_zones[-1])

    def __enter__(self):
        self.patches = contextlib.ExitStack()
        self.patches.enter_context(mock.patch.object(launch, "configure_pool", self.prepare_pool))
        self.patches.enter_context(mock.patch.object(machine, "HOST", draw_machine(self.rng)))
        self.patches.callback(launch._idle_pools.clear)
        return self

    def __exit__(self, *exception_info):
        self.patches.close()
        for zone in self.red_zones:
            notify_sanitizer("unpoison", zone)
        for name, zones in (("guard band", self.bands), ("red zone", self.red_zones)):
            assert not zones or (np.concatenate(zones) == POISON).all(), f"a {name} was overwritten"
