"""Finding the format that a `quantization_config` declares, to have it read the rest."""

from typing import Any

from saliq.core.errors import ModelError
from saliq.formats.awq_gemm import AutoAwq
from saliq.formats.config_fields import unknown
from saliq.formats.dialects import parse_auto_round, parse_modelopt
from saliq.formats.format import Declared
from saliq.formats.registry import COMPRESSED_TENSORS, FORMATS, GPTQ, MLX

ENTRY_KEY = "quantization_config"
# Files that held the entry before `config.json` did, with the method that each implies.
LEGACY_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq"}
_BY_AWQ_VERSION = {each.version: each for each in FORMATS.values() if isinstance(each, AutoAwq)}
_MLX_KEYS = ("bits", "group_size", "mode")
# By `quant_method`.
_PARSERS = {
    "awq": lambda entry, origin: AutoAwq.parse(entry, origin, _BY_AWQ_VERSION),
    "gptq": GPTQ.parse,
    "compressed-tensors": COMPRESSED_TENSORS.parse,
    **dict.fromkeys(("auto-round", "intel/auto-round"), parse_auto_round),
    **dict.fromkeys(("modelopt", "modelopt_fp4"), parse_modelopt),
}


def parse_entry(entry: Any, origin: str) -> Declared:
    """`origin` names the entry's file in errors."""
    if not isinstance(entry, dict):
        raise ModelError(f"`{ENTRY_KEY}` in {origin} is not an object.")
    if "quant_method" not in entry and entry.keys() >= {"bits", "group_size"}:
        is_mlx = all(key in _MLX_KEYS or "." in key or key == "lm_head" for key in entry)
        if is_mlx:  # It names no method.
            return MLX.parse(entry, origin)
    # AutoAWQ's own settings, pasted into `config.json`, name no method.
    method = str(entry.get("quant_method", "awq" if "w_bit" in entry else None)).lower()
    if method not in _PARSERS:
        raise unknown(origin, f"the method {method!r}")
    return _PARSERS[method](entry, origin)
