"""The CPU quota and the memory limit of this process's control groups, on Linux."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_DIRECTORY = Path("/sys/fs/cgroup")


def read_cpu_quota() -> int | None:
    """Return the quota in cores, rounded up, or None if there is none."""
    quotas = []
    for directory in _list_directories("cpu"):
        fields = _read_fields(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(fields) == 2 and fields[0].isdigit():  # No quota is "max" or -1.
            quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return min(quotas, default=None)


def has_memory_limit() -> bool:
    """Whether a cgroup memory limit is below the physical memory size."""
    return sys.platform == "linux" and any(
        field.isdigit() and int(field) < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        for directory in _list_directories("memory")
        for field in _read_fields(directory, "memory.max", "memory.limit_in_bytes")
    )


def _list_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of the process's cgroup and its ancestors, for cgroup v1 and v2.

    A container mounts its own group as the root, and a job scheduler sets limits on an ancestor.
    """
    for line in _read_text(MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = MOUNT_DIRECTORY / controller if controllers else MOUNT_DIRECTORY
            group = PurePosixPath(path.lstrip("/"))
            yield from [root / each for each in (group, *group.parents)]


def _read_fields(directory: Path, *names: str) -> list[str]:
    return [field for name in names for field in _read_text(directory / name).split()]


def _read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
