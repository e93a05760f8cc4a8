"""A config file's content, less the values that transformers hangs on or turns into NaN."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from saliq.checkpoint.legacy_falcon import is_legacy_falcon, native_falcon
from saliq.core.errors import ModelError
from saliq.core.files import read_json
from saliq.core.names import CONFIG_FILE, STOP_KEY

MAX_LAYERS = 4096
MAX_EXPERTS = 1 << 16
MAX_SIZE = 1 << 24
_LAYER_COUNT = re.compile(r"(n|num|num_hidden|encoder|decoder)_layers?|depth")
_EXPERT_COUNT = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts")
_SIZE = re.compile(r"vocab_size|hidden_size|num_hidden_layers|num_(attention|key_value)_heads")
_EPSILON = re.compile(r"(.*_)?(eps|epsilon)")


def _numbers(stored: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, str, float]]:
    for name, value in stored.items():
        if isinstance(value, dict) and name.endswith(("_config", "_parameters", "_scaling")):
            yield from _numbers(value, f"{path}{name}.")
        elif isinstance(value, int | float):
            yield path, name, value


def _requirement(path: str, name: str, value: float) -> str | None:
    if isinstance(value, float) and math.isnan(value):
        return "a number"
    if _LAYER_COUNT.fullmatch(name) and value > MAX_LAYERS:
        return f"at most {MAX_LAYERS}"
    if _EXPERT_COUNT.fullmatch(name) and value > MAX_EXPERTS:
        return f"at most {MAX_EXPERTS}"
    if (_SIZE.fullmatch(name) or name == "intermediate_size") and value > MAX_SIZE:
        return f"at most {MAX_SIZE}"
    # Towers use 0 and -1 for "none", so only the language model's sizes are judged.
    is_size = _SIZE.fullmatch(name) and path in ("", "text_config.")
    if (is_size or name == "rope_theta") and not 0 < value < math.inf:
        return "positive"
    if _EPSILON.fullmatch(name) and not 0 <= value < math.inf:
        return "finite and not negative"
    return None


def impossible_value(stored: Mapping[str, Any]) -> str | None:
    """The first one, described."""
    classes = stored.get("architectures") or []
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        return "`architectures` must be a list of class names"
    if not isinstance(stored.get("auto_map") or {}, dict):
        return "`auto_map` must be an object"
    for path, name, value in _numbers(stored):
        if requirement := _requirement(path, name, value):
            return f"`{path}{name}` must be {requirement}, not {value}"
    return None


def read_stored_config(folder: Path) -> dict[str, Any]:
    """The config file's content, in the form that transformers reads today."""
    stored = read_json(folder / CONFIG_FILE)
    if is_legacy_falcon(stored):
        stored = native_falcon(stored)
    if not str(stored.get(STOP_KEY, "")).endswith((".safetensors", ".json")):
        stored.pop(STOP_KEY, None)  # It is meant for stock transformers alone.
    if problem := impossible_value(stored):
        raise ModelError(f"{folder / CONFIG_FILE} is not valid: {problem}.")
    return stored
