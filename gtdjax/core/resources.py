"""The memory and the cores that this process may use. Slurm and Docker limit them through its control groups."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")

MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""In versions 2 and 1: the limit, the use, and the entry of memory.stat for the cache that can be dropped."""


def free_memory() -> int:
    free = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit_file, use_file, cache in MEMORY_FILES:
            match _words(group / limit_file) + _words(group / use_file):
                case [limit, use] if limit.isdigit():
                    words = _words(group / "memory.stat")
                    droppable = dict(zip(words[::2], words[1::2], strict=True)).get(cache, "0")
                    free.append(max(int(limit) - int(use) + int(droppable), 0))
    return min(free)


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])


@functools.cache
def _quotas() -> list[int]:
    """The cores' worth of time that each group is given."""
    quotas = []
    for group in _groups("cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _groups(controller: str) -> Iterator[Path]:
    """The process's own group and all above it, since the limit of each applies."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (GROUPS / controllers / each for each in (own, *own.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
