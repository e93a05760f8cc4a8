"""vLLM. The tests run version 0.32; its loaders are the same, for these rules, up to 0.36."""

from collections.abc import Collection, Iterator

from transformers import PretrainedConfig

from saliq.conversion import joined_experts
from saliq.conversion.engines import scheme_rules
from saliq.conversion.engines.rules import EngineCheck, Finding, Rule, damage, odd_files, some
from saliq.conversion.engines.vllm_splits import SPLIT_BY_INPUT, degrees_note
from saliq.conversion.tensors import divisor_keys, effective_divisors
from saliq.core.names import CONFIG_FILE
from saliq.formats.bitstream import WORD_BITS
from saliq.formats.names import ENGINE_NAMES
from saliq.formats.registry import COMPRESSED_TENSORS, DENSE, GPTQ
from saliq.formats.vllm_names import (
    EMBEDDING_PACKING_TYPES,
    EXPERT_TILE,
    REORDERING_TYPES,
    TOWER_PACKING_TYPES,
    UNPACKABLE_TYPES,
    as_prefixed,
    as_run,
    experts_of,
    head_as_run,
    is_in_block,
    leaf,
    marlin_misreads,
    must_be_float,
)
from saliq.hf.auto_classes import is_encoder_decoder
from saliq.schemes import PER_CHANNEL, STANDARD_GROUP_SIZES
from saliq.schemes.floats import Fp8Block
from saliq.schemes.named import name_of

_ROUTERS = ("gate", "router", "shared_expert_gate")
_VOCABULARY_UNIT = 64


def engines_for_float(config: PretrainedConfig | None) -> list[str]:
    """Those that are known to run such a model unquantized."""
    is_unknown = (
        config is not None and is_encoder_decoder(config) and config.model_type != "whisper"
    )
    return [engine for engine in ENGINE_NAMES if not (is_unknown and engine == "vllm")]


def _floats(check: EngineCheck) -> set[str]:
    """The float layers that it would otherwise build as quantized."""
    modules = {key.rpartition(".")[0] for key in check.packed.float_keys}
    drafts = check.layer_map.drafts()
    return {
        layer
        for layer in check.layer_map.floats
        if layer in modules and (is_in_block(layer) or layer in drafts)
        if leaf(layer.removesuffix(".layer")) not in _ROUTERS
    }


def _skipped(check: EngineCheck, names: Collection[str]) -> set[str]:
    return check.format.floats_in_vllm(check.declared, names, check.packed.layers)


def _support(check: EngineCheck) -> Iterator[Finding]:
    packed = check.packed
    if (model_type := packed.location.config.get("model_type")) == "mpt":
        yield Finding("It no longer supports MPT.")
    elif model_type in UNPACKABLE_TYPES:
        problem = f"It loads a model of the type {model_type} only in float."
        is_silent = model_type == "aria" and check.format is not GPTQ and check.format.vllm.loads
        yield Finding(problem, is_silent=is_silent)
    if (model := check.layer_map.model) is not None and is_encoder_decoder(model.config):
        has_packed_keys = any(leaf(layer) == "k_proj" for layer in packed.layers)
        if model_type != "whisper":
            yield Finding("Of encoder-decoders, it is known to run only Whisper.")
        elif has_packed_keys and check.format is not COMPRESSED_TENSORS:
            problem = "It leaves the bias of a packed k_proj unset, except in compressed-tensors."
            yield Finding(problem, check.convert(COMPRESSED_TENSORS))
    if check.is_legacy_falcon:
        yield Finding("It no longer supports RWForCausalLM.", check.convert())
    if not check.format.vllm.loads:
        problem = f"It reads every AWQ checkpoint as gemm, but this is {check.format.name}."
        yield Finding(problem, check.convert())
    sizes = {scheme.group_size for scheme in packed.schemes.values() if scheme.is_plain}
    for size in sorted(sizes - {*STANDARD_GROUP_SIZES, PER_CHANNEL}):
        problem = f"Its GPU kernels take the group sizes 32, 64, 128 and -1, not {size}."
        yield Finding(problem, check.quantize())


def _entry(check: EngineCheck) -> Iterator[Finding]:
    entry, support = check.entry, check.format.vllm
    if not entry:
        yield Finding("Nothing declares the checkpoint quantized.", check.convert())
        return
    if (file := check.packed.location.entry_file) and file.name != CONFIG_FILE:
        yield Finding(f"It reads {file.name} only if `--quantization` is given.", check.convert())
    if missing := [keys[0] for keys in support.required_keys if entry.keys().isdisjoint(keys)]:
        yield Finding(f"The configuration lacks {' and '.join(missing)}.", check.convert())
    if support.wants_zero_point and not entry.get("zero_point", True):
        problem = (
            "With `zero_point: false` it falls back to a slow kernel, which on a GPU needs "
            "`--dtype float16`. SGLang refuses it."
        )
        yield Finding(problem, check.convert(), fatal=False)
    if check.format.is_reordered(entry):
        yield Finding("It refuses reordered inputs (desc_act).", check.quantize())


