"""How much memory a run may take, and holding it to that."""

import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from saliq.core.devices import gpu_id
from saliq.core.errors import SettingsError
from saliq.core.files import parse_bytes
from saliq.core.host_memory import free_by_pool, free_host_memory, machine_id
from saliq.core.torch_compat import set_allocator_settings
from saliq.core.world import World

MaxMemory = int | str | Sequence[str] | Mapping[Any, int | str] | None

_HOST_NAMES = ("cpu", "host")
_GPU_NAME = re.compile(r"gpu|cuda|(?:gpu:|cuda:)?(\d+)")


@dataclass(frozen=True)
class Memory:
    """Bytes of the whole process. A run on a CPU has none on the `device`."""

    device: int
    host: int

    def fits(self, limit: "Memory") -> bool:
        return self.device <= limit.device and self.host <= limit.host


@dataclass(frozen=True)
class Limits:
    """What the user has set."""

    device: int | None = None
    host: int | None = None


def _items(given: MaxMemory) -> list[tuple[Any, object]]:
    if isinstance(given, Mapping):
        return list(given.items())
    if given is None or not isinstance(given, Sequence):
        return [] if given is None else [("device", given)]
    texts = [given] if isinstance(given, str) else given
    items = [item.replace("=", ":") for text in texts for item in str(text).split(",")]
    return [(item.rpartition(":")[0] or "device", item.rpartition(":")[2]) for item in items]


def read_limits(given: MaxMemory, device: torch.device) -> Limits:
    """A bare size is for whichever computes. One for a GPU that is not in use is passed over."""
    limits: dict[str, int] = {}
    for key, size in _items(given):
        name, count = str(key).strip().lower(), parse_bytes(size, "--max-memory")
        if name in _HOST_NAMES or (name == "device" and device.type == "cpu"):
            place = "host"
        elif name == "device" or (gpu := _GPU_NAME.fullmatch(name)):
            is_used = name == "device" or (gpu and gpu[1] in (None, str(device.index)))
            place = "device" if device.type == "cuda" and is_used else ""
        elif name == "disk":
            place = ""
        else:
            raise SettingsError(f"--max-memory names {key!r}. Use gpu=SIZE and cpu=SIZE.")
        if place:
            limits[place] = min(count, limits.get(place, count))
    return Limits(**limits)


def in_use(device: torch.device) -> Memory:
    on_device = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return Memory(on_device, psutil.Process().memory_info().rss)


def _peak_resident() -> int:
    # Linux carries `ru_maxrss` over from the parent process.
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) << 10
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_so_far(device: torch.device) -> Memory:
    on_device = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
    return Memory(on_device, _peak_resident())


def _allocator_cap(device: torch.device) -> int:
    total = torch.cuda.get_device_properties(device).total_memory
    return int(torch.cuda.get_per_process_memory_fraction(device) * total)


@dataclass(frozen=True)
class Budget:
    """A run is planned to fit `planned`, and refused only if it cannot fit `allowed`."""

    planned: Memory
    allowed: Memory
    limits: Limits

    @classmethod
    def of(
        cls, limits: Limits, device: torch.device, host_share: int | None = None, on_device: int = 1
    ) -> "Budget":
        """One of several ranks has a `host_share` of the bytes, and is one of those `on_device`."""
        host_room = free_host_memory() if host_share is None else host_share
        free = Memory(0, in_use(device).host + host_room)
        if device.type == "cuda":
            own = torch.cuda.memory_reserved(device)
            room = own + torch.cuda.mem_get_info(device)[0] // on_device
            free = Memory(min(room, _allocator_cap(device)), free.host)
        allowed = Memory(
            free.device if limits.device is None else limits.device,
            free.host if limits.host is None else limits.host,
        )
        planned = Memory(min(allowed.device, free.device), min(allowed.host, free.host))
        return cls(planned, allowed, limits)


@contextlib.contextmanager
def without_fragments(device: torch.device) -> Iterator[None]:
    """Fixed segments strand a tenth of a full GPU. A user's own allocator settings are kept."""
    is_chosen = any(os.environ.get(f"PYTORCH_{api}ALLOC_CONF") for api in ("", "CUDA_", "HIP_"))
    if device.type != "cuda" or is_chosen or sys.platform != "linux":
        yield
        return
    torch.cuda.empty_cache()
    set_allocator_settings("expandable_segments:True")
    try:
        yield
    finally:
        torch.cuda.empty_cache()
        set_allocator_settings("expandable_segments:False")


@contextlib.contextmanager
def capped(device: torch.device, limit: int | None) -> Iterator[None]:
    """Keep PyTorch's allocator, with all that it caches, within `limit` bytes of a GPU."""
    if limit is None or device.type != "cuda" or limit >= _allocator_cap(device):
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(limit / total, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def host_share(world: World) -> int:
    """This rank's bytes. A control group's are divided only among the ranks that are in it."""
    own = free_by_pool()
    ranks_in = Counter(pool for pools in world.gather(list(own)) for pool in pools)
    return min(free // ranks_in[pool] for pool, free in own.items())


def ranks_on_device(world: World, device: torch.device) -> int:
    """Slurm shows each task its own GPU as `cuda:0`, so the index tells nothing."""
    own = machine_id(), gpu_id(device)
    return world.gather(own).count(own)
