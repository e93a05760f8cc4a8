"""MLX's affine layout, for mlx-lm: a row's codes side by side, with steps and minima as floats."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from saliq.core.errors import ModelError, SettingsError
from saliq.formats import bitstream
from saliq.formats.bitstream import WORD_BITS, words_for
from saliq.formats.config_fields import read_bits, read_group_size, unknown
from saliq.formats.format import Declared, Dialect, Entry, Format, Names, Rounding, Schemes
from saliq.formats.layout import Layout, Shapes, Slot, Tensors, group_count
from saliq.schemes import STANDARD_GROUP_SIZES, WIDTHS
from saliq.schemes.affine import Affine, zeros_of
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight

CONFIG_KEY = "quantization"  # It repeats the entry, and is the one that mlx-lm reads.
MINIMA_PART = "biases"
STACKED = "switch_mlp"
# Those whose tensors mlx-lm takes under transformers' names, but for the stacking of experts.
MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "granite"),
    *("mixtral", "qwen2_moe", "qwen3_moe"),
)
_MIXTRAL_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(\w+)")
_ONLY_MLX = Dialect(
    "MLX",
    dict.fromkeys(("transformers", "vllm"), "It cannot load MLX's checkpoints."),
    refused_by=("transformers", "vllm"),
)


def stacked_name(layer: str) -> str:
    """Of the layer that holds this one, if it is an expert's."""
    found = _EXPERT.fullmatch(layer)
    return f"{found[1]}.{STACKED}.{_MIXTRAL_NAMES.get(found[3], found[3])}" if found else layer


def expert_name(stack: str, index: int) -> str:
    parent, _, projection = stack.rpartition(f".{STACKED}.")
    if parent.endswith("block_sparse_moe"):
        projection = {own: name for name, own in _MIXTRAL_NAMES.items()}.get(projection, projection)
    return f"{parent}.experts.{index}.{projection}"


def dtype_for(config: Mapping[str, Any]) -> torch.dtype:
    """Steps in another 16-bit type than the model's would make MLX compute in float32."""
    named = config.get("dtype") or config.get("torch_dtype")
    return torch.bfloat16 if named == "bfloat16" else torch.float16


def check_model_type(model_type: object) -> None:
    if model_type not in MODEL_TYPES:
        raise SettingsError(
            f"The format mlx is written for {', '.join(MODEL_TYPES)}, and not for {model_type}."
        )


class AffineLayout(Layout):
    format = "mlx"
    codes_part = "weight"
    widths = WIDTHS
    output_multiple = 1

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        grid = Slot((outputs, group_count(inputs, scheme)), torch.float16)
        codes = Slot((outputs, words_for(inputs, scheme.bits)), torch.uint32)
        return {"weight": codes, "scales": grid, MINIMA_PART: grid}

    def size(self, shapes: Shapes, bits: int = 4) -> tuple[int, int, int]:
        outputs, words = shapes["weight"]
        return outputs, words * WORD_BITS // bits, shapes["scales"][1]

    def obstacle(self, outputs: int, inputs: int, scheme: Scheme) -> str | None:
        if scheme.group_size not in STANDARD_GROUP_SIZES:
            return f"its group size is {scheme.group_size}, and not 32, 64 or 128"
        return super().obstacle(outputs, inputs, scheme)

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        assert isinstance(scheme, Affine)
        weight = replace(weight, steps=weight.steps.to(scheme.dtype))
        return {
            "weight": bitstream.pack(weight.codes, scheme.bits).view(torch.uint32),
            "scales": weight.steps.contiguous(),
            MINIMA_PART: scheme.minima(weight).contiguous(),
        }

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        codes = bitstream.unpack(tensors["weight"].view(torch.int32), scheme.bits)
        return scheme.holding(codes, *self.decode_grid(tensors, scheme))

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        steps, minima = tensors["scales"], tensors[MINIMA_PART]
        if not minima.isfinite().all():
            raise ValueError(f"its {MINIMA_PART} hold NaN or infinite values")
        if ((steps == 0) & (minima != 0)).any():
            raise ValueError("a group has the step 0 beside another minimum than 0")
        return steps, zeros_of(minima, steps)


def _scheme(settings: Entry, origin: str) -> Affine:
    if (mode := settings.get("mode", "affine")) != "affine":
        raise unknown(origin, f"MLX's mode {mode!r}")
    if (size := read_group_size(settings.get("group_size"), origin)) is None:
        raise ModelError(f"{origin} gives no group size.")
    return Affine(read_bits(settings.get("bits"), origin), size)


def _settings(scheme: Scheme) -> dict[str, Any]:
    return {"group_size": scheme.group_size, "bits": scheme.bits, "mode": "affine"}


class Mlx(Format):
    name, layout = "mlx", AffineLayout()
    has_group_sizes = packs_embeddings = True
    has_entry = True
    names_head = True
    runner = "mlx-lm", "mlx_lm.chat --model"

    def holds(self, scheme: Scheme) -> bool:
        return isinstance(scheme, Affine)

    def losses(self, rounding: Rounding) -> list[str]:
        if not (error := rounding.step_error + rounding.offset_error):
            return []
        return [
            "Steps and minima are rounded to the model's dtype, which moves weights by up to "
            f"{error:.2g} of a step. `saliq quantize --format mlx` has less error."
        ]

    def parse(self, entry: Entry, origin: str) -> Declared:
        groups = [(_scheme(entry, origin), ("Linear",))]
        groups += [
            (_scheme(own, origin), (layer,))
            for layer, own in entry.items()
            if isinstance(own, dict)
        ]
        widths = {scheme.bits: False for scheme, _ in groups}
        return Declared(self, entry, None, False, widths, groups=tuple(groups), dialect=_ONLY_MLX)

    def declared_schemes(self, declared: Declared, names: Names) -> dict[str, list[Scheme]]:
        (usual, _), *others = declared.groups
        named = {layer: scheme for scheme, (layer,) in others}
        return {name: [named.get(stacked_name(name), usual)] for name in names}

    def make_entry(
        self, scheme: Scheme, packed: Names, floats: Names, named: Schemes
    ) -> dict[str, Any]:
        """mlx-lm takes a layer for packed if it has steps."""
        own = {
            stacked_name(n): _settings(s) for n, s in named.items() if not n.endswith(".experts")
        }
        return _settings(scheme) | dict(sorted(own.items()))