def _widths(check: EngineCheck) -> Iterator[Finding]:
    support, stored = check.format.vllm, check.packed.schemes
    widths = {scheme.bits for scheme in stored.values() if scheme.is_plain}
    joined = {as_run(layer): scheme for layer, scheme in stored.items()}
    only = support.symmetric_widths
    if uneven := {as_run(layer) for layer, own in stored.items() if joined[as_run(layer)] != own}:
        yield Finding(f"Run as one, but of several widths: {some(uneven)}.", check.quantize())
    elif only and not all(own.symmetric and own.bits in only for own in joined.values()):
        problem = "It reads GPTQ only at 4 and 8 bits, without zero points."
        yield Finding(problem, check.convert(check.default_format))
    elif support.matches_joined_names:
        yield from check.wrong_grids({as_prefixed(name): own for name, own in joined.items()})
    else:
        yield from check.wrong_grids(stored)
    if not only and (rare := " and ".join(map(str, sorted(widths - {4, 8})))):
        yield Finding(f"It runs {rare} bits only on a GPU, with its Humming kernels.", fatal=False)
    if 8 in widths:
        yield Finding("It runs 8 bits only on a GPU.", fatal=False)


def _head(check: EngineCheck) -> Iterator[Finding]:
    format, layer_map = check.format, check.layer_map
    if not layer_map.has_packed_head or not check.entry:
        return
    names = {
        name for pair in layer_map.packed.items() if pair[1] == layer_map.head for name in pair
    }
    if format.names_head:
        as_matched = {head_as_run(name, layer_map.packed.values()) for name in names}
        if not format.named_grids(check.entry, as_matched):
            yield Finding("The output head is packed, but no target names it.", check.convert())
    elif any(check.packed.layers.get(name, (0,))[0] % _VOCABULARY_UNIT for name in names):
        problem = f"It cannot pad this packed output head to a multiple of {_VOCABULARY_UNIT}."
        yield Finding(problem, check.convert(COMPRESSED_TENSORS))
    elif not check.entry.get("lm_head"):
        problem = "The output head is packed, but `lm_head` is not true."
        yield Finding(problem, check.convert(COMPRESSED_TENSORS))
    elif format.vllm.needs_head_listed and _skipped(check, names) == names:
        problem = "The output head is packed, but is not among the `modules_in_block_to_quantize`."
        yield Finding(problem, check.convert(COMPRESSED_TENSORS))


def _embeddings(check: EngineCheck) -> Iterator[Finding]:
    if (layer := check.layer_map.embeddings) is None:
        return
    scheme, model_type = check.packed.schemes[layer], check.packed.location.config.get("model_type")
    if model_type not in EMBEDDING_PACKING_TYPES:
        problem = f"It is not known to take the embeddings of a {model_type} model packed."
    elif check.format is not COMPRESSED_TENSORS or not (scheme.is_plain and scheme.symmetric):
        problem = "It takes packed embeddings only as compressed-tensors without zero points."
    elif WORD_BITS % scheme.bits:
        problem = f"It cannot look up embeddings of {scheme.bits} bits."
    elif f"{check.layer_map.head}.weight" in check.layer_map.ties:
        problem = "It ties a head only to float embeddings."
    else:
        return
    yield Finding(problem, check.convert(DENSE))


def _tower(check: EngineCheck) -> Iterator[Finding]:
    model_type = check.packed.location.config.get("model_type")
    is_known = model_type in TOWER_PACKING_TYPES and check.format is COMPRESSED_TENSORS
    if not is_known and (layers := check.layer_map.packed_in_tower()):
        problem = f"It is not known to take this vision tower packed: {some(layers)}."
        yield Finding(problem, check.quantize("--vision", "float"))


def _fused_layers(check: EngineCheck) -> Iterator[Finding]:
    packed = {as_run(layer) for layer in check.packed.layers}
    if mixed := {layer for layer in _floats(check) if as_run(layer) in packed}:
        yield Finding(
            f"Float, but run as one with packed layers: {some(mixed)}. "
            "Leave out q, k and v, or gate and up, or a layer's experts, only together.",
            check.quantize(),
        )
    if routers := [layer for layer in check.packed.layers if leaf(layer) in _ROUTERS]:
        skips = [word for name in sorted(set(map(leaf, routers))) for word in ("--skip", name)]
        yield Finding(
            f"Routers must be float, but are packed: {some(routers)}.", check.quantize(*skips)
        )


