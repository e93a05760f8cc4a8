"""GPTQ checkpoints. Version 1 stores each zero point less one.

That leaves no room for a zero point of 0, and readers disagree on what a wrapped one means. Such
a group is written mirrored, as `(top - q - top) * -s` with `top` the largest code: the same
weights for every reader.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from saliq.core.errors import ModelError
from saliq.core.text import counted
from saliq.core.version import __version__
from saliq.formats import bitstream, group_index
from saliq.formats.awq_gemm import KERNEL_GROUP_SIZES
from saliq.formats.bitstream import WORD_BITS, words_for
from saliq.formats.config_fields import read_bits, read_group_size, unknown
from saliq.formats.format import (
    Declared,
    Entry,
    Format,
    Grid,
    InTransformers,
    InVllm,
    Names,
    Rounding,
    Schemes,
    Sizes,
)
from saliq.formats.layout import Layout, Shapes, Slot, Tensors, group_count
from saliq.formats.name_patterns import (
    ANY_PREFIX,
    MOST_PATTERNS,
    float_roots,
    matching,
    pattern_within,
)
from saliq.formats.vllm_names import as_prefixed, as_run, experts_of
from saliq.schemes import GPTQ_WIDTHS, PER_CHANNEL, STANDARD_GROUP_SIZES
from saliq.schemes.base import Scheme
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.weight import QuantizedWeight

INDEX_PART = "g_idx"
_BLOCK = re.compile(r"^.*?\.\d+\.")
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def _mirror_grid(steps: Tensor, zeros: Tensor, groups: Tensor, top: int) -> tuple[Tensor, Tensor]:
    return torch.where(groups, -steps, steps), torch.where(groups, top - zeros, zeros)


def _mirror(weight: QuantizedWeight, groups: Tensor, top: int) -> QuantizedWeight:
    if not groups.any():
        return weight
    flips = (groups.to(torch.uint8) * top)[..., None]
    codes = (weight.codes.unflatten(1, (-1, weight.group_width)) ^ flips).flatten(1)
    steps, zeros = _mirror_grid(weight.steps, weight.zeros, groups, top)
    return replace(weight, codes=codes, steps=steps, zeros=zeros)


def _is_mirrored(steps: Tensor, zeros: Tensor, top: int) -> Tensor:
    return steps.signbit() & (zeros == top)


@dataclass
class GptqLayout(Layout):
    """The fields say how a file that is being read stores zero points. Version 1 is written."""

    version: int = 1
    borrows: bool = False  # GPTQModel subtracts its ones from whole words, except at 3 bits.

    format = "gptq"
    widths = GPTQ_WIDTHS
    input_multiple = 8

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        groups = group_count(inputs, scheme)
        return {
            "qweight": Slot((words_for(inputs, scheme.bits), outputs), torch.int32),
            "qzeros": Slot((groups, words_for(outputs, scheme.bits)), torch.int32),
            "scales": Slot((groups, outputs), torch.float16),
            INDEX_PART: Slot((inputs,), torch.int32),
        }

    def size(self, shapes: Shapes, bits: int = 4) -> tuple[int, int, int]:
        words, outputs = shapes["qweight"]
        return outputs, words * WORD_BITS // bits, shapes["scales"][0]

    def bits_of(self, shapes: Shapes, stated_inputs: int | None) -> int | None:
        outputs, words = shapes["qweight"][1], (shapes.get("qzeros") or (0,))[-1]
        return next((bits for bits in self.widths if outputs * bits == words * WORD_BITS), None)

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        weight = _mirror(weight, weight.zeros == 0, scheme.max_code)
        codes, index = group_index.as_stored(weight)
        return {
            "qweight": bitstream.pack(codes, scheme.bits).T.contiguous(),
            "qzeros": bitstream.pack(weight.zeros.T - 1, scheme.bits),
            "scales": self.stored_steps(weight.steps).T.contiguous(),
            INDEX_PART: index,
        }

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        steps, zeros = self._stored_grid(tensors, scheme)
        codes = bitstream.unpack(tensors["qweight"].T.contiguous(), scheme.bits)
        stored, top = QuantizedWeight(codes, steps, zeros, scheme.bits), scheme.max_code
        stored = group_index.sorted_by_group(stored, tensors.get(INDEX_PART))
        return _mirror(stored, _is_mirrored(steps, zeros, top), top)

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        (steps, zeros), top = self._stored_grid(tensors, scheme), scheme.max_code
        return _mirror_grid(steps, zeros, _is_mirrored(steps, zeros, top), top)

    def _stored_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        words, bits = tensors["qzeros"], scheme.bits
        if self.version == 2:
            zeros = bitstream.unpack(words, bits)
        elif self.borrows and bits in _ONE_IN_EACH_FIELD:
            zeros = bitstream.unpack(words + _ONE_IN_EACH_FIELD[bits], bits)
        else:
            zeros = (bitstream.unpack(words, bits) + 1) & scheme.max_code
        return tensors["scales"].T, zeros.T


def _overrides(entry: Entry) -> dict[str, dict[str, Any]]:
    """The settings that replace the entry's own in the layers that each pattern matches."""
    dynamic = entry.get("dynamic")
    return {
        pattern.removeprefix("+:"): settings
        for pattern, settings in (dynamic.items() if isinstance(dynamic, dict) else ())
        if isinstance(settings, dict) and not pattern.startswith("-:")
    }


