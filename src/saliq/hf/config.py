"""A model's config as transformers builds it, and what it says of context and attention."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import PretrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from saliq.checkpoint.config import read_stored_config
from saliq.core.errors import ModelError
from saliq.core.names import CONFIG_FILE


def _config_class(stored: dict[str, Any], folder: Path, trust_remote_code: bool) -> Any:
    model_type, own_class = (
        stored.get("model_type"),
        (stored.get("auto_map") or {}).get("AutoConfig"),
    )
    if own_class and trust_remote_code:
        config_class: Any = get_class_from_dynamic_module(own_class, str(folder))
        config_class.register_for_auto_class()
        return config_class
    if model_type == "mistral" and "layer_types" in stored:
        return transformers.MinistralConfig  # As AutoConfig has it.
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    if own_class:
        raise ModelError(
            f"{folder} is a {model_type!r} model, which runs code from its own folder. "
            "Read that code, then pass --trust-remote-code."
        )
    if model_type is None:
        raise ModelError(f"{folder / CONFIG_FILE} has no `model_type`.")
    raise ModelError(
        f"{folder / CONFIG_FILE} gives the model type {model_type!r}, which transformers "
        f"{transformers.__version__} does not know."
    )


def build_config(stored: dict[str, Any], folder: Path, trust_remote_code: bool) -> PretrainedConfig:
    """What `folder` would give if its config file held `stored`."""
    try:
        config_class = _config_class(stored, folder, trust_remote_code)
        decode = getattr(PretrainedConfig, "_decode_special_floats", dict)
        config = config_class.from_dict(decode(copy.deepcopy(stored)))
    except ModelError:
        raise
    except Exception as error:  # Configuration classes raise whatever they like.
        reason = " ".join(str(error).split())
        raise ModelError(f"{folder / CONFIG_FILE} is not valid: {reason}") from error
    config.name_or_path = str(folder)
    return config


def read_config(folder: Path, trust_remote_code: bool = False) -> PretrainedConfig:
    # From the parsed file: transformers itself trips over a byte order mark.
    return build_config(read_stored_config(folder), folder, trust_remote_code)


def context_length(config: PretrainedConfig) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


@dataclass(frozen=True, order=True)
class AttentionHeads:
    queries: int
    keys: int
    width: int  # 0 if the config does not say


def _counts(config: PretrainedConfig, *names: str) -> list[int]:
    """Under the first of `names` that the config has. Some list a count for each block."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), ())
    return [n for n in (value if isinstance(value, list | tuple) else [value]) if n]


def kinds_of_heads(config: PretrainedConfig) -> list[AttentionHeads]:
    """Empty for a model without attention."""
    text = config.get_text_config()
    kinds = {
        AttentionHeads(queries, keys, width)
        for layer in (text.per_layer_config if text.is_heterogeneous else [text])
        for queries in _counts(layer, "num_attention_heads")
        for keys in _counts(layer, "num_key_value_heads", "num_kv_heads") or [queries]
        for width in _counts(layer, "head_dim") or [0]
    }
    return sorted(kinds)