def _float_only(check: EngineCheck) -> Iterator[Finding]:
    """BLOOM's loader rearranges a packed tensor as if it were the weight, and says nothing."""
    model_type = check.packed.location.config.get("model_type")
    if packed := [layer for layer in check.packed.layers if must_be_float(model_type, layer)]:
        is_stopped = bool(divisor_keys(check.packed)) or check.format.vllm.stops_at_float_only
        problem = f"It loads these layers rightly only in float: {some(packed)}."
        yield Finding(problem, check.quantize(), is_silent=model_type == "bloom" and not is_stopped)


def _reordered_rows(check: EngineCheck) -> Iterator[Finding]:
    """It knows compressed-tensors' codes and steps by name, and leaves all else in its order."""
    if check.packed.location.config.get("model_type") not in REORDERING_TYPES:
        return
    stored = check.packed.schemes
    schemes = {own for layer, own in stored.items() if leaf(layer) in ("q_proj", "k_proj")}
    is_known = check.format is COMPRESSED_TENSORS
    if any(not is_known or (own.is_plain and not own.symmetric) for own in schemes):
        problem = (
            "It reorders this model's q_proj and k_proj rightly only as compressed-tensors without "
            "zero points, or in float (--skip self_attn)."
        )
        yield Finding(problem, check.quantize(), is_silent=check.format.vllm.loads)
    elif any(isinstance(own, Fp8Block) for own in schemes):
        problem = "It cannot reorder the rows of this model's q_proj and k_proj in blocks."
        yield Finding(problem, check.quantize("--skip", "self_attn"))


def _experts(check: EngineCheck) -> Iterator[Finding]:
    packed, support = check.packed, check.format.vllm
    sizes = {
        size
        for layer, size in packed.layers.items()
        if experts_of(layer) and leaf(layer) in SPLIT_BY_INPUT
    }
    if not sizes:
        return
    floats = _floats(check) - check.layer_map.drafts()
    scheme = next(own for layer, own in packed.schemes.items() if experts_of(layer))
    odd = min((hidden for hidden, _ in sizes if hidden % EXPERT_TILE), default=None)
    if packed.location.config.get("model_type") in joined_experts.MODEL_TYPES:
        if not packed.has_joined_experts:
            problem = "It reads this model's experts only as symmetric compressed-tensors."
            if not scheme.is_plain:
                problem = (
                    f"It reads this model's experts as integers, and not as {name_of(scheme)}."
                )
            yield Finding(problem, check.quantize(), is_silent=not support.stops_at_split_experts)
    elif not scheme.is_plain:
        return
    elif scheme.group_size == PER_CHANNEL and (odd or support.needs_expert_groups):
        yield Finding("It has no kernel for these experts without groups.", check.quantize())
    elif odd and support.packs_all_odd_experts and any(map(experts_of, floats)):
        problem = f"At a width of {odd}, it takes all GPTQ experts for packed, but some are float."
        yield Finding(problem, check.convert(check.default_format))
    if any(marlin_misreads(*size, scheme.group_size) for size in sizes):
        problem = "On a GPU, its Marlin kernel misreads experts that are just one group wide."
        yield Finding(problem, check.quantize(), fatal=False)
    if odd:
        problem = f"Experts take a slower kernel: {odd} is not a multiple of {EXPERT_TILE}."
        yield Finding(problem, fatal=False)


def _float_layers(check: EngineCheck) -> Iterator[Finding]:
    if not check.entry or not check.format.vllm.loads:
        return
    layers, floats = check.packed.layers.keys() - {check.layer_map.head}, _floats(check)
    skipped = _skipped(check, layers | floats)
    drafts = floats & check.layer_map.drafts()
    yield from check.skip_list(layers, floats - drafts, skipped)
    if missed := drafts - skipped:
        problem = f"Speculative decoding fails on float layers that are undeclared: {some(missed)}."
        yield Finding(problem, check.convert(), fatal=False)


def _activation_scales(check: EngineCheck) -> Iterator[Finding]:
    if stored := divisor_keys(check.packed):
        fix = check.quantize() if effective_divisors(check.packed) else check.convert()
        yield Finding(f"It refuses the tensor {some(stored)}.", fix)


def _splits(check: EngineCheck) -> Iterator[Finding]:
    if note := degrees_note(check.packed, check.layer_map.head):
        yield Finding(note, fatal=False)


RULES: tuple[Rule, ...] = (
    damage,
    odd_files,
    _support,
    _entry,
    _widths,
    scheme_rules.in_vllm,
    _head,
    _embeddings,
    _tower,
    _fused_layers,
    _float_only,
    _reordered_rows,
    _experts,
    _float_layers,
    _activation_scales,
    _splits,
)