def _exceptions(entry: Entry) -> list[str]:
    """The patterns of the layers that are float, whatever `_listed` says."""
    patterns = dynamic if isinstance(dynamic := entry.get("dynamic"), dict) else ()
    return [pattern.removeprefix("-:") for pattern in patterns if pattern.startswith("-:")]


def _listed(entry: Entry) -> list[str]:
    """The names within a block of the packed layers. Empty if the entry has no such list."""
    listed = entry.get("modules_in_block_to_quantize")
    groups = listed if isinstance(listed, list) else []
    return [str(name) for group in groups for name in (group if type(group) is list else [group])]


def _pattern(name: str) -> str:
    """vLLM matches it against its own name for the joined layer, and GPTQModel against ours."""
    spellings = {name, as_prefixed(as_run(name))}
    return f"{ANY_PREFIX}({'|'.join(map(re.escape, sorted(spellings)))})$"


class Gptq(Format):
    name, layout = "gptq", GptqLayout()
    widths = GPTQ_WIDTHS
    prefers_symmetric = True  # vLLM reads no other kind.
    has_group_sizes = has_group_index = True
    has_entry = True
    entry_file = "quantize_config.json"
    transformers = InTransformers(
        packages=("gptqmodel", "optimum"),
        group_sizes=(*KERNEL_GROUP_SIZES, 256, 512, 1024),
        cpu_output_tile=16,
        ignores_row_zeros=True,
        has_one_width=True,
        packs_blocks_alike=True,
        loads_conv1d=True,
    )
    vllm = InVllm(
        loads=True,
        required_keys=(("bits",), ("group_size",), ("desc_act",), ("sym",)),
        symmetric_widths=(4, 8),
        matches_joined_names=True,
        needs_head_listed=True,
        packs_all_odd_experts=True,
    )

    def scheme_notes(self, schemes: Collection[Scheme]) -> list[str]:
        if all(scheme.symmetric for scheme in schemes):
            return []
        return [
            "GPTQModel.load refuses GPTQ files with zero points unless it wrote them. "
            "transformers reads them through gptqmodel."
        ]

    def stored_schemes(self, layers: Sizes, schemes: Schemes) -> dict[str, Scheme]:
        """gptqmodel ignores the zero point of a whole row, so groups repeat it."""
        whole = {layer: own for layer, own in schemes.items() if own.group_size == PER_CHANNEL}
        if not all(own.symmetric for own in whole.values()):
            for size in STANDARD_GROUP_SIZES:
                if all(layers[layer][1] % size == 0 for layer in whole):
                    return {**schemes, **{n: replace(s, group_size=size) for n, s in whole.items()}}
        return dict(schemes)

    def rounding_notes(self, rounding: Rounding) -> list[str]:
        if not rounding.zeros_of_0:
            return []
        return [
            "GPTQ cannot store a zero point of 0. Groups with one are written mirrored, with "
            f"negative steps and the same weights: {counted(rounding.zeros_of_0, 'group')}."
        ]

    def parse(self, entry: Entry, origin: str) -> Declared:
        usual = {"bits": entry.get("bits", IntegerScheme.bits), "sym": entry.get("sym", True)}
        widths: dict[int, bool] = {}
        for settings in (usual | each for each in ({}, *_overrides(entry).values())):
            bits = read_bits(settings["bits"], origin, GPTQ_WIDTHS)
            widths[bits] = widths.get(bits, True) and bool(settings["sym"])
        layout = str(entry.get("checkpoint_format") or entry.get("format") or "gptq").lower()
        if entry.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            raise unknown(origin, f"the GPTQ layout {layout!r}")
        if entry.get("rotation"):
            raise unknown(origin, "a rotation")
        version = 2 if layout == "gptq_v2" else 1
        stated = (each.get("group_size") for each in (entry, *_overrides(entry).values()))
        sizes = tuple(dict.fromkeys(filter(None, (read_group_size(s, origin) for s in stated))))
        return Declared(
            self,
            entry,
            read_group_size(entry.get("group_size"), origin) if len(sizes) < 2 else None,
            symmetric=bool(entry.get("sym", True)),
            layout=GptqLayout(version, borrows="gptqmodel:" in str(entry.get("meta"))),
            widths=widths,
            group_sizes=sizes if len(sizes) > 1 else (),
        )

    def make_entry(
        self, scheme: Scheme, packed: Names, floats: Names, named: Schemes
    ) -> dict[str, Any]:
        within_block = sorted({_BLOCK.sub("", name) for name in packed})
        entry: dict[str, Any] = {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            "bits": scheme.bits,
            "group_size": scheme.group_size,
            "sym": scheme.symmetric,
            "desc_act": scheme.is_reordered,
            "modules_in_block_to_quantize": [within_block],
            "meta": {"quantizer": [f"saliq:{__version__}"]},
        }
        # That list cannot leave out a layer in only some of the blocks, nor any experts.
        roots = float_roots(packed, floats)
        starts, ends = tuple(f"{root.removesuffix('.')}." for root in roots), tuple(within_block)
        alone = [name for name in floats if name.endswith(ends) and not name.startswith(starts)]
        exceptions = [*map(pattern_within, roots), *map(_pattern, alone)]
        dynamic: dict[str, Any] = {f"-:{pattern}": {} for pattern in sorted(exceptions)}
        for name, own in sorted(named.items()):
            if own != scheme:
                size = {} if own.group_size == scheme.group_size else {"group_size": own.group_size}
                dynamic[f"+:{_pattern(name)}"] = {"bits": own.bits, "sym": own.symmetric} | size
        if dynamic:
            entry["dynamic"] = dynamic
        return entry

    def is_reordered(self, entry: Entry) -> bool:
        settings = [{**entry, **override} for override in ({}, *_overrides(entry).values())]
        return any(s.get("desc_act") and s.get("group_size") != PER_CHANNEL for s in settings)

    def floats_in_transformers(self, declared: Declared, names: Names) -> set[str]:
        ends = tuple(_listed(declared.entry))
        return {name for name in names if ends and not name.endswith(ends)}

    def floats_in_vllm(self, declared: Declared, names: Names, packed: Names) -> set[str]:
        """The list decides for linears alone. The exceptions are matched against joined layers."""
        listed = _listed(declared.entry) or packed
        linears = [name for name in names if not experts_of(name)]
        unlisted = {name for name in linears if not any(part in name for part in listed)}
        joined = {name: as_prefixed(as_run(name)) for name in names}
        modules = set(joined.values())
        excepted = set().union(*(matching(p, modules) for p in _exceptions(declared.entry)))
        return unlisted | {name for name in names if joined[name] in excepted}

    def named_grids(self, entry: Entry, names: Names) -> dict[str, Grid]:
        if len(overrides := _overrides(entry)) > MOST_PATTERNS:
            raise ModelError(f"The configuration has more than {MOST_PATTERNS:,} patterns.")
        found: dict[str, Grid] = {}
        for pattern, settings in overrides.items():
            if "bits" in settings:
                grid = settings["bits"], None
                found = dict.fromkeys(matching(pattern, names), grid) | found
        return found
