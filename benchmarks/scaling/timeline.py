"""Times each task of a call on one thread, and replays those times on any set of cores."""

import ctypes
import functools
import heapq
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from voxwin.plans import machine
from voxwin.primitives import launch
from voxwin.runtime.threads import ThreadSettings

# To start a parallel loop on threads that are awake, and to join them.
FORK_AND_JOIN = 5e-6

_INDEX, _POINTER = ctypes.c_int64, ctypes.c_void_p
_Task = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_ssize_t, _POINTER)
_Body = ctypes.CFUNCTYPE(None, _INDEX, _INDEX, _POINTER)
_Host = ctypes.CFUNCTYPE(ctypes.c_int32, _INDEX, _INDEX, _INDEX, _Body, _POINTER)


class Loop(NamedTuple):
    threads: int
    tasks: Sequence[float]

    def simulate_time(self, speeds: Sequence[float]) -> float:
        """Simulate the pool: each thread runs its own range of tasks, then steals from the next."""
        count, threads = len(self.tasks), self.threads
        ranges = [
            iter(self.tasks[count * i // threads : count * (i + 1) // threads])
            for i in range(threads)
        ]
        # Each thread's time, its index, and the task range that it has reached.
        free, end = [(0.0, i, i) for i in range(threads)], 0.0
        while free:
            now, thread, range_index = heapq.heappop(free)
            end = max(end, now)
            if (task := next(ranges[range_index % threads], None)) is not None:
                heapq.heappush(free, (now + task / speeds[thread], thread, range_index))
            elif range_index + 1 < thread + threads:
                heapq.heappush(free, (now, thread, range_index + 1))
        return end + FORK_AND_JOIN


class Timeline(NamedTuple):
    """In seconds of this thread's CPU time."""

    serial: float
    loops: list[Loop]

    @property
    def work(self) -> float:
        return self.serial + sum(sum(loop.tasks) for loop in self.loops)

    def simulate_time(self, speeds: Sequence[float]) -> float:
        """The time on cores with ``speeds``, which are sorted from the fastest."""
        return self.serial + sum(loop.simulate_time(speeds) for loop in self.loops)


@functools.cache
def _measure_timing_overhead() -> float:
    """The overhead of timing a task, measured on a trivial function."""
    task = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, _Task)
    return min(timeit.repeat(lambda: task(1, 1, 1), timer=time.thread_time, repeat=99, number=1))


class Recorder:
    """Replaces a framework's thread pool, and runs every task on the calling thread."""

    def __init__(self) -> None:
        self.layers: list[tuple[str, Timeline]] = []
        self._loops: list[Loop] = []
        self._counted = 0.0  # seconds, in loops and in layers

    def record_call(self, call: Callable[[], Any], cores: int) -> list[tuple[str, Timeline]]:
        """Time each layer of ``call`` with the plans for ``cores`` cores, then the remainder."""
        host, equip = _Host(self._run_parallel_loop), launch.configure_pool
        settings = ThreadSettings(cores, ctypes.cast(host, _POINTER).value)
        self.layers = []
        with (
            mock.patch.object(machine, "HOST", machine.HOST._replace(cores=cores)),
            mock.patch.object(
                launch, "configure_pool", lambda pool, plan, _: equip(pool, plan, settings)
            ),
            mock.patch.object(launch, "SCRATCH_LIMIT", cores * launch.SCRATCH_LIMIT),
        ):
            self.record_layer("the rest", call)
        return self.layers

    def record_layer(self, name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        outer, counted, self._loops = self._loops, self._counted, []
        start = time.thread_time()
        result = call(*arguments)
        seconds = time.thread_time() - start
        self.layers.append((name, Timeline(seconds - (self._counted - counted), self._loops)))
        self._loops, self._counted = outer, counted + time.thread_time() - start
        return result

    def _run_parallel_loop(self, begin: int, threads: int, grain: int, body: Any, loop: int) -> int:
        entered, tasks, overhead = time.thread_time(), list[float](), _measure_timing_overhead()
        first_field = _POINTER.from_address(loop)  # of the kernels' `Loop`: the task's function
        task = _Task(first_field.value)

        @_Task
        def run_timed_task(job: int, index: int, scratch: int) -> None:
            start = time.thread_time()
            task(job, index, scratch)
            tasks.append(max(time.thread_time() - start - overhead, 0))

        first_field.value = ctypes.cast(run_timed_task, _POINTER).value
        body(0, 1, loop)
        self._loops.append(Loop(threads, tasks))
        self._counted += time.thread_time() - entered
        return 0


def merge_fastest(runs: Sequence[Timeline]) -> Timeline:
    """The minimum time of each part of one call across ``runs``."""
    loops = [
        Loop(repeats[0].threads, np.min([loop.tasks for loop in repeats], axis=0).tolist())
        for repeats in zip(*[timeline.loops for timeline in runs], strict=True)
    ]
    return Timeline(min(timeline.serial for timeline in runs), loops)
