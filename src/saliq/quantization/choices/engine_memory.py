"""What an engine needs beside a model's weights: a KV cache, and a reserve of its own.

The reserves are worked out from each engine's defaults, and have not been measured.
"""

from dataclasses import dataclass
from typing import Any

from saliq.hf.config import kinds_of_heads
from saliq.quantization.memory.gradient_footprint import USUAL_EXPERTS_PER_TOKEN, count_in

_GIB = 1 << 30
_ATTENDING = ("full_attention", "attention", "hybrid", "deepseek_sparse_attention")
_WINDOWED = ("sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class EngineMemory:
    share: float  # of the memory, that it takes by default
    fixed: int  # CUDA's context, graphs and workspaces
    pass_tokens: int | None  # that it reads at once. Without a limit, the whole context.
    logit_rows: int  # of float32, at once, with the sampler's copies
    keeps_latents: bool = True  # as DeepSeek's attention has them, and not whole keys and values


ENGINES = {
    "vllm": EngineMemory(0.92, _GIB, 2048, 256 * 6),
    "transformers": EngineMemory(1, _GIB * 3 // 4, None, 4, keeps_latents=False),
    "llama.cpp": EngineMemory(1, _GIB, 512, 512),
    "mlx": EngineMemory(2 / 3, _GIB // 4, 2048, 4),  # macOS gives its GPU about that much.
    "saliq": EngineMemory(1, _GIB, 2048, 256),
}
_VLLM_ON_A_LARGE_GPU = EngineMemory(0.92, 2 * _GIB, 8192, 1024 * 6)
_LARGE_GPU = 70 * _GIB


def cache_bytes(config: Any, context: int, engine: str, is_fp8: bool) -> int:
    """For one sequence of `context` tokens."""
    text, heads = config.get_text_config(), kinds_of_heads(config)
    if not heads:
        return 0
    width = max(2 * h.keys * (h.width or text.hidden_size // h.queries) for h in heads)
    if rank := count_in(text, "kv_lora_rank", 0):
        turned = count_in(text, "qk_rope_head_dim", 0)
        whole = count_in(text, "qk_nope_head_dim", 0) + turned + count_in(text, "v_head_dim", 0)
        width = rank + turned if ENGINES[engine].keeps_latents else heads[0].queries * whole
    # A window's cache also holds the tokens that are being read.
    window = count_in(text, "sliding_window", 0) or count_in(text, "attention_chunk_size", context)
    in_window = min(context, window + (ENGINES[engine].pass_tokens or context))
    kinds = getattr(text, "layer_types", None) or [_ATTENDING[0]] * text.num_hidden_layers
    tokens = sum(context * (kind in _ATTENDING) + in_window * (kind in _WINDOWED) for kind in kinds)
    return tokens * width * (1 if is_fp8 else 2)


def _needed(engine: EngineMemory, text: Any, context: int, held: int) -> int:
    mlp = count_in(text, "intermediate_size", 4 * text.hidden_size)
    if expert := count_in(text, "moe_intermediate_size", 0):
        mlp = expert * count_in(text, "num_experts_per_tok", USUAL_EXPERTS_PER_TOKEN)
    activations = 2 * (engine.pass_tokens or context) * (6 * text.hidden_size + 3 * mlp)
    logits = 4 * engine.logit_rows * text.vocab_size
    return int((held + engine.fixed + activations + logits) / engine.share)


def needed_bytes(config: Any, context: int, engine: str, held: int) -> int:
    """The least memory in which `engine` runs at its defaults, with weights and a cache `held`."""
    text = config.get_text_config()
    needed = _needed(ENGINES[engine], text, context, held)
    if engine == "vllm" and needed >= _LARGE_GPU:
        return _needed(_VLLM_ON_A_LARGE_GPU, text, context, held)
    return needed
