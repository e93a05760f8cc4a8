"""Attention whose cache holds latents, as DeepSeek's does.

The model would expand every cached latent to each head's key and value. Here that expansion is
applied to the query and to the result instead, which comes to the same (DeepSeek-AI, 2024).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from saliq.engine.cache.layout import KVLayout
from saliq.engine.runners.fused.checks import UnsuitedError


def has_latents(model: nn.Module) -> bool:
    return any(hasattr(module, "expand_kv") for module in model.modules())


def keep_latents(fused_model: nn.Module, layout: KVLayout) -> None:
    """Have its attention modules hand on what they cache, as their keys and values."""
    if not any(heads.latent_dim for heads in layout.layers.values()):
        return
    for module in filter(lambda one: hasattr(one, "expand_kv"), fused_model.modules()):
        linear: Any = module.kv_b_proj
        if linear.bias is not None:
            raise UnsuitedError("it expands its latents with a bias")
        # A packed layer's weight has values only once it is computed with.
        weight = linear.weight.detach() if type(linear) is nn.Linear else linear.weight.clone()
        vars(module).update(expand_kv=lambda *both: both, expansion=weight)


def attend_to_latents(
    module: Any, query: Tensor, latent: Tensor, turned: Tensor, attend: Callable[[Tensor], Tensor]
) -> Tensor:
    """Each is `[sequences, heads, tokens, width]`, and the result has tokens before heads."""
    heads, plain = query.shape[1], query.shape[3] - turned.shape[3]
    to_keys, to_values = module.expansion.unflatten(0, (heads, -1)).tensor_split([plain], dim=1)
    absorbed = torch.einsum("shtn,hnr->sthr", query[..., :plain], to_keys)
    queries = torch.cat([absorbed, query[..., plain:].transpose(1, 2)], dim=3)
    key = torch.cat([latent, turned], dim=3).transpose(1, 2)
    attended = attend(torch.cat([queries, key, key], dim=2).flatten(2))
    return torch.einsum("sthr,hvr->sthv", attended.unflatten(2, (heads, -1)), to_values)
