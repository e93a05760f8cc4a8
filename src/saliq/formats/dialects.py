"""Other tools' entries for tensors that a known format describes. They are only read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from saliq.formats.compressed_groups import write_group
from saliq.formats.compressed_layouts import layout_for
from saliq.formats.config_fields import unknown
from saliq.formats.format import Declared, Dialect, Entry
from saliq.formats.gptq import GptqLayout
from saliq.formats.registry import AWQ, COMPRESSED_TENSORS, GPTQ
from saliq.schemes.named import SCHEMES

AUTO_ROUND = Dialect(
    "auto-round",
    {
        "transformers": "It needs the package auto-round.",
        "vllm": "It has a loader of its own for auto-round.",
    },
)
MODELOPT = Dialect(
    "ModelOpt",
    {
        "transformers": "It cannot load ModelOpt's checkpoints.",
        "vllm": "It has a loader of its own for ModelOpt.",
    },
    refused_by=("transformers",),
)
MODELOPT_FILE = "hf_quant_config.json"

# By `packing_format`, the version of GPTQ's zero points.
_AS_GPTQ = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), 1),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), 2),
}
_AS_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_FLOAT_BITS = 16
_MODELOPT_SCHEMES = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4a16"}


def _packing(entry: Entry) -> str:
    """Before `packing_format`, `backend` said it."""
    backend = str(entry.get("backend", "auto"))
    implied = _AS_AWQ[0] if "awq" in backend else "auto" if "gptq" in backend else backend
    return str(entry.get("packing_format", implied))


def _is_narrow(bits: Any) -> bool:
    return bits is not None and not (isinstance(bits, int) and bits >= _FLOAT_BITS)


def parse_auto_round(entry: Entry, origin: str) -> Declared:
    extra = entry.get("extra_config")
    overrides = extra.values() if isinstance(extra, Mapping) else ()
    every = [entry, *({**entry, **own} for own in overrides if isinstance(own, Mapping))]
    packed = [settings for settings in every if _is_narrow(settings.get("bits", 4))]
    for settings in packed:
        if not str(kind := settings.get("data_type", "int")).startswith("int"):
            raise unknown(origin, f"auto-round's type {kind!r}")
        if _is_narrow(settings.get("act_bits")):
            raise unknown(origin, "auto-round's quantized activations")
    if (packing := _packing(entry)) not in (*_AS_GPTQ, *_AS_AWQ):
        raise unknown(origin, f"auto-round's packing {packing!r}")
    keys = ("bits", "group_size", "sym")
    usual, *others = ({k: s[k] for k in keys if k in s} for s in packed or [entry])
    dynamic = {str(index): settings for index, settings in enumerate(others)}
    declared = replace(GPTQ.parse(usual | {"dynamic": dynamic}, origin), entry=entry)
    if packing in _AS_AWQ:
        return replace(declared, format=AWQ, layout=None, dialect=AUTO_ROUND)
    return replace(declared, layout=GptqLayout(_AS_GPTQ[packing]), dialect=AUTO_ROUND)


def is_modelopt_nvfp4(settings: Any) -> bool:
    return isinstance(settings, Mapping) and _algorithm(settings) in _MODELOPT_SCHEMES


def _algorithm(settings: Entry) -> str:
    return str(settings.get("quant_algo")).upper()


def parse_modelopt(entry: Entry, origin: str) -> Declared:
    """As the compressed-tensors that `conversion.modelopt` makes of its tensors."""
    settings = inner if isinstance(inner := entry.get("quantization"), Mapping) else entry
    if not is_modelopt_nvfp4(settings):
        raise unknown(origin, f"ModelOpt's {_algorithm(settings)}")
    scheme = SCHEMES[_MODELOPT_SCHEMES[_algorithm(settings)]]
    alike = {
        "format": layout_for(scheme).name,
        "config_groups": {"group_0": write_group(scheme, ["Linear"], names_layout=False)},
    }
    return replace(COMPRESSED_TENSORS.parse(alike, origin), entry=entry, dialect=MODELOPT)
