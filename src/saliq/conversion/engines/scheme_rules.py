"""What the engines make of float weights and of rounded inputs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from saliq.conversion.engines.rules import EngineCheck, Finding, some
from saliq.conversion.layer_map import LayerMap
from saliq.formats.compressed_tensors import UNPACK_KEY
from saliq.formats.fp4 import GLOBAL_PART
from saliq.formats.registry import DENSE
from saliq.formats.vllm_names import as_run, experts_of, leaf
from saliq.schemes.base import Scheme
from saliq.schemes.floats import Fp4, Fp8Block, Nvfp4
from saliq.schemes.integer import Int4ForFp8, Int8
from saliq.schemes.named import name_of

_FROM_ADA = "as written on Ada and later GPUs. Ampere leaves its inputs unrounded"
_ON_BLACKWELL = "as written only on Blackwell. Earlier GPUs leave its inputs unrounded"
_GPUS = {
    "fp8": _FROM_ADA,
    "fp8-block": _FROM_ADA,
    "nvfp4": _ON_BLACKWELL,
    "mxfp4a4": _ON_BLACKWELL,
    "nvfp4a16": "only on a GPU",
    "mxfp4": "as written on GPUs before Blackwell, which rounds its inputs to 4 bits too",
    "w8a8": "on CPUs, and on GPUs before Blackwell",
    "w4afp8": "only on Hopper, and in bfloat16",
}
_W4AFP8_EXPERT_TILE = 256
_DTYPE_KEYS = ("dtype", "torch_dtype")
_FIRST_OF_FUSED = ("q_proj", "k_proj", "gate_proj", "w1", "q_a_proj")


def experts_in_transformers(scheme: Scheme) -> str | None:
    """Why it cannot run experts in `scheme`, if that is the scheme's fault."""
    if isinstance(scheme, Nvfp4):
        return "It leaves the global scale out of NVFP4 experts, and says nothing."
    if isinstance(scheme, Fp8Block | Int8):
        return f"It cannot unpack experts in {name_of(scheme)}."
    return None


def expanded_to_another_dtype(
    config: Mapping[str, Any], layer_map: LayerMap, schemes: Mapping[str, Scheme]
) -> bool:
    """At its first call, an FP4 linear becomes bfloat16, whatever the model's dtype is."""
    holders = (config, text if isinstance(text := config.get("text_config"), dict) else {})
    dtype = next(filter(None, (h.get(key) for h in holders for key in _DTYPE_KEYS)), "bfloat16")
    return dtype != "bfloat16" and any(isinstance(schemes[n], Fp4) for n in layer_map.packed)


def in_transformers(check: EngineCheck) -> Iterator[Finding]:
    config, schemes = check.packed.location.config, check.packed.schemes
    is_mistyped = expanded_to_another_dtype(config, check.layer_map, schemes)
    if is_mistyped and not check.entry.get(UNPACK_KEY):
        fix = check.convert() if check.layer_map.can_unpack(schemes) else check.convert(DENSE)
        yield Finding("It expands FP4 to bfloat16, which is not this model's dtype.", fix)
    if check.packed.has_fp8_cache and check.entry.get(UNPACK_KEY):
        yield Finding(f"With `{UNPACK_KEY}`, it leaves keys and values unrounded.", fatal=False)
    if not any(scheme.inputs for scheme in schemes.values()):
        return
    if check.entry.get(UNPACK_KEY):
        yield Finding(f"With `{UNPACK_KEY}`, it leaves the inputs unrounded.", fatal=False)
    else:
        yield Finding("It rounds the inputs, but multiplies in the model's own type.", fatal=False)


def _unaligned(check: EngineCheck) -> Iterator[str]:
    """A block of steps must not span two of the layers that it fuses."""
    for layer, scheme in check.packed.schemes.items():
        is_inner = bool(experts_of(layer)) or leaf(layer) in _FIRST_OF_FUSED
        must_align = isinstance(scheme, Int4ForFp8) or is_inner
        if must_align and check.packed.layers[layer][0] % scheme.output_multiple:
            yield layer


def _untiled_experts(check: EngineCheck) -> Iterator[str]:
    for layer, scheme in check.packed.schemes.items():
        is_w4afp8_expert = isinstance(scheme, Int4ForFp8) and experts_of(layer)
        if is_w4afp8_expert and check.packed.layers[layer][1] % _W4AFP8_EXPERT_TILE:
            yield layer


def _unshared_scales(check: EngineCheck) -> list[str]:
    packed = check.packed
    layers = [layer for layer, scheme in packed.schemes.items() if isinstance(scheme, Nvfp4)]
    if not packed.is_written or not layers:
        return []
    scales = packed.checkpoint.read(f"{layer}.{GLOBAL_PART}" for layer in layers)
    by_module = defaultdict(set)
    for layer in layers:
        parent = layer.removesuffix(leaf(layer))
        module = parent + as_run(leaf(layer))  # Each expert has its own.
        by_module[module].add(float(scales[f"{layer}.{GLOBAL_PART}"]))
    return [module for module, found in by_module.items() if len(found) > 1]


def in_vllm(check: EngineCheck) -> Iterator[Finding]:
    if unaligned := [*_unaligned(check)]:
        problem = (
            f"Its kernels need outputs in multiples of 128, unlike those of {some(unaligned)}."
        )
        yield Finding(problem, check.quantize())
    if untiled := [*_untiled_experts(check)]:
        problem = (
            f"Its w4afp8 experts need inputs in multiples of {_W4AFP8_EXPERT_TILE}, unlike those "
            f"of {some(untiled)}."
        )
        yield Finding(problem, check.quantize("--scheme", "fp8"))
    if unshared := _unshared_scales(check):
        problem = f"It gives fused layers one global scale, but they differ in {some(unshared)}."
        yield Finding(problem, check.quantize("--scheme", "nvfp4a16"))
    if check.packed.has_fp8_cache:
        yield Finding("It switches its FP8 cache on.", fatal=False)
    for name in dict.fromkeys(map(name_of, dict.fromkeys(check.packed.schemes.values()))):
        if name in _GPUS:
            yield Finding(f"It runs {name} {_GPUS[name]}.", fatal=False)
