"""Whether models fit in the memory that is free, and where one goes if it does not."""

import torch

from saliq.core.host_memory import free_host_memory
from saliq.runtime.loading import SavedModel
from saliq.runtime.placement import Placement

_SHARE_OF_WEIGHTS = 0.7  # Activations and logits need the rest.


def _usable_bytes(device: torch.device) -> int:
    is_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if is_gpu else free_host_memory()
    return int(free * _SHARE_OF_WEIGHTS)


def _size(model: SavedModel, dtype: torch.dtype) -> int:
    packed = model.packed.packed_keys if model.packed else ()
    return sum(
        info.bytes if key in packed else info.count * dtype.itemsize
        for key, info in model.checkpoint.tensors.items()
    )


def fit_together(models: tuple[SavedModel, ...], dtype: torch.dtype, device: torch.device) -> bool:
    return sum(_size(model, dtype) for model in models) <= _usable_bytes(device)


def place_for(
    model: SavedModel, dtype: torch.dtype, device: torch.device, share: float = 1.0
) -> torch.device | Placement:
    """`device`, or for a model larger than `share` of that memory, also the host and the disk."""
    if _size(model, dtype) <= (limit := int(_usable_bytes(device) * share)):
        return device
    if device.type == "cpu":
        return Placement("sequential", {"cpu": limit})
    index = torch.cuda.current_device() if device.index is None else device.index
    return Placement(
        "sequential", {index: limit, "cpu": int(_usable_bytes(torch.device("cpu")) * share)}
    )
