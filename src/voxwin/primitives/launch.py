"""Launches a kernel with a thread pool and scratch memory."""

import collections
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from voxwin.plans.plan import SCRATCH_LIMIT, Plan
from voxwin.runtime import memory
from voxwin.runtime.isa import kernels
from voxwin.runtime.threads import (
    ThreadSettings,
    apply_cpu_quota,
    get_default_settings,
    start_workers,
)

# Minimum work per thread, in cycles. A host's threads are awake, while ours may be asleep.
HOST_GRAIN_CYCLES, POOL_GRAIN_CYCLES = 25_000, 60_000

# Pools are cached, since new threads and page faults would cost more than many kernels.
# They are not thread-local: TensorFlow's threads lose their Python state after each callback.
_idle_pools: collections.deque[Any] = collections.deque(maxlen=4)
if hasattr(os, "register_at_fork"):
    # Idle workers exit first, or Python would warn about forking a multithreaded process.
    os.register_at_fork(before=_idle_pools.clear, after_in_child=_idle_pools.clear)


def launch_kernel(
    kernel: Callable[..., Any], plan: Plan, settings: ThreadSettings | None, *arguments: Any
) -> Any:
    try:
        pool = _idle_pools.pop()
    except IndexError:
        pool = kernels.ThreadPool()
    settings = apply_cpu_quota(settings) if settings else get_default_settings()
    configure_pool(pool, plan, settings)
    result = kernel(plan.spec, plan.tables, *arguments, pool)
    if pool.scratch.size > (settings.threads + 1) * SCRATCH_LIMIT:
        pool.scratch = None
    _idle_pools.append(pool)
    return result


def configure_pool(pool: Any, plan: Plan, settings: ThreadSettings) -> None:
    grain = HOST_GRAIN_CYCLES if settings.host else POOL_GRAIN_CYCLES
    threads = min(settings.threads, int(plan.cycles) // grain) or 1
    pool.threads, pool.host, pool.scratch_bytes = threads, settings.host, plan.scratch.size
    if not settings.host and pool.started < threads - 1:
        start_workers(pool, threads - 1)
    size = threads * plan.scratch.size + plan.workspace.size
    if pool.scratch is None or pool.scratch.size < size:
        pool.scratch = memory.empty((size,), np.uint8)
