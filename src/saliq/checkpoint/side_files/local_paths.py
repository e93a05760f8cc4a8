"""The paths of their own machine that trainers and transformers leave in a model's settings."""

import re
from collections.abc import Iterator
from typing import Any

from saliq.checkpoint.side_files.kinds import PROCESSOR_CONFIGS
from saliq.core.names import CONFIG_FILE

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_ROOTED = re.compile(r"(/[^\s/]+(/|$)|~[\w.-]*[/\\]|\.\.[/\\]|[a-zA-Z]:[/\\]|\\\\\w|file://)")
_SETTINGS = (
    *(CONFIG_FILE, "tokenizer_config.json", "generation_config.json", *PROCESSOR_CONFIGS),
    *("config_sentence_transformers.json", "sentence_bert_config.json"),
)
# Loaders set these anew, from the folder that they are given.
_SET_ON_LOADING = (
    *("_name_or_path", "name_or_path", "cache_dir", "tokenizer_file", "full_tokenizer_file"),
    *("special_tokens_map_file", "added_tokens_file", "vocab_file", "merges_file"),
)
# Where training began and ended. Some models' code asks whether there is a value.
_OF_TRAINING = ("resume_path", "model_name_or_path", "output_dir", "logging_dir")


def holds_settings(name: str) -> bool:
    return name.rpartition("/")[2] in _SETTINGS


def is_rooted(text: str) -> bool:
    """Whether a text is a path that leads out of any model's folder."""
    return bool(_ROOTED.match(text))


def _is_path(key: str, value: object) -> bool:
    if not isinstance(value, str) or value in ("", "."):
        return False
    return is_rooted(value) if key.endswith("_file") else not HUB_NAME.fullmatch(value)


def without_paths(content: Any) -> Any:
    """Of some JSON. A path that the model may need, such as a vision tower's, stays."""
    if isinstance(content, list):
        return list(map(without_paths, content))
    if not isinstance(content, dict):
        return content
    return {
        key: "." if key in _OF_TRAINING and _is_path(key, value) else without_paths(value)
        for key, value in content.items()
        if not (key in _SET_ON_LOADING and _is_path(key, value))
    }


def keys_with_paths(content: Any, key: str = "") -> Iterator[str]:
    if isinstance(content, dict):
        for inner, value in content.items():
            yield from keys_with_paths(value, inner)
    elif isinstance(content, list):
        for value in content:
            yield from keys_with_paths(value, key)
    # A token such as `/think` is no path.
    elif isinstance(content, str) and is_rooted(content) and len(re.findall(r"[/\\]", content)) > 1:
        yield key
