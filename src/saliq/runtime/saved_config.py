"""A loaded model's `quantization_config`, which must be true of what the model would save."""

import copy
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformers import PretrainedConfig

from saliq.conversion.packed import PackedCheckpoint
from saliq.formats import activation_scales, awq_gemm, cache_scales
from saliq.formats.gguf import WHOLE_BLOCKS
from saliq.formats.layout import Layout
from saliq.formats.registry import AWQ, COMPRESSED_TENSORS, FORMATS, GGUF, GPTQ, LAYOUTS, MLX
from saliq.formats.vllm_names import REORDERING_TYPES
from saliq.hf.batched_experts import ExpertList
from saliq.hf.linears import is_linear
from saliq.hf.skeleton import vocabulary_tables
from saliq.layers.experts import PackedExperts
from saliq.layers.linear import PackedModule
from saliq.schemes.base import Scheme

_logger = logging.getLogger("saliq")


def is_awkward_as_awq(model: Any, source: PackedCheckpoint) -> bool:
    """Whether vLLM or stock transformers may be unable to load the model as AWQ."""
    model_type = source.location.config.get("model_type")
    has_experts = any(isinstance(m, PackedExperts | ExpertList) for m in model.modules())
    return has_experts or model_type in (*activation_scales.FAMILIES, *REORDERING_TYPES, "gpt2")


def saved_forms(model: Any, source: PackedCheckpoint) -> dict[str, tuple[Layout, Scheme]]:
    """How each stored layer saves itself: as AWQ `gemm` if all can, whatever their source."""
    if source.format is GGUF:
        return {layer: (WHOLE_BLOCKS, scheme) for layer, scheme in source.schemes.items()}
    if (format := source.usual_format) in (GPTQ, MLX):  # No other holds them.
        return {layer: (LAYOUTS[format.name], scheme) for layer, scheme in source.schemes.items()}
    gemm, general = AWQ.layout, COMPRESSED_TENSORS.layout
    is_general = source.layout is general
    # Other loaders take a packed head or packed embeddings only in that format.
    is_plain = not (
        is_general and any(isinstance(t, PackedModule) for t in vocabulary_tables(model))
    )
    # That format was chosen so that both engines load it. Saving would not join experts for vLLM.
    if is_general and is_awkward_as_awq(model, source) and not source.has_joined_experts:
        is_plain = False
    is_plain &= source.usual_format is AWQ
    is_plain &= all(outputs % gemm.output_multiple == 0 for outputs, _ in source.layers.values())
    if is_plain:
        return {layer: (gemm, scheme) for layer, scheme in source.schemes.items()}
    # Elsewhere, `symmetric` is only declared, so the zero points are kept.
    return {
        layer: (general, replace(scheme, symmetric=scheme.symmetric and is_general))
        for layer, scheme in source.schemes.items()
    }


def entry_for_saving(model: Any, source: PackedCheckpoint) -> dict[str, Any]:
    """Of the format that `saved_forms` has chosen."""
    entry, modules = source.location.entry or {}, dict(model.named_modules())
    packed = {name: m.saved_as for name, m in modules.items() if isinstance(m, PackedModule)}
    format = next((FORMATS[layout.format] for layout, _ in packed.values()), AWQ)
    if format is GGUF:
        return {"quant_method": GGUF.name}
    if format is MLX and len(packed) == len(source.layers):  # It says nothing of float layers.
        return copy.deepcopy(entry)
    is_same = source.declared and source.declared.format is source.format is format
    is_same = is_same and source.layout == format.layout  # GPTQ's zero points have versions.
    is_current = entry.get("quant_method") == format.name and (
        format is not AWQ or entry.keys() >= {"bits", "group_size"}
    )
    if is_current and is_same and len(packed) == len(source.layers):
        return copy.deepcopy(entry)
    floats = [name for name, module in modules.items() if is_linear(module) and name not in packed]
    if format is AWQ:
        return awq_gemm.quantization_config(source.scheme, floats)
    schemes = {name: scheme for name, (_, scheme) in (saved_forms(model, source) | packed).items()}
    usual, tables = Counter(schemes.values()).most_common(1)[0][0], vocabulary_tables(model)
    named = {name: s for name, s in schemes.items() if s != usual or modules.get(name, 0) in tables}
    floats += source.declared.skipped if source.declared else ()
    cache = {cache_scales.KEY: entry[cache_scales.KEY]} if source.has_fp8_cache else {}
    return format.make_entry(usual, schemes, floats, named) | cache


class Declaration:
    """Keeps the entry true while layers turn float.

    `packed` gives each packed layer's name on disk, by its name in the running model.
    """

    def __init__(self, config: PretrainedConfig, packed: Mapping[str, str]) -> None:
        self._config = config
        self._packed = dict(packed)
        self._total = len(packed)

    def strike(self, name: str) -> None:
        if len(self._packed) == self._total:
            _logger.warning(
                "A packed weight was changed, as by merging an adapter. Rounding it again would "
                "erase most of the change, so such layers become float layers, and take more room."
            )
        names = {name, self._packed.pop(name)}
        entry: Any = getattr(self._config, "quantization_config", None)
        if entry is None:
            return
        if not self._packed:
            del self._config.quantization_config
            return
        fields = entry if isinstance(entry, dict) else vars(entry)
        key = "ignore" if "config_groups" in fields else "modules_to_not_convert"
        fields[key] = sorted({*(fields.get(key) or ()), *names})
