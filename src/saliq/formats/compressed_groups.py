"""Between a scheme and one of compressed-tensors' `config_groups`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from saliq.formats.compressed_layouts import layout_for
from saliq.formats.config_fields import read_bits, read_group_size, unknown
from saliq.schemes import PER_CHANNEL
from saliq.schemes.base import Scheme
from saliq.schemes.floats import Fp8Block, Mxfp4, Nvfp4
from saliq.schemes.inputs import InputScheme, Mxfp4Inputs, Nvfp4Inputs
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.named import SCHEMES

UNSTATED = 0  # as a group size
_NAIVE = "naive-quantized"  # an older name for a byte in `weight`
LAYOUT_NAMES = (*dict.fromkeys(layout_for(scheme).name for scheme in SCHEMES.values()), _NAIVE)
_NVFP4 = {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
_MXFP4 = {"scale_dtype": "torch.uint8"}
# What follows from neither the bits nor the group size.
_OWN_FIELDS: dict[type, dict[str, Any]] = {
    Fp8Block: {"strategy": "block", "group_size": None, "block_structure": [128, 128]},
    Nvfp4: _NVFP4,
    Nvfp4Inputs: _NVFP4 | {"dynamic": "local"},
    Mxfp4: _MXFP4,
    Mxfp4Inputs: _MXFP4,
}
# Those that tell schemes apart, with what the library takes where one is left out.
_DEFAULTS = {
    "num_bits": 8,
    "type": "int",
    "strategy": "group",
    "group_size": None,
    "block_structure": None,
    "symmetric": True,
    "dynamic": False,
}
_READ = [*SCHEMES.values(), *(replace(s, inputs=None) for s in SCHEMES.values() if s.elements)]


def _fields(scheme: Scheme | InputScheme, ungrouped: str, **more: Any) -> dict[str, Any]:
    is_whole = scheme.group_size == PER_CHANNEL
    return {
        "num_bits": scheme.bits,
        "type": "float" if scheme.elements else "int",
        "strategy": ungrouped if is_whole else "group",
        "group_size": None if is_whole else scheme.group_size,
        **more,
        **_OWN_FIELDS.get(type(scheme), {}),
    }


def write_group(scheme: Scheme, targets: list[str], names_layout: bool) -> dict[str, Any]:
    weights = _fields(scheme, "channel", symmetric=scheme.symmetric)
    group = {"targets": sorted(targets), "weights": weights}
    if scheme.inputs:
        group["input_activations"] = _fields(scheme.inputs, "token", symmetric=True, dynamic=True)
    return group | ({"format": layout_for(scheme).name} if names_layout else {})


def _telling(fields: Any) -> Any:
    if not isinstance(fields, Mapping):
        return fields or None
    found = {key: own if fields.get(key) is None else fields[key] for key, own in _DEFAULTS.items()}
    return found | ({"group_size": None} if found["group_size"] == PER_CHANNEL else {})


def _described(fields: Any) -> str:
    if not isinstance(found := _telling(fields), Mapping):
        return repr(found)
    size = found["group_size"] or found["block_structure"]
    grid = f"by {found['strategy']}" + (f" of {size}" if size else "")
    return f"{found['type']}{found['num_bits']} {grid}" + (
        "" if found["symmetric"] else " (asymmetric)"
    )


def _integers(weights: Mapping[str, Any], origin: str) -> Scheme:
    bits = read_bits(weights.get("num_bits", 8), origin)
    strategy = weights.get("strategy") or "group"
    if strategy not in ("group", "channel"):
        raise unknown(origin, f"the strategy {strategy!r}")
    size = PER_CHANNEL if strategy == "channel" else weights.get("group_size")
    size = read_group_size(size, origin) or UNSTATED
    return IntegerScheme(bits, size, bool(weights.get("symmetric", True)))


def _named(weights: Mapping[str, Any], inputs: Any, origin: str) -> Scheme:
    for scheme in _READ:
        own = write_group(scheme, [], names_layout=False)
        wanted = _telling(own["weights"]), _telling(own.get("input_activations"))
        if wanted == (_telling(weights), _telling(inputs)):
            return scheme
    beside = f", with quantized activations of {_described(inputs)}" if inputs else ""
    raise unknown(origin, f"weights of the type {_described(weights)}{beside}")


def read_group(group: Any, usual_layout: str | None, origin: str) -> Scheme:
    """`usual_layout` is the whole entry's, for a group that names none."""
    if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
        raise unknown(origin, "a config group without quantized weights")
    if group.get("output_activations"):
        raise unknown(origin, "quantized activations at the outputs")
    inputs = group.get("input_activations")
    is_plain = not inputs and weights.get("type", "int") == "int"
    scheme = _integers(weights, origin) if is_plain else _named(weights, inputs, origin)
    layout = layout_for(scheme)
    known = (None, layout.name, *([_NAIVE] if layout.codes_part == "weight" else []))
    if (stated := group.get("format") or usual_layout) not in known:
        raise unknown(origin, f"the compressed-tensors format {stated!r} for {_described(weights)}")
    return scheme
