"""An FP8 cache holds keys and values as E4M3, divided by scales that lie beside the weights."""

from collections.abc import Iterable, Mapping
from typing import Any

from saliq.checkpoint.weight_files import TensorInfo
from saliq.formats.config_fields import unknown
from saliq.formats.vllm_names import leaf

KEY = "kv_cache_scheme"
PARTS = ("k_scale", "v_scale")
FP8_CACHE = {
    "num_bits": 8,
    "type": "float",
    "strategy": "tensor",
    "symmetric": True,
    "dynamic": False,
}


def has_fp8_cache(entry: Mapping[str, Any], origin: str) -> bool:
    if not (scheme := entry.get(KEY)):
        return False
    if isinstance(scheme, Mapping):
        stated = {key: scheme.get(key, usual) for key, usual in FP8_CACHE.items()}
        if "type" in scheme and stated in (FP8_CACHE, FP8_CACHE | {"strategy": "attn_head"}):
            return True
    raise unknown(origin, f"a `{KEY}` other than FP8 with a stored scale for each tensor or head")


def scale_keys(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if leaf(key) in PARTS]


def scheme_of(tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    is_by_head = any(tensors[key].count > 1 for key in scale_keys(tensors))
    return FP8_CACHE | {"strategy": "attn_head" if is_by_head else "tensor"}
