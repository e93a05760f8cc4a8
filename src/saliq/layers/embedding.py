"""Embeddings whose table stays packed."""

import functools
from typing import Any

from torch import Tensor, nn

from saliq.layers.expanding import ExpandingModule


class PackedEmbedding(ExpandingModule, nn.Embedding):  # type: ignore[override]
    """Expands only the rows that it looks up."""

    float_class = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        rows = self._outputs(input.flatten().to(self.packed[0].device)).dequantize()
        return rows.to(self._dtype).view(*input.shape, self.in_features)

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that was made for a model's own cannot be found by its name."""
        return _blank, (self.float_class,), self.__getstate__()


@functools.cache
def _packed_class(kind: type) -> Any:
    """A model's own class goes first, since it may scale what `super().forward` looks up."""
    if kind is nn.Embedding:
        return PackedEmbedding
    return type(f"Packed{kind.__name__}", (kind, PackedEmbedding), {"float_class": kind})


def _blank(kind: type) -> PackedEmbedding:
    return object.__new__(_packed_class(kind))


def emptied(module: nn.Embedding) -> PackedEmbedding:
    """`module` itself, without its table and ready to `hold` a packed one."""
    packed: Any = module
    dtype = module.weight.dtype
    del packed.weight
    packed.__class__ = _packed_class(packed.__class__)
    packed.start_empty(module.embedding_dim, module.num_embeddings, dtype)
    return packed
