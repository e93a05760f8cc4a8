"""Rotary embeddings, between a config's `rope_parameters` and a GGUF file's keys and tensors."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from saliq.conversion.llama_cpp.families import Family

Rope = dict[str, Any]

FACTORS, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
TENSORS = (FACTORS, LONG, SHORT)
_BASE, _SLIDING_BASE, _WIDTH = "rope.freq_base", "rope.freq_base_swa", "rope.dimension_count"
_TYPE, _FACTOR, _GAIN = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
_ORIGINAL_KEY = "rope.scaling.original_context_length"
KEYS = (_BASE, _SLIDING_BASE, _WIDTH, _TYPE, _FACTOR, _GAIN, _ORIGINAL_KEY)
_ORIGINAL, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"
_SETTINGS = {
    "default": (_ORIGINAL,),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", _ORIGINAL),
    "longrope": ("factor", "long_factor", "short_factor", "attention_factor", _ORIGINAL),
}
_PLAIN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_USUAL_BASE = 10000.0
# The others' transformers code turns whole heads, whatever the config says.
_PARTLY_TURNED = ("phi3", "glm4", "glm4moe")


def _by_layer(parameters: Mapping[str, Any]) -> tuple[Rope, Rope | None]:
    return dict(parameters.get("full_attention", parameters)), parameters.get("sliding_attention")


def _yarn_gain(factor: float) -> float:
    return 0.1 * math.log(factor) + 1


def obstacle(config: Any, family: Family) -> str | None:
    rope, sliding = _by_layer(config.rope_parameters)
    if (kind := rope["rope_type"]) not in family.rope_types:
        return f"rope_type={kind!r}"
    # llama.cpp stretches only the blocks that see everything.
    if family.period and (kind := (sliding or rope)["rope_type"]) != "default":
        return f"rope_type={kind!r} within its sliding window"
    usual = _PLAIN | {_SHARE: rope.get(_SHARE) if family.architecture in _PARTLY_TURNED else 1}
    if rope["rope_type"] == "yarn":
        usual["attention_factor"] = _yarn_gain(rope["factor"])
    for name in rope.keys() - {"rope_type", "type", "rope_theta", *_SETTINGS[rope["rope_type"]]}:
        if rope[name] is not None and rope[name] != usual.get(name):
            return f"the rotary setting {name}={rope[name]!r}"
    return None


def _llama3_factors(rope: Rope, width: int) -> Tensor:
    """What Llama 3 divides each frequency by."""
    exponents = torch.arange(0, width, 2, dtype=torch.float64) / width
    turns = rope[_ORIGINAL] / (2 * math.pi * rope["rope_theta"] ** exponents)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).nan_to_num().clamp(0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).float()


def described(config: Any, head_size: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A file's keys and tensors."""
    rope, sliding = _by_layer(config.rope_parameters)
    kind, width = rope["rope_type"], int(head_size * (rope.get(_SHARE) or 1))
    keys: dict[str, Any] = {_WIDTH: width, _BASE: float(rope["rope_theta"])}
    if sliding:
        keys[_SLIDING_BASE] = float(sliding["rope_theta"])
    if kind in ("linear", "yarn"):
        keys |= {_TYPE: kind, _FACTOR: float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        keys[_ORIGINAL_KEY] = rope[_ORIGINAL]
    if kind != "longrope":
        return keys, {FACTORS: _llama3_factors(rope, width)} if kind == "llama3" else {}
    stretch = max(rope.get("factor") or config.max_position_embeddings / rope[_ORIGINAL], 1)
    gain = math.sqrt(1 + math.log(stretch) / math.log(rope[_ORIGINAL]))
    keys[_GAIN] = float(rope.get("attention_factor") or gain)
    factors = {LONG: rope["long_factor"], SHORT: rope["short_factor"]}
    return keys, {name: torch.tensor(own, dtype=torch.float32) for name, own in factors.items()}


def _divided(rope: Rope, factors: Tensor, context: int) -> Rope:
    """As Llama 3 has it if that gives these `factors`, and otherwise by listing them."""
    usual = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}
    llama3 = rope | usual | {"rope_type": "llama3", "factor": round(float(factors.max()), 4)}
    if torch.allclose(_llama3_factors(llama3, 2 * len(factors)), factors, rtol=1e-4):
        return llama3
    return _listed(rope, factors, factors, context, 1.0)


def _listed(rope: Rope, long: Tensor, short: Tensor, original: int, gain: float) -> Rope:
    lists = {"long_factor": long.tolist(), "short_factor": short.tolist()}
    return rope | lists | {"rope_type": "longrope", "attention_factor": gain, _ORIGINAL: original}


def settings(
    keys: Mapping[str, Any], tensors: Mapping[str, Tensor], family: Family, head_size: int
) -> dict[str, Any]:
    """A config's, from what `described` or llama.cpp's converter wrote."""
    rope: Rope = {"rope_type": "default", "rope_theta": keys.get(_BASE, _USUAL_BASE)}
    sliding_base = _USUAL_BASE if family.architecture == "gemma3" else rope["rope_theta"]
    sliding = rope | {"rope_theta": keys.get(_SLIDING_BASE, sliding_base)}
    if (width := keys.get(_WIDTH, head_size)) != head_size or family.architecture in _PARTLY_TURNED:
        rope[_SHARE] = width / head_size
    original = keys.get(_ORIGINAL_KEY, keys["context_length"])
    if (kind := keys.get(_TYPE, "none")) != "none":
        rope |= {"rope_type": kind, "factor": keys[_FACTOR]}
        rope |= {_ORIGINAL: original} if kind == "yarn" else {}
    if LONG in tensors:
        rope = _listed(rope, tensors[LONG], tensors[SHORT], original, keys.get(_GAIN, 1.0))
        return {"rope_parameters": rope, _ORIGINAL: original}
    if FACTORS in tensors:
        rope = _divided(rope, tensors[FACTORS], original)
    if family.period and family.rope_types != ("default",):
        rope = {"full_attention": rope, "sliding_attention": sliding}
    return {"rope_parameters": rope}
