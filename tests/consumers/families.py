"""Tiny models of the families that people serve, in sizes that vLLM has kernels for."""

import torch
from conversion.samples import edit_tensors
from runtime.checkpoints import edit_json, read_tensors
from tiny import save_tiny, tiny_model
from tiny_vlm import save_tiny_vlm

SIZES = {"hidden_size": 128, "intermediate_size": 256}
_HEADS = {"head_dim": 32}
# Every token takes every expert, since rounding would tip a choice between two.
_ALL = {"num_experts_per_tok": 4}
_EXPERTS = _ALL | {"moe_intermediate_size": 128}
_LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 2.0,
        "original_max_position_embeddings": 256,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_ROUTED |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "shared_expert_intermediate_size": 128,
    "initializer_range": 0.04,  # Its recurrence magnifies rounding.
}
# vLLM weights the inputs of one expert a token only. The first block has an ordinary MLP.
_BATCHED = {"num_experts_per_tok": 1, "num_local_experts": 2, "interleave_moe_layer_step": 2}
_BATCHED |= {"intermediate_size_mlp": 256}
SETTINGS = {
    "llama": {},
    "qwen3": _HEADS,
    "qwen3_moe": _HEADS | _EXPERTS | {"num_experts": 4},
    "mixtral": _ALL | {"num_local_experts": 4},
    "gemma3_text": _HEADS | {"layer_types": ["sliding_attention", "full_attention"]},
    "deepseek_v3": _LATENT | _EXPERTS | _ROUTED,
    "glm4_moe": _HEADS | _EXPERTS | _ROUTED,
    "qwen3_next": _HEADS | _EXPERTS | _HYBRID | {"num_experts": 4},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gpt_neox": {"num_key_value_heads": 4},
    "gpt2": {},
    "gpt_oss": _ALL | {"num_local_experts": 4, "head_dim": 64},
    "granitemoe": _ALL | {"num_local_experts": 4},
    "llama4_text": _HEADS | _BATCHED,
}


def save_family(folder, family, dtype=torch.bfloat16, **changes):
    if family == "qwen2_5_vl":
        return save_tiny_vlm(folder, family, width=2, dtype=dtype)
    model = tiny_model(family, dtype=dtype, **SIZES | SETTINGS[family] | changes)
    return save_tiny(folder, model=model)


def save_seeing(folder, family):
    """With a tower that can be packed, and with the names and settings of published checkpoints."""
    save_tiny_vlm(folder, family, width=4, dtype=torch.bfloat16)
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "rescale_factor": 1 / 255}
    edit_json(folder / "preprocessor_config.json", do_normalize=True, do_rescale=True, **pixels)
    tower = {key: t for key, t in read_tensors(folder).items() if key.startswith("vision_tower.")}
    renamed = {key.replace("tower.", "tower.vision_model."): t for key, t in tower.items()}
    return edit_tensors(folder, dict.fromkeys(tower) | renamed)


def add_draft_layer(folder, family):
    """For speculative decoding: under `mtp`, as Qwen stores it, or else one block past the last."""
    stored, last = read_tensors(folder), "model.layers.1."
    block = "mtp.layers.0." if family == "qwen3_next" else "model.layers.2."
    added = {key.replace(last, block): t for key, t in stored.items() if last in key}
    gain = stored["model.norm.weight"]
    joining = torch.eye(len(gain), dtype=gain.dtype).repeat(1, 2)
    if family == "qwen3_next":
        norms = ("mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden")
        added["mtp.fc.weight"] = joining
    else:
        norms = (f"{block}enorm", f"{block}hnorm", f"{block}shared_head.norm")
        added[f"{block}eh_proj.weight"] = joining
        added[f"{block}embed_tokens.weight"] = stored["model.embed_tokens.weight"]
        added[f"{block}shared_head.head.weight"] = stored["lm_head.weight"]
    random = torch.Generator().manual_seed(0)
    for norm in norms:
        factors = torch.randn(len(gain), generator=random).mul(0.3).exp()
        added[f"{norm}.weight"] = (gain * factors).to(gain.dtype)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return edit_tensors(folder, {key: tensor.clone() for key, tensor in added.items()})


def is_draft_key(key):
    return key.startswith(("mtp.", "model.layers.2."))
