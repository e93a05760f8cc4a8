"""Tiny models of every family that GGUF is written for, with the settings that tell them apart."""

import json

import torch
import transformers
from runs import quantize
from tiny import save_tiny, tiny_model, tiny_tokenizer

WIDE = {"hidden_size": 256, "intermediate_size": 256}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0, 3.0],
    "long_factor": [1.0, 2.5, 4.0, 9.0],
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
_GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
_STRETCHED_GLOBALLY = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "dtype": torch.half}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "stretched": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"head_dim": 32, "dtype": torch.bfloat16}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {}),
    "qwen2_moe": ("qwen2_moe", _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "qwen3, yarn": ("qwen3", {"head_dim": 32, "rope_parameters": _YARN}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _STRETCHED_GLOBALLY},
    ),
    "phi3": ("phi3", {}),
    "phi4-mini": (
        "phi3",
        {"original_max_position_embeddings": 128, "rope_parameters": _LONG_ROPE},
    ),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 4, "tie_word_embeddings": True}),
    "olmo": ("olmo", {"clip_qkv": 1.0}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "sliding_window": 16}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4}),
    "glm4": ("glm4", {"head_dim": 16}),
    "glm4_moe": (
        "glm4_moe",
        {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"head_dim": 16, "routed_scaling_factor": 2.5, "use_qk_norm": True},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "starcoder2": ("starcoder2", {}),
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "cohere2": ("cohere2", {"num_hidden_layers": 4, "sliding_window": 16, "logit_scale": 0.5}),
}


def save_model(folder, name, **more):
    family, settings = MODELS[name]
    return save_tiny(folder, family, **{"initializer_range": 0.15} | settings | more)


def quantize_mix(source, out, mix="q4_k_m", **options):
    """Returns the report, and the file."""
    report = quantize(source, out, scheme=mix, group_size=None, **options)
    return report, next(out.glob("model-*.gguf"))


SIDE = 32  # of a picture
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": SIDE,
    "patch_size": 4,
    "initializer_range": 0.2,
}
PICTURE_TOKENS = {
    "gemma3": ["<image>", "<start_of_image>", "<end_of_image>"],
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "\n\n"],
}


def save_viewer(folder, family):
    """A picture becomes 16 tokens."""
    if family == "gemma3":
        sizes = {"sliding_window": 64, "num_hidden_layers": 6}
        config = transformers.Gemma3Config(
            text_config=tiny_model("gemma3_text", **_GEMMA | sizes).config,
            vision_config=_TOWER | {"vision_use_head": False},
            mm_tokens_per_image=16,
            image_token_index=257,
        )
    else:
        config = transformers.Idefics3Config(
            text_config=tiny_model().config,
            vision_config=_TOWER,
            image_token_id=257,
            pad_token_id=0,
        )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or "projection" in name:
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(PICTURE_TOKENS[family], special_tokens=True)
    tokenizer.save_pretrained(folder)
    pictures = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"longest_edge": SIDE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(pictures))
    return folder
