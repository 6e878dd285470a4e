"""The thread count under quotas and limits, and a host's parallel loop that fails."""

import ctypes
import threading

import numpy as np
import pytest
import threadpoolctl
from portable import needs_linux, run_python

import voxwin
from voxwin import primitives
from voxwin.plans.plan import Plan
from voxwin.primitives import launch
from voxwin.runtime import cgroups, threads


@pytest.fixture(autouse=True)
def restore_thread_count():
    count = voxwin.get_num_threads()
    yield
    voxwin.set_num_threads(count)


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT_DIRECTORY", tmp_path)
    return write_files


V1_QUOTA = {"cpu/cpu.cfs_quota_us": "600000\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/", {"cpu.max": "350000 100000\n"}, 4),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/docker/abc\n0::/", V1_QUOTA, 6),
        ("3:cpu:/", V1_QUOTA | {"cpu/cpu.cfs_quota_us": "-1\n"}, None),
        ("3:cpuset:/", V1_QUOTA, None),
        ("", {}, None),
    ],
)
def test_read_cpu_quota_parses_cgroup_v1_and_v2(membership, files, expected, write_cgroups):
    write_cgroups(membership, files)
    assert cgroups.read_cpu_quota() == expected


@needs_linux
@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/", {"memory.max": "1000000\n"}, True),
        ("0::/", {"memory.max": "max\n"}, False),
        ("0::/job/step", {"job/memory.max": "1000000", "job/step/memory.max": "max"}, True),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "1000000"}, True),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, False),
    ],
)
def test_has_memory_limit_parses_cgroup_v1_and_v2(membership, files, expected, write_cgroups):
    write_cgroups(membership, files)
    assert cgroups.has_memory_limit() == expected


@pytest.mark.parametrize("quota, expected", [(4, (4, 0)), (128, (128, 1)), (None, (128, 1))])
def test_launch_kernel_bypasses_host_pool_above_cpu_quota(quota, expected, monkeypatch):
    def get_settings(spec, tables, pool):
        return pool.threads, pool.host

    monkeypatch.setattr(threads, "_CPU_QUOTA", quota)
    settings = threads.ThreadSettings(128, host=1)
    assert launch.launch_kernel(get_settings, Plan(None, None, 1e9), settings) == expected


@needs_linux
@pytest.mark.parametrize("quota, expected", [("350000", "4"), ("max", "96")])
def test_default_thread_count_follows_quota_and_affinity_but_not_loky(quota, expected):
    """The affinity mask has 96 of 128 cores. Plans count all 128."""
    source = f"""
        import builtins, io, os
        files = {{"/proc/self/cgroup": b"0::/", "/sys/fs/cgroup/cpu.max": b"{quota} 100000"}}
        os_open = open
        builtins.open = lambda path, *args, **options: (
            io.BytesIO(files[str(path)]) if str(path) in files else os_open(path, *args, **options)
        )
        os.cpu_count, os.process_cpu_count = lambda: 128, lambda: 96
        import voxwin
        print(voxwin.get_num_threads(), voxwin.plans.machine.HOST.cores)
    """
    assert run_python(source, OMP_NUM_THREADS="", LOKY_MAX_CPU_COUNT="1") == f"{expected} 128"


@pytest.mark.parametrize("user_api", [None, "openmp"])
def test_threadpoolctl_limits_the_threads(user_api):
    voxwin.set_num_threads(3)
    with threadpoolctl.threadpool_limits(2, user_api):
        with threadpoolctl.threadpool_limits(1, user_api):
            assert voxwin.get_num_threads() == 1
        assert voxwin.get_num_threads() == 2
    assert voxwin.get_num_threads() == 3


def test_overlapping_limits_in_two_threads_restore_the_count():
    voxwin.set_num_threads(4)
    has_entered, may_exit = threading.Event(), threading.Event()

    def hold_limit():
        with threadpoolctl.threadpool_limits(2, "openmp"):
            has_entered.set()
            may_exit.wait()

    other = threading.Thread(target=hold_limit)
    with threadpoolctl.threadpool_limits(1, "openmp"):
        other.start()
        has_entered.wait()
        counts = [voxwin.get_num_threads()]
    counts.append(voxwin.get_num_threads())
    may_exit.set()
    other.join()
    assert [*counts, voxwin.get_num_threads()] == [1, 2, 4]


def test_calling_thread_runs_tasks_when_host_parallel_for_fails(rng):
    calls, index, pointer = [], ctypes.c_int64, ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int32, index, index, index, pointer, pointer)
    def failing_parallel_for(*arguments):
        calls.append(arguments)
        return 1

    x = rng.random((8, 512, 512))
    settings = threads.ThreadSettings(2, ctypes.cast(failing_parallel_for, pointer).value)
    np.testing.assert_array_equal(primitives.copy(np.zeros_like(x), x, settings), x)
    assert calls
