"""llama.cpp's mixes: a block type for each tensor, within the size that the mix has there."""

import math
from collections.abc import Mapping
from dataclasses import replace

from saliq.conversion import llama_cpp
from saliq.core.errors import SettingsError
from saliq.formats.registry import GGUF
from saliq.quantization.plan.layers import Plan
from saliq.quantization.plan.widths import Claim, allocate
from saliq.schemes.ggml import SUPER_BLOCK, TYPES
from saliq.schemes.named import name_of
from saliq.source.model import Source

_WIDE = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_NARROW = ("IQ4_NL", "Q5_0", "Q5_1", "Q8_0")


def _shapes(plan: Plan) -> dict[str, tuple[int, int]]:
    return {**plan.packed, **{table.name: table.shape for table in plan.tables}}


def with_types(plan: Plan, names: Mapping[str, str]) -> Plan:
    """A module of experts goes by the stack that reads its input."""
    types = {layer: TYPES[name] for layer, name in names.items()}
    modules = {name: types[f"{name}.{experts.first}"] for name, experts in plan.experts.items()}
    return replace(plan, named={**types, **modules})


def with_usual_types(source: Source, plan: Plan) -> Plan:
    """Those that `llama-quantize` would choose."""
    names = llama_cpp.gguf_file(
        source.config, source.folder, source.side_files, source.trust_remote_code
    ).names
    from saliq.conversion.llama_cpp.mixes import usual_type
    from saliq.conversion.llama_cpp.names import HEAD

    def gguf_name(layer: str) -> str:
        if plan.embeddings and plan.embeddings.is_tied and layer == plan.embeddings.name:
            return HEAD
        module, _, stack = layer.rpartition(".")
        if module in plan.experts:
            layer = f"{module}.{next(iter(plan.experts[module].stacks[stack]))}"
        if (found := names.of(f"{layer}.weight")) is None:
            raise SettingsError(f"GGUF has no place for {layer}.")
        return found

    assert plan.mix is not None
    text = source.config.get_text_config()
    sizes = len(source.blocks), text.num_attention_heads // text.num_key_value_heads
    types = {
        layer: usual_type(plan.mix, gguf_name(layer), inputs, *sizes)
        for layer, (_, inputs) in _shapes(plan).items()
    }
    return with_types(plan, types)


def measured_types(plan: Plan, sensitivity: Mapping[str, float]) -> dict[str, str]:
    """In no more bytes than `plan`'s. A layer whose `sensitivity` is not known keeps its type."""
    shapes = {
        name: s for name, s in _shapes(plan).items() if 0 < sensitivity.get(name, 0) < math.inf
    }
    budget = sum(GGUF.layout.stored_bytes(*s, plan.scheme_of(name)) for name, s in shapes.items())
    options = [
        [TYPES[kind] for kind in (_NARROW if inputs % SUPER_BLOCK else _WIDE)]
        for _, inputs in shapes.values()
    ]
    claims = [
        Claim(
            [GGUF.layout.stored_bytes(*shape, kind) for kind in kinds],
            [sensitivity[name] * kind.error for kind in kinds],
        )
        for (name, shape), kinds in zip(shapes.items(), options, strict=True)
    ]
    chosen = zip(shapes, options, allocate(claims, budget), strict=True)
    usual = {name: name_of(plan.scheme_of(name)) for name in _shapes(plan)}
    return usual | {name: kinds[way].name for name, kinds, way in chosen}
