"""How much of the host's memory this process can still take.

The system's own figure knows nothing of the limit that a container, systemd or Slurm has put on the
process's control group, or on any group above it.
"""

import re
import socket
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class _Files(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # fields of memory.stat


# By the type of the file system. Past `memory.high` a process is not killed, but all but stopped.
_FILES = {
    "cgroup": _Files(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Files(
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
}
_ROOT = Path("/")


def free_host_memory(root: Path = _ROOT) -> int:
    """In bytes. Cached files count as free. `root` is the folder that holds /proc and /sys."""
    return min(free_by_pool(root).values())


def free_by_pool(root: Path = _ROOT) -> dict[str, int]:
    """What is free in the machine, and in each control group that limits this process.

    Processes that draw on the same pool have the same name for it, in whatever containers.
    """
    machine = machine_id(root)
    pools = {machine: psutil.virtual_memory().available}
    for folder, files in _own_cgroups(root):
        if (free := _free_in(folder, files)) is not None:
            # A container sees its group at the top, so paths do not tell groups apart.
            pools[f"{machine}/{folder.stat().st_ino}"] = free
    return pools


def machine_id(root: Path = _ROOT) -> str:
    """Containers on one machine have names of their own, but share the kernel's id."""
    return _read(root / "proc/sys/kernel/random/boot_id").strip() or socket.gethostname()


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8", errors="surrogateescape")
    except OSError:
        return ""


def _own_cgroups(root: Path) -> Iterator[tuple[Path, _Files]]:
    """The process's group for memory, and those above it as far as they are mounted."""
    paths = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)
    for kind, mounted_group, mount_point in _memory_mounts(root):
        if kind in paths and paths[kind].is_relative_to(mounted_group):
            own = paths[kind].relative_to(mounted_group)
            for group in (own, *own.parents):
                yield root / mount_point.lstrip("/") / group, _FILES[kind]


def _memory_mounts(root: Path) -> Iterator[tuple[str, str, str]]:
    """The file system's type, the group at its top, and where it is mounted."""
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, options = system.split(" ")[0], system.split(" ")[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and "memory" in options):
            mounted_group, mount_point = map(_unescaped, mount.split(" ")[3:5])
            yield kind, mounted_group, mount_point


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def _free_in(folder: Path, files: _Files) -> int | None:
    """`None` if the group has no limit."""
    words = _read(folder / "memory.stat").split()
    statistics = dict(zip(words[::2], words[1::2], strict=False))
    limits = [_read(folder / name).strip() for name in files.limits]
    # Version 1 also tells of limits above what is mounted.
    limits.append(statistics.get("hierarchical_memory_limit", ""))
    numbers = [int(limit) for limit in limits if limit.isdecimal()]
    if not numbers:
        return None
    reclaimable = sum(int(statistics.get(field, 0)) for field in files.reclaimable)
    used = max(0, int(_read(folder / files.usage) or 0) - reclaimable)
    return max(0, min(numbers) - used)
