"""mlx-lm reads settings under the names that they had before transformers 5.

Where one is missing it mostly takes a default of its own, and computes something else.
"""

from collections.abc import Mapping
from typing import Any

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def _rotary(parameters: Mapping[str, Any]) -> dict[str, Any]:
    found = {k: parameters[k] for k in ("rope_theta", "partial_rotary_factor") if k in parameters}
    if parameters.get("rope_type", "default") != "default":
        found["rope_scaling"] = {k: value for k, value in parameters.items() if k not in found}
    return found


def older_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `config` lacks. transformers reads the same from them."""
    rotary, found = config.get("rope_parameters") or {}, {}
    if _GLOBAL in rotary:  # Gemma 3's local layers have their own.
        if _LOCAL in rotary:
            found["rope_local_base_freq"] = rotary[_LOCAL]["rope_theta"]
        if _GLOBAL in (kinds := config.get("layer_types") or []):
            found["sliding_window_pattern"] = kinds.index(_GLOBAL) + 1
        rotary = rotary[_GLOBAL]
    if config.get("model_type") == "qwen3_moe" and "num_local_experts" in config:
        found["num_experts"] = config["num_local_experts"]
    return {key: value for key, value in (found | _rotary(rotary)).items() if key not in config}
