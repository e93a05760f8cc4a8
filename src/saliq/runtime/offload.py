"""Weights that wait off the device which computes with them.

accelerate carries activations between devices, and parks an offloaded weight on the meta device.
Here such a weight is always a real tensor, in memory or mapping a file.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from saliq.core.errors import ResourceError
from saliq.core.native import cache_folder
from saliq.hf.internals import dispatch_hooks
from saliq.layers.linear import Store

_ALIGNMENT = 256


def default_folder() -> Path:
    # Not the temporary folder, which is often in memory.
    return cache_folder() / "offload"


def _copied(device: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.to(device, copy=True) for tensor in tensors]


_IN_MEMORY = partial(_copied, "cpu")


def _mapped(file: IO[bytes], size: int) -> Tensor:
    # Windows does not open a temporary file twice. Elsewhere, numpy would use up descriptors.
    if os.name == "nt":
        return torch.from_numpy(numpy.memmap(file, numpy.uint8, "c", shape=size))
    return torch.from_file(file.name, shared=False, size=size, dtype=torch.uint8)


def _on_disk(folder: Path, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies that map a file with no name, which the system deletes when they are dropped."""
    sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
    *starts, total = accumulate(sizes, initial=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix="saliq-") as file:
            for start, tensor in zip(starts, tensors, strict=True):
                file.seek(start)
                file.write(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
            file.truncate(total)
            file.flush()
            mapped = _mapped(file, total)
    except OSError as error:
        raise ResourceError(
            f"Weights cannot be offloaded to {folder}: {error.strerror}."
        ) from error
    return [
        mapped[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for start, tensor in zip(starts, tensors, strict=True)
    ]


def _offloading_hooks(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    for name, module in model.named_modules():
        for hook in dispatch_hooks(module):
            if getattr(hook, "offload", False):
                yield name, module, hook


def _take_back(hook: Any, module: nn.Module, *_: Any) -> None:
    module._parameters.update(hook.weights_map)


class Offload:
    """What a loaded model's `hf_device_map` leaves off the devices that compute."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._targets = dict(getattr(model, "hf_device_map", None) or {})
        self._hooks = list(_offloading_hooks(model))
        loaders = [hook.weights_map.dataset for _, _, hook in self._hooks]
        self._folder = Path((loaders and loaders[0].save_folder) or default_folder())
        self._has_gpu = any(str(target) not in ("cpu", "disk") for target in self._targets.values())

    def store(self, name: str) -> Store | None:
        """Where the tensors of the module `name` wait, unless it is on their device."""
        while name and name not in self._targets:
            name = name.rpartition(".")[0]
        target = str(self._targets.get(name))
        if target == "disk":
            return partial(_on_disk, self._folder)
        return _IN_MEMORY if target == "cpu" and self._has_gpu else None

    def materialize(self) -> None:
        """Put a real tensor wherever accelerate has left one on the meta device."""
        made: dict[Tensor, nn.Parameter] = {}  # Tensors hash by identity, so ties survive.
        for name, module, hook in self._hooks:
            held = dict(module.named_parameters(recurse=False, remove_duplicate=False))
            # Norms and biases are too small to be worth fetching at every call.
            is_small = all(parameter.ndim < 2 for parameter in held.values())
            store = partial(_copied, hook.execution_device) if is_small else self.store(name)
            for leaf, old in held.items():
                if old not in made:
                    [value] = (store or _IN_MEMORY)([hook.weights_map[leaf]])
                    made[old] = nn.Parameter(value, old.requires_grad)
                module._parameters[leaf] = held[leaf] = made[old]
            for leaf, buffer in list(module.named_buffers(recurse=False)):
                if buffer.is_meta:
                    [module._buffers[leaf]] = _copied(
                        hook.execution_device, [hook.weights_map[leaf]]
                    )
            hook.offload, hook.offload_buffers = self._has_gpu and not is_small, False
            hook.weights_map = held
            if hook.offload:
                module.register_forward_hook(partial(_take_back, hook), always_call=True)
