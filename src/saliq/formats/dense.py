"""Ordinary float weights, with the values that the codes stand for."""

from saliq.formats.format import Format, InVllm
from saliq.schemes.base import Scheme


class Dense(Format):
    name = "dense"
    is_float = True
    has_group_sizes = has_group_index = packs_embeddings = True
    vllm = InVllm(loads=True)
    unchecked_note = "The weights are plain floats, so they should load wherever the original does."

    def holds(self, scheme: Scheme) -> bool:
        return True
