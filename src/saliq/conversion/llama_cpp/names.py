"""Where a model's tensors are in a GGUF file, and how they differ there."""

import re
from typing import Any

import gguf
from torch import Tensor

from saliq.conversion.llama_cpp.description import family_of, head_size

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
# To the spellings that the gguf library knows.
_RESPELLED = {
    r"^model\.(language_model|text_model)\.": "model.",
    r"^model\.vision_tower\.(vision_model\.)?": "model.vision_model.",
    r"^model\.multi_modal_projector\.": "multi_modal_projector.",
    r"\.block_sparse_moe\.(router(\.layer)?|gate)\.": ".mlp.gate.",
    r"\.block_sparse_moe\.experts\.": ".mlp.experts.",
    r"_(weight|bias)$": r".\1",
}
_POOLING_HEAD = "model.vision_model.head."  # SigLIP's, which no language model reads


def _respelled(name: str) -> str:
    for pattern, replacement in _RESPELLED.items():
        name = re.sub(pattern, replacement, name)
    return name


def is_of_the_tower(gguf_name: str) -> bool:
    """Those go in a file of their own."""
    return gguf_name.startswith(("v.", "mm."))


def is_router(gguf_name: str) -> bool:
    return "ffn_gate_inp" in gguf_name


class TensorNames:
    def __init__(self, config: Any) -> None:
        text, self._family = config.get_text_config(), family_of(config)
        self._head_size = head_size(text)
        architectures = {name: own for own, name in gguf.MODEL_ARCH_NAMES.items()}
        depths = {architectures[self._family.architecture]: text.num_hidden_layers}
        if text is not config:
            depths[gguf.MODEL_ARCH.MMPROJ] = config.vision_config.num_hidden_layers
        self._maps = [gguf.get_tensor_name_map(*pair) for pair in depths.items()]

    def of(self, name: str) -> str | None:
        """`name` is the running model's, or `<experts>.<role>.weight`."""
        found = (own.get_name(_respelled(name), (".weight", ".bias")) for own in self._maps)
        return next(filter(None, found), None)

    def is_unused(self, name: str) -> bool:
        return _respelled(name).startswith(_POOLING_HEAD)

    def _adds_one(self, gguf_name: str) -> bool:
        is_norm = gguf_name.endswith("norm.weight") and not gguf_name.startswith("v.")
        return self._family.norms_add_one and is_norm

    def _reordered(self, gguf_name: str, rows: Tensor, within_head: tuple[int, int]) -> Tensor:
        is_turned = re.match(r"blk\.\d+\.attn_[qk]\.", gguf_name)
        if not (self._family.interleaves and is_turned):
            return rows
        return rows.unflatten(0, (-1, *within_head)).transpose(1, 2).flatten(0, 2)

    def as_in_file(self, gguf_name: str, rows: Tensor) -> Tensor:
        """`rows` are floats, or the bytes of blocks."""
        if self._adds_one(gguf_name):
            return rows.float() + 1
        return self._reordered(gguf_name, rows, (2, self._head_size // 2))

    def as_in_model(self, gguf_name: str, rows: Tensor) -> Tensor:
        if self._adds_one(gguf_name):
            return rows - 1
        return self._reordered(gguf_name, rows, (self._head_size // 2, 2))
