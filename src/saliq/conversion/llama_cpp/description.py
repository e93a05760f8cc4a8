"""A model's hyperparameters, between its config and a GGUF file's keys."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import transformers
from torch import Tensor

from saliq.conversion.llama_cpp import rotary
from saliq.conversion.llama_cpp.families import (
    FAMILIES,
    PROJECTORS,
    WINDOW_KEY,
    Family,
    layer_types,
    query_scalar,
)
from saliq.core.errors import SettingsError
from saliq.hf.auto_classes import auto_class

_FLOAT_KEY = re.compile(r"(epsilon|scale|softcapping|kqv)$")
_KEY_WIDTH, _VALUE_WIDTH = "attention.key_length", "attention.value_length"
_DRAFT_BLOCKS = "nextn_predict_layers"
# Other writers' keys that change nothing: with any value, or with this one.
_IDLE = {
    **dict.fromkeys(("vocab_size", _VALUE_WIDTH, _DRAFT_BLOCKS, WINDOW_KEY)),
    **dict.fromkeys(("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")),
    **dict.fromkeys(("expert_count", "expert_used_count", "expert_shared_feed_forward_length"), 0),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), 1),
    **{"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1},
    **{"attention.causal": True, "rope.scaling.finetuned": True},
}
# A config's switches, each with a tensor that it adds.
_SWITCHES = {
    "attention_bias": "blk.0.attn_q.bias",
    "mlp_bias": "blk.0.ffn_down.bias",
    "use_qk_norm": "blk.0.attn_q_norm.weight",
}


def family_of(config: Any) -> Family:
    """Of a model's language model."""
    kind = config.get_text_config().model_type
    is_known = config.model_type in PROJECTORS or (
        config.model_type == kind and auto_class(config) is transformers.AutoModelForCausalLM
    )
    if kind not in FAMILIES or not is_known:
        raise SettingsError(
            f"GGUF is for language models of the types {', '.join([*FAMILIES, *PROJECTORS])}. "
            f"This is {', '.join(config.architectures or [config.model_type])}."
        )
    return FAMILIES[kind]


def head_size(text: Any) -> int:
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def _choices(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def obstacle(text: Any, family: Family) -> str | None:
    """A setting of the language model `text` under which llama.cpp would compute otherwise."""
    blocks, expected = text.num_hidden_layers, dict(family.fixed)
    if family.period:
        expected["layer_types"] = layer_types(family, blocks)
    if family.wide_queries_at:
        sizes = text.hidden_size, text.num_attention_heads, head_size(text)
        expected["query_pre_attn_scalar"] = query_scalar(family, blocks, *sizes)
    if interval := family.fixed.get("no_rope_layer_interval"):
        expected["no_rope_layers"] = [int((index + 1) % interval > 0) for index in range(blocks)]
    for name, value in expected.items():
        if (found := getattr(text, name, _choices(value)[0])) not in _choices(value):
            return f"{name}={found!r}"
    if family.architecture == "gemma2" and not text.attn_logit_softcapping:
        return "attn_logit_softcapping=None"
    return rotary.obstacle(text, family)


def described(text: Any, family: Family) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys, without the architecture's name in front, and the tensors that are no weights."""
    keys = dict(family.constants)
    for name, key in family.keys.items():
        value = getattr(text, name)
        keys[key] = float(value or 0) if _FLOAT_KEY.search(key) else value
    keys |= dict.fromkeys((_KEY_WIDTH, _VALUE_WIDTH), head_size(text))
    rotary_keys, tensors = rotary.described(text, head_size(text))
    return keys | {"vocab_size": text.vocab_size} | rotary_keys, tensors


def model_type_for(architecture: str, keys: Mapping[str, Any]) -> str | None:
    """Of the families with this architecture, the one that accounts for most of the `keys`."""
    given = {key for key, value in keys.items() if value}

    def fit(kind: str) -> tuple[int, int]:
        own = set(FAMILIES[kind].keys.values())
        return len(own & given), -len(own)

    kinds = [kind for kind, family in FAMILIES.items() if family.architecture == architecture]
    return max(kinds, key=fit, default=None)


def unknown_keys(keys: Mapping[str, Any], family: Family) -> list[str]:
    """Those that llama.cpp may heed, and that a config made here would not."""
    known = {*family.keys.values(), *family.constants, *rotary.KEYS, _KEY_WIDTH}
    idle = dict(_IDLE)
    if family.period:
        pattern = [kind == "sliding_attention" for kind in layer_types(family, keys["block_count"])]
        idle["attention.sliding_window_pattern"] = pattern, family.period
    return sorted(
        key
        for key, value in keys.items()
        if key not in known
        and not (key in idle and (idle[key] is None or value in _choices(idle[key])))
    )


def config_from(
    kind: str, keys: Mapping[str, Any], names: Collection[str], rotary_tensors: Mapping[str, Tensor]
) -> dict[str, Any]:
    """All of a `config.json` but the tokens. `names` are those of the file's tensors."""
    family, usual = FAMILIES[kind], transformers.CONFIG_MAPPING[kind]()
    keys = {"attention.head_count_kv": keys["attention.head_count"], **keys}
    config = {name: _choices(value)[0] for name, value in family.fixed.items()}
    for name, key in family.keys.items():
        if key in keys:
            is_off = key.endswith(("softcapping", "kqv")) and not keys[key]
            config[name] = None if is_off else keys[key]
    blocks = config["num_hidden_layers"] = keys["block_count"] - keys.get(_DRAFT_BLOCKS, 0)
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    config["head_dim"] = width = keys.get(_KEY_WIDTH, hidden // heads)
    config |= {name: own in names for name, own in _SWITCHES.items() if hasattr(usual, name)}
    if family.period:
        config["layer_types"] = layer_types(family, blocks)
    if family.wide_queries_at:
        config["query_pre_attn_scalar"] = query_scalar(family, blocks, hidden, heads, width)
    config |= rotary.settings(keys, rotary_tensors, family, width)
    return config | {"model_type": kind, "tie_word_embeddings": "output.weight" not in names}
