"""The CPUs that the process may use, even if OpenMP has pinned the calling thread."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

import threadpoolctl

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def count_usable_cpus() -> int:
    with unbind_thread():
        return os.process_cpu_count() or 1


@contextlib.contextmanager
def unbind_thread() -> Iterator[None]:
    """Let the calling thread, and so the threads that it starts, run on all of OpenMP's places."""
    if sys.platform != "linux" or not any(map(os.environ.get, _BINDING_VARIABLES)):
        yield
        return
    openmp_cpus = _list_openmp_cpus()
    thread_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, thread_cpus | openmp_cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, thread_cpus)


def _list_openmp_cpus() -> set[int]:
    """A runtime derives its places from the process's affinity before it binds any thread."""
    cpus: set[int] = set()
    for controller in threadpoolctl.ThreadpoolController().lib_controllers:
        if controller.internal_api == "openmp":
            runtime = controller.dynlib
            for place in range(runtime.omp_get_num_places()):
                ids = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, ids)
                cpus.update(ids)
    return cpus
