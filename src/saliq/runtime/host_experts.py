"""Which experts stay in the host's memory, when a mixture does not fit its GPU.

A token reads only the experts that it chooses, so these cost the least there.
"""

import logging
from collections.abc import Mapping

import torch
from torch import nn

from saliq.core.errors import ResourceError
from saliq.core.files import format_bytes
from saliq.core.host_memory import free_host_memory
from saliq.kernels.cuda.host_memory import pinned_bytes
from saliq.layers.experts import PackedExperts
from saliq.layers.linear import PackedLinear

# For the KV cache and for activations: the least that will do, and what is left by choice.
_LEAST_ROOM, _GOOD_ROOM = 1 << 29, 2 << 30

_logger = logging.getLogger("saliq")


def experts_for_host(model: nn.Module, sizes: Mapping[str, int], device: torch.device) -> list[str]:
    """Names of whole modules of experts. `sizes` are the bytes of the packed layers, by name."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    room = free - sum(sizes.values()) - sum(one.nbytes for one in model.parameters())
    if room >= _LEAST_ROOM:
        return []
    chosen, moved, pinned = [], 0, 0
    for name, module in model.named_modules():
        if room + moved >= min(_GOOD_ROOM, free // 3):
            break
        if isinstance(module, PackedExperts):
            layers = {key: one for key, one in module.named_modules(prefix=name) if key in sizes}
            if all(type(one) is PackedLinear for one in layers.values()):
                size = sum(sizes[key] for key in layers)
                chosen.append(name)
                # Gate and up are one stack, and down is another.
                moved, pinned = moved + size, pinned + 3 * pinned_bytes(size // 3)
    if not chosen:
        return []
    if pinned > (available := free_host_memory()):
        raise ResourceError(
            f"The model does not fit the GPU's {format_bytes(free)}. Its other experts need "
            f"{format_bytes(pinned)} of the host's memory, where {format_bytes(available)} is free."
        )
    _logger.warning(
        "The model does not fit the GPU, so %s of its experts stay in the host's memory.",
        format_bytes(moved),
    )
    return chosen
