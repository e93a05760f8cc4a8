"""The linear layer for llama.cpp's block types, which holds a file's bytes as they are."""

from dataclasses import replace

import torch
from torch import Tensor

from saliq.layers.expanding import ExpandingLinear
from saliq.layers.linear import Store
from saliq.schemes.weight import QuantizedWeight


class BlockLinear(ExpandingLinear):
    """Its weight is a `BlockWeight`."""

    def hold(
        self, weight: QuantizedWeight, device: torch.device, store: Store | None = None
    ) -> None:
        blocks = weight.codes.to(device).contiguous()
        self._form = weight.mapped(lambda tensor: torch.empty(0))
        self._device, self.offloaded = blocks.device, store is not None
        self.packed = tuple(store([blocks]) if store else [blocks])
        self._list_as_buffers(self.packed)

    def _outputs(self, rows: slice | Tensor, fetched: bool = True) -> QuantizedWeight:
        blocks: Tensor = self.packed[0][rows]
        blocks = blocks.to(self._device) if fetched else blocks
        return replace(self._form, codes=blocks, steps=blocks[:, :0], zeros=blocks[:, :0])

    def restore(self, fetched: bool = True) -> QuantizedWeight:
        return self._outputs(slice(None), fetched)
