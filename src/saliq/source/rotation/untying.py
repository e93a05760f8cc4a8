"""Giving a model whose head is its embeddings a head of its own."""

from collections.abc import Iterable, Mapping

from torch import Tensor

from saliq.checkpoint.weights import View, Weights
from saliq.source.lora.adapter import with_text_setting
from saliq.source.model import Source


class _Repeated(View):
    def __init__(self, base: Weights, originals: Mapping[str, str]) -> None:
        """`originals` has, for each new key, the one whose tensor it repeats."""
        super().__init__(base)
        self._originals = originals
        self.tensors |= {key: base.tensors[original] for key, original in originals.items()}

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        names = list(names)
        tensors = self.base.read([name for name in names if name not in self._originals])
        for name in self._originals.keys() & names:
            # A copy, as a file cannot hold one tensor under two keys.
            tensors[name] = self.base.read([self._originals[name]])[self._originals[name]].clone()
        return tensors


def untied(source: Source) -> Source:
    """The same function. Shared blocks may be parted too; ties that no setting undoes are left."""
    if all(len(names) == 1 for names in source.ties.values()):
        return source
    borrowed = {
        name: origin.keys[0]
        for name, origin in source.origins.items()
        if origin.name != name and origin.name in source.ties.get(name, ())
    }
    config = with_text_setting(source.stored_config, "tie_word_embeddings", False)
    return source.reopened(config, _Repeated(source.checkpoint, borrowed))
