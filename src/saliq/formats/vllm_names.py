"""What vLLM makes of stored layers: which it joins, and which it cannot take packed."""

import re
from collections.abc import Iterable

# They run these as one layer each.
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("w1", "w3"), "w13"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    **dict.fromkeys(("in_proj_b", "in_proj_a"), "in_proj_ba"),
}
# The ends of the names of linears that vLLM builds in float, whatever a checkpoint declares.
_ALWAYS_FLOAT = (
    *("indexer.wk", "weights_proj", "input_mix_weight_down", "input_mix_weight_up"),
    *("compressor.kv_proj", "compressor.gate_proj", "compressor.wkv", "compressor.wgate"),
)
# BLOOM's loader rearranges the weight.
_FLOAT_BY_TYPE = {"bloom": ("query_key_value",)}
# The model types of which it loads no layout that packs most weights.
UNPACKABLE_TYPES = ("aria", "falcon_mamba", "jamba", "mamba", "zamba2")
# It reorders the rows of q and k as it loads these model types.
REORDERING_TYPES = ("llama4", "llama4_text")
# The model types whose embeddings it can take packed. It builds those of others in float.
EMBEDDING_PACKING_TYPES = (
    *("llama", "mistral", "phi3", "granite", "olmoe", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("gemma3", "gemma3_text", "deepseek_v2", "deepseek_v3", "qwen2_vl", "qwen2_5_vl"),
)
_EMBEDDINGS = ("embed_tokens", "embed_in", "wte", "word_embeddings", "tok_embeddings")
# Those whose vision tower it is known to take packed.
TOWER_PACKING_TYPES = ("llava", "qwen2_5_vl", "idefics3")
# It builds the MLPs of some vision towers in float, unless their sizes are multiples of this.
TOWER_TILE = 64
# Experts whose hidden size is a multiple of this take its Marlin kernel.
EXPERT_TILE = 128
_LANGUAGE_PART = "model.language_model."
_EXPERTS = re.compile(r"(.*\.experts)(?:\.\d+\.\w+)?")


def leaf(layer: str) -> str:
    return layer.rpartition(".")[2]


def is_embeddings(layer: str) -> bool:
    return leaf(layer) in _EMBEDDINGS


def is_in_block(layer: str) -> bool:
    return any(part.isdigit() for part in layer.split("."))


def experts_of(layer: str) -> str | None:
    """The module of experts that `layer` is, or is a projection in."""
    found = _EXPERTS.fullmatch(layer)
    return found[1] if found else None


def as_run(layer: str) -> str:
    """The module that a stored layer becomes part of."""
    last = leaf(layer)
    return experts_of(layer) or layer.removesuffix(last) + _FUSED.get(last, last)


def must_be_float(model_type: object, layer: str) -> bool:
    ends = (*_ALWAYS_FLOAT, *_FLOAT_BY_TYPE.get(str(model_type), ()))
    return f".{layer}".endswith(tuple(f".{end}" for end in ends))


def marlin_misreads(hidden: int, intermediate: int, group_size: int) -> bool:
    """It orders the steps of gate and up by whether the inputs of *down* are one group."""
    return hidden % EXPERT_TILE == 0 and (hidden == group_size) != (intermediate == group_size)


def as_prefixed(layer: str) -> str:
    """vLLM puts a multimodal model's parts the other way round than transformers."""
    return layer.replace(_LANGUAGE_PART, "language_model.model.", 1)


def head_as_run(head: str, others: Iterable[str]) -> str:
    """The name by which it looks for a head's scheme. `others` are modules of the same model."""
    is_multimodal = any(name.startswith(_LANGUAGE_PART) for name in others)
    return f"language_model.{head}" if is_multimodal and "." not in head else head
