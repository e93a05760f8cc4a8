"""Embeddings whose table stays packed."""

import functools
from typing import Any

from torch import Tensor, nn

from saliq.layers.expanding import ExpandingModule


class PackedEmbedding(ExpandingModule, nn.Embedding):  # type: ignore[override]
    """Expands only the rows that it looks up."""

    def forward(self, input: Tensor) -> Tensor:
        rows = self._outputs(input.flatten().to(self.packed[0].device)).dequantize()
        return rows.to(self._dtype).view(*input.shape, self.in_features)


@functools.cache
def _packed_class(kind: type) -> Any:
    """A model's own class goes first, since it may scale what `super().forward` looks up."""
    bases = (PackedEmbedding,) if kind is nn.Embedding else (kind, PackedEmbedding)
    return type(f"Packed{kind.__name__}", bases, {"float_class": kind})


def emptied(module: nn.Embedding) -> PackedEmbedding:
    """`module` itself, without its table and ready to `hold` a packed one."""
    packed: Any = module
    dtype = module.weight.dtype
    del packed.weight
    packed.__class__ = _packed_class(packed.__class__)
    packed.start_empty(module.embedding_dim, module.num_embeddings, dtype)
    return packed
