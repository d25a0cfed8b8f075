"""How much of the machine this process may use."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
"""A container's own limits. Each has a file of cgroups version 2 and one of version 1."""


def _read(*paths: Path) -> str:
    try:
        return " ".join(path.read_text() for path in paths)
    except OSError:
        return ""


def _numbers(*paths: Path) -> list[int]:
    """The limit in some files, or nothing if one is missing or says that there is no limit."""
    words = _read(*paths).split()
    return list(map(int, words)) if all(word.isdecimal() and int(word) for word in words) else []


def available_threads(cgroup_root: Path = _CGROUP_ROOT) -> int:
    """The processors that this process may use, by its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        match _numbers(*(cgroup_root / name for name in names)):
            case [quota, period]:
                return min(count, math.ceil(quota / period))
    return count


def available_memory(cgroup_root: Path = _CGROUP_ROOT, meminfo: Path = Path("/proc/meminfo")) -> int:
    """The bytes of RAM, within the container's limit, and of swap.

    A system that overcommits would grant more, and then kill the process for using it.
    """
    sizes = {name: 1024 * int(size) for name, size in re.findall(r"(\w+): *(\d+) kB", _read(meminfo))}
    limits = [*_numbers(cgroup_root / "memory.max"), *_numbers(cgroup_root / "memory/memory.limit_in_bytes")]
    return min([sizes.get("MemTotal", 1 << 56), *limits]) + sizes.get("SwapTotal", 0)
