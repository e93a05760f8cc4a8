"""Editing saved models, and reading them as the pipeline does."""

import json

import torch
from tiny import tiny_model

from saliq.hf.skeleton import lent

IDS = torch.arange(3, 60)[None] * 7 % 250
_QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
_MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": _QWEN,
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 160},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
}


def any_tiny(family="llama", **overrides):
    """`tiny_model`, with few experts if the family has any."""
    return tiny_model(family, **_MIXTURES.get(family, {}) | overrides)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def float_logits(source):
    with lent(source.model, source.read_float32(source.origins, torch.device("cpu"))):
        return source.model(input_ids=IDS, use_cache=False).logits
