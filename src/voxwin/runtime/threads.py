"""The thread count of a call, and which thread pool runs it."""

import os
import threading
from typing import Any, NamedTuple

import threadpoolctl

from voxwin.runtime import affinity, cgroups
from voxwin.shapes import check_integer

# Plans depend on neither of these.
_CPU_QUOTA = cgroups.read_cpu_quota()
_USABLE_CORES = min(affinity.count_usable_cpus(), _CPU_QUOTA or 2**31)


class ThreadSettings(NamedTuple):
    """The threads for one call.

    ``host`` is the address of a framework's ``parallel_for(begin, end, grain, callback, context)``,
    whose threads then run the tasks. With 0, voxwin's own thread pool runs them.
    """

    threads: int
    host: int = 0


def _read_default_thread_count() -> int:
    # Dask workers and job schedulers set this to keep libraries from oversubscribing.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return int(text) if text.isdigit() and int(text) > 0 else _USABLE_CORES


_base_count = _read_default_thread_count()
# threadpoolctl limits, keyed by the thread that set each. The minimum applies process-wide.
_limits: dict[int, int] = {}
_default = ThreadSettings(_base_count)
_lock = threading.RLock()


def set_num_threads(threads: int) -> None:
    """Set the maximum thread count of NumPy and TensorFlow calls, for the whole process."""
    global _base_count, _default
    with _lock:
        _base_count = check_integer("threads", threads)
        _limits.clear()
        _default = ThreadSettings(_base_count)


def get_num_threads() -> int:
    """Return the maximum thread count of NumPy and TensorFlow calls."""
    return _default.threads


def get_default_settings() -> ThreadSettings:
    return _default


def apply_cpu_quota(settings: ThreadSettings) -> ThreadSettings:
    """Use our pool above the CPU quota: PyTorch ignores it, and each loop wakes all its threads."""
    if _CPU_QUOTA and settings.host and settings.threads > _CPU_QUOTA:
        return ThreadSettings(_CPU_QUOTA)
    return settings


def start_workers(pool: Any, count: int) -> None:
    with affinity.unbind_thread():
        pool.start_workers(count)


class _Controller(threadpoolctl.LibController):
    """Lets ``threadpoolctl`` read and limit the thread count.

    Each thread reads and restores its own limit, so overlapping limits may end in any order.
    """

    # Callers limit "openmp" to restrict native thread pools other than BLAS's.
    user_api, internal_api = "openmp", "voxwin"
    filename_prefixes = ("_kernels_avx", "_kernels_baseline")

    def get_num_threads(self) -> int:
        return _limits.get(threading.get_ident(), _base_count)

    def set_num_threads(self, num_threads: int) -> None:
        global _default
        with _lock:
            _limits[threading.get_ident()] = check_integer("num_threads", num_threads)
            if num_threads == _base_count:
                del _limits[threading.get_ident()]
            _default = ThreadSettings(min(_limits.values(), default=_base_count))

    def get_version(self) -> Any:
        return None


threadpoolctl.register(_Controller)
