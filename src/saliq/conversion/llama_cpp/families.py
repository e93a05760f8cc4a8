"""The kinds of model that llama.cpp and transformers both have, and how the two describe each.

llama.cpp has a graph written out for each architecture, so this is its table, and not ours. It is
read both ways: to write a file's header, and to make a config from one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

WINDOW_KEY = "attention.sliding_window"
_SIZES = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
}
_RMS = _SIZES | {"rms_norm_eps": "attention.layer_norm_rms_epsilon"}
_LAYER_NORM_KEY = "attention.layer_norm_epsilon"
_WINDOW = {"sliding_window": WINDOW_KEY}
_CHOSEN = {"num_experts_per_tok": "expert_used_count"}
_MIXTRAL = _CHOSEN | {"num_local_experts": "expert_count"}
_QWEN_EXPERTS = _CHOSEN | {
    "num_experts": "expert_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_GRANITE = _RMS | {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_FINAL_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
_COHERE = _SIZES | {"layer_norm_eps": _LAYER_NORM_KEY, "logit_scale": "logit_scale"}

_SILU = {"hidden_act": "silu"}
_UNBIASED = _SILU | {"attention_bias": False}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_TIED = {"tie_word_embeddings": True}
_GEMMA = {"attention_bias": False, "use_bidirectional_attention": (False, None)}
_GEMMA_2 = _GEMMA | {"hidden_activation": "gelu_pytorch_tanh"}


@dataclass(frozen=True)
class Family:
    architecture: str
    keys: Mapping[str, str]  # GGUF's, by the config's attributes
    # What llama.cpp takes for granted. Of a tuple, any value will do.
    fixed: Mapping[str, Any] = field(default_factory=_SILU.copy)
    constants: Mapping[str, Any] = field(default_factory=dict)  # by GGUF's keys
    # Its rotation pairs neighbouring channels, where transformers' pairs a head's halves.
    interleaves: bool = False
    norms_add_one: bool = False
    period: int = 0  # Every so-manieth block sees past the window. With 0, it has no window.
    # With so many blocks, queries are scaled by the stream's width over the heads.
    wide_queries_at: int = 0
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")


_LLAMA = Family("llama", _RMS, interleaves=True, rope_types=("default", "linear", "yarn", "llama3"))
_UNSCALED = ("default",)
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": replace(_LLAMA, keys=_RMS | _MIXTRAL),
    "qwen2": Family("qwen2", _RMS),
    "qwen2_moe": Family(
        "qwen2moe",
        _RMS
        | _QWEN_EXPERTS
        | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"},
        _SILU | _ALL_SPARSE | {"norm_topk_prob": False},
    ),
    "qwen3": Family("qwen3", _RMS, _UNBIASED),
    "qwen3_moe": Family(
        "qwen3moe", _RMS | _QWEN_EXPERTS, _UNBIASED | _ALL_SPARSE | {"norm_topk_prob": True}
    ),
    "gemma": Family(
        "gemma",
        _RMS,
        _GEMMA | _TIED | {"hidden_act": ("gelu_pytorch_tanh", "gelu")},
        norms_add_one=True,
        rope_types=_UNSCALED,
    ),
    "gemma2": Family(
        "gemma2",
        _RMS | _WINDOW | _FINAL_CAP | {"attn_logit_softcapping": "attn_logit_softcapping"},
        _GEMMA_2 | _TIED,
        norms_add_one=True,
        period=2,
        wide_queries_at=46,
        rope_types=_UNSCALED,
    ),
    "gemma3_text": Family(
        "gemma3",
        _RMS | _WINDOW | _FINAL_CAP,
        _GEMMA_2 | {"attn_logit_softcapping": None},
        norms_add_one=True,
        period=6,
        wide_queries_at=62,
    ),
    "phi3": Family("phi3", _RMS, constants={WINDOW_KEY: 0}, rope_types=("default", "longrope")),
    "granite": Family("granite", _GRANITE, interleaves=True),
    "granitemoe": Family("granitemoe", _GRANITE | _MIXTRAL, interleaves=True),
    "olmo": Family(
        "olmo",
        _SIZES | {"clip_qkv": "attention.clamp_kqv"},
        _UNBIASED,
        constants={_LAYER_NORM_KEY: 1e-5},
        interleaves=True,
    ),
    "olmo2": Family("olmo2", _RMS, _UNBIASED),
    "olmo3": Family("olmo2", _RMS | _WINDOW, _UNBIASED, period=4),
    "olmoe": Family(
        "olmoe",
        _RMS | _CHOSEN | {"num_experts": "expert_count"},
        _UNBIASED | {"clip_qkv": None, "norm_topk_prob": False, "tie_word_embeddings": False},
    ),
    "glm4": Family("glm4", _RMS),
    "glm4_moe": Family(
        "glm4moe",
        _RMS
        | _CHOSEN
        | {
            "n_routed_experts": "expert_count",
            "moe_intermediate_size": "expert_feed_forward_length",
            "n_shared_experts": "expert_shared_count",
            "first_k_dense_replace": "leading_dense_block_count",
            "routed_scaling_factor": "expert_weights_scale",
            "norm_topk_prob": "expert_weights_norm",
        },
        _SILU | {"n_group": 1},
        constants={"expert_gating_func": 2},  # sigmoid
    ),
    "smollm3": Family("smollm3", _RMS, _UNBIASED | {"no_rope_layer_interval": 4}, interleaves=True),
    "starcoder2": Family(
        "starcoder2",
        _SIZES | {"norm_epsilon": _LAYER_NORM_KEY},
        {"hidden_act": "gelu_pytorch_tanh", "use_bias": True},
    ),
    "cohere": Family(
        "command-r", _COHERE, _UNBIASED | _TIED | {"use_qk_norm": False}, rope_types=_UNSCALED
    ),
    "cohere2": Family(
        "cohere2", _COHERE | _WINDOW, _UNBIASED | _TIED, period=4, rope_types=_UNSCALED
    ),
}
# Those that see, each with llama.cpp's name for its projector. Their towers are SigLIP's.
PROJECTORS = {"idefics3": "idefics3", "smolvlm": "idefics3", "gemma3": "gemma3"}


def layer_types(family: Family, blocks: int) -> list[str]:
    return [
        "sliding_attention" if (index + 1) % family.period else "full_attention"
        for index in range(blocks)
    ]


def query_scalar(family: Family, blocks: int, hidden: int, heads: int, head_size: int) -> int:
    return hidden // heads if blocks == family.wide_queries_at else head_size
