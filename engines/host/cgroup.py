"""Reads the memory limit that a container or a job scheduler has put on this process."""

from pathlib import Path

import psutil


def memory_limit_bytes(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """Return the machine's RAM, or a lower limit on this process's cgroup or an ancestor of it."""
    limits = [psutil.virtual_memory().total]
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        # A cgroup v2 line names no controllers. Version 1 has a line for each controller.
        if not controllers:
            base, name = root, "memory.max"
        elif "memory" in controllers.split(","):
            base, name = root / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        texts = (_read(base / folder / name).strip() for folder in (group, *group.parents))
        limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
