"""How much host memory this process may take."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def available() -> int:
    """In bytes. A container or a SLURM job is killed at its own limit, which the host's figure ignores."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """A limit may be set on the process's own cgroup or on any above it."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, limit, usage, cache = _CGROUPS, "memory.max", "memory.current", "file"
        elif "memory" in controllers.split(","):
            root, limit, usage, cache = (
                _CGROUPS / "memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_cache",
            )
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / each for each in (own, *own.parents)):
            if (most := _read(folder / limit)).isdigit():
                counters = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
                used = int(_read(folder / usage) or 0) - int(counters.get(cache, 0))  # The file cache gives way.
                yield int(most) - max(used, psutil.Process().memory_info().rss)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
