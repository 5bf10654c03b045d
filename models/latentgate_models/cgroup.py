"""The cores and memory that this process may use. In a container they are less than the host's."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """A quota is rounded down, since a throttled thread makes all the others wait."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _groups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(max(int(quota) // int(period), 1))
    return min(limits)


def available_memory() -> int:
    """Bytes. Cached files count as available, since the kernel drops them first."""
    limits = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        names = "memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes"
        match _words(group, *names):
            case [limit, used] if limit.isdigit():
                stat = _counters(group, "memory.stat")
                cached = sum(
                    stat.get(f"total_{name}", stat.get(name, 0))
                    for name in ("active_file", "inactive_file")
                )
                limits.append(int(limit) - int(used) + cached)
    return min(limits)


def oom_kills() -> int:
    """How many processes of this cgroup the kernel has killed for want of memory."""
    own = next(_groups("memory"), MOUNT)
    return _counters(own, "memory.events", "memory.oom_control").get("oom_kill", 0)


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1's tree or else version 2's."""
    paths: dict[str, str] = {}
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path)
    root = MOUNT / controller if controller in paths else MOUNT
    own = Path(paths.get(controller, paths.get("", "")).lstrip("/"))
    # A container may be told the host's path, and have only its own group mounted, as the root.
    return (root / path for path in (own, *own.parents) if (root / path).is_dir())


def _counters(group: Path, *names: str) -> dict[str, int]:
    words = _words(group, *names)
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def _words(group: Path, *names: str) -> list[str]:
    """Of those files that exist. Each version has its own names."""
    return [word for name in names for word in _read(group / name).split()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
