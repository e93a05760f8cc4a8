"""The arguments that spread a model over several devices and the disk."""

import contextlib
import copy
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from saliq.core.devices import resolve_device
from saliq.core.errors import ResourceError, SettingsError
from saliq.core.host_memory import free_host_memory
from saliq.hf import internals
from saliq.hf.pretrained import choose_devices
from saliq.runtime.offload import Offload, default_folder

DeviceMap = str | int | torch.device | Mapping[str, Any]
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_SHARE_OF_FREE = 0.9  # Activations need the rest.
_logger = logging.getLogger("saliq")


@dataclass(frozen=True)
class Placement:
    """transformers' arguments of the same names."""

    device_map: DeviceMap = "auto"
    max_memory: Mapping[int | str, int | str] | None = None
    offload_folder: str | os.PathLike[str] | None = None

    def main_device(self) -> torch.device:
        """Where offloaded layers run. Raises for a device that does not exist."""
        targets: Iterable[Any] = [self.device_map]
        if isinstance(self.device_map, Mapping):
            targets = self.device_map.values()
        elif self.device_map in _STRATEGIES:
            targets = self.limits() or range(torch.cuda.device_count())
        devices = [resolve_device(target) for target in targets if target != "disk"]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @contextlib.contextmanager
    def arguments(self) -> Iterator[dict[str, Any]]:
        """For `from_pretrained`. `Offload.materialize` leaves nothing in the folder in use."""
        if self.offload_folder is not None:
            _check_writable(Path(self.offload_folder).expanduser())
        with _scratch_folder(self.offload_folder) as folder:
            targets = {"": "disk"} if self.device_map == "disk" else copy.copy(self.device_map)
            limits = self.limits()
            if limits is None and self.device_map in _STRATEGIES:
                limits = _default_limits()
            yield {"device_map": targets, "max_memory": limits, "offload_folder": folder}

    def limits(self) -> dict[int | str, int] | None:
        if not self.max_memory:
            return None
        limits = {_device_key(key): _bytes(size) for key, size in self.max_memory.items()}
        present = range(torch.cuda.device_count())
        if absent := [key for key in limits if isinstance(key, int) and key not in present]:
            _warn_of_absent_gpu(absent[0])
        kept = {key: size for key, size in limits.items() if key not in absent}
        # accelerate takes a device that is not named to have no room at all.
        return kept if kept.keys() - {"disk"} else {"cpu": free_host_memory()}


def _default_limits() -> dict[int | str, int]:
    """Left to itself, transformers would take the machine's memory for a container's."""
    free = internals.free_memory_by_device()
    if "cpu" in free:
        free["cpu"] = free_host_memory()
    return {device: int(size * _SHARE_OF_FREE) for device, size in free.items()}


@cache
def _warn_of_absent_gpu(index: int) -> None:
    _logger.warning("max_memory names GPU %d, which this machine does not have.", index)


def _device_key(key: object) -> int | str:
    name = str(key).removeprefix("cuda:")
    if not name.isdecimal() and name not in ("cpu", "disk"):
        raise SettingsError(f"max_memory names the device {key!r}. Use a GPU's number, or 'cpu'.")
    return int(name) if name.isdecimal() else name


def _bytes(size: int | str) -> int:
    from accelerate.utils import convert_file_size_to_int

    try:
        return convert_file_size_to_int(size if isinstance(size, str) else int(size))
    except (TypeError, ValueError):
        raise SettingsError(f"max_memory gives {size!r}, which is no size like '10GiB'.") from None


def _check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ResourceError(
            f"Weights cannot be offloaded to {folder}: {nearest} is not a writable folder."
        )


@contextlib.contextmanager
def _scratch_folder(parent: str | os.PathLike[str] | None) -> Iterator[str]:
    """A folder that is only made if something is offloaded to it, as the cache may be read-only."""
    folder = Path(parent or default_folder()).expanduser() / f"saliq-{uuid.uuid4().hex}"
    try:
        yield str(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def spread(model: PreTrainedModel, placement: Placement) -> None:
    """Place a float model that is on the CPU."""
    from accelerate import dispatch_model

    with placement.arguments() as given:
        targets = choose_devices(model, given["device_map"], given["max_memory"])
        if targets == {"": "disk"}:  # accelerate would write nothing out for this.
            parts = (*model.named_children(), *model.named_parameters(recurse=False))
            targets = {name: "disk" for name, _ in parts}
        skipped = internals.arguments_left_in_place(model)
        dispatch_model(model, targets, offload_dir=given["offload_folder"], skip_keys=skipped)
        Offload(model).materialize()
