"""AWQ as the engines read it, and the entry that AutoAWQ's other layouts share with it.

The `gemm` layout has eight 4-bit codes of neighbouring outputs in each int32.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from saliq.formats.config_fields import read_bits, read_group_size, read_names, unknown
from saliq.formats.format import Declared, Entry, Format, InTransformers, InVllm, Names, Schemes
from saliq.formats.layout import Layout, Shapes, Slot, Tensors, group_count
from saliq.formats.name_patterns import float_roots, matching
from saliq.formats.vllm_names import as_run, experts_of
from saliq.schemes import PER_CHANNEL
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight

BITS = 4
CODES_PER_WORD = 8
TENSOR_NAMES = ("qweight", "qzeros", "scales")
KERNEL_GROUP_SIZES = (PER_CHANNEL, 16, 32, 64, 128)  # gptqmodel's
_PLAIN_NAME = re.compile(r"[\w.]*")


def _pack(codes: Tensor) -> Tensor:
    # A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7 from its lowest nibble up.
    quads = codes.clone(memory_format=torch.contiguous_format).view(-1).view(torch.int32)
    # The two low bytes of each then have its outputs 0 and 2, and 1 and 3.
    pairs = (quads | quads >> 12).view(torch.uint8).view(len(codes), -1, 8)
    return torch.stack([pairs[..., at] for at in (0, 4, 1, 5)], -1).flatten(1).view(torch.int32)


def _unpack(words: Tensor) -> Tensor:
    rows = len(words)
    packed = words.reshape(-1).view(torch.uint8).view(rows, -1, 2, 2).transpose(2, 3)
    return torch.stack((packed & 15, packed >> 4), dim=3).reshape(rows, -1)


def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
    """One layer's tensors, keyed by the last part of their names."""
    return {
        "qweight": _pack(weight.codes.T),
        "qzeros": _pack(weight.zeros.T),
        "scales": weight.steps.T.to(torch.float16).contiguous(),
    }


def decode(tensors: Mapping[str, Tensor]) -> QuantizedWeight:
    return QuantizedWeight(
        codes=_unpack(tensors["qweight"]).T,
        steps=tensors["scales"].T,
        zeros=_unpack(tensors["qzeros"]).T,
    )


def encoded_bytes(out_features: int, in_features: int, scheme: Scheme) -> int:
    groups = in_features // scheme.group_width(in_features)
    return (in_features + groups) * out_features // 2 + 2 * groups * out_features


def quantization_config(scheme: Scheme, float_modules: Iterable[str]) -> dict[str, Any]:
    """The entry of `config.json` that loaders read."""
    return {
        "quant_method": "awq",
        "bits": scheme.bits,
        "group_size": scheme.group_size,
        # The tensors hold zero points in any case, and engines keep their fast kernels for `true`.
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": sorted(set(float_modules)) or None,
    }


class Gemm(Layout):
    format = "awq"

    def slots(self, outputs: int, inputs: int, scheme: Scheme) -> dict[str, Slot]:
        groups, words = group_count(inputs, scheme), outputs // CODES_PER_WORD
        return {
            "qweight": Slot((inputs, words), torch.int32),
            "qzeros": Slot((groups, words), torch.int32),
            "scales": Slot((groups, outputs), torch.float16),
        }

    def size(self, shapes: Shapes, bits: int = 4) -> tuple[int, int, int]:
        inputs, words = shapes["qweight"]
        return words * CODES_PER_WORD, inputs, shapes["scales"][0]

    def encode(self, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        return encode(weight)

    def decode(self, tensors: Tensors, scheme: Scheme) -> QuantizedWeight:
        return decode(tensors)

    def decode_grid(self, tensors: Tensors, scheme: Scheme) -> tuple[Tensor, Tensor]:
        return tensors["scales"].T, _unpack(tensors["qzeros"]).T


def _has_plain_match(name: str, patterns: set[str]) -> bool:
    dots = [place for place, letter in enumerate(name) if letter == "."]
    starts = [name[: place + after] for place in dots for after in (0, 1)]
    ends = [name[place:] for place in range(len(name) + 1)]
    return not patterns.isdisjoint(starts + ends)


class AutoAwq(Format):
    """Any of its layouts. The entry's `version` tells them apart."""

    version: str
    widths = (BITS,)
    has_entry = True
    transformers = InTransformers(
        packages=("gptqmodel",),
        group_sizes=KERNEL_GROUP_SIZES,
        skips_float32_modules=True,
        expects_divisors=True,
        has_saliq_loader=True,
    )
    vllm = InVllm(stops_at_split_experts=True)

    @staticmethod
    def parse(entry: Entry, origin: str, versions: Mapping[str, Format]) -> Declared:
        bits = read_bits(entry.get("bits", entry.get("w_bit", BITS)), origin, (BITS,))
        symmetric = not entry.get("zero_point", True)
        # transformers 5 writes `format` where AutoAWQ writes `version`.
        version = str(entry.get("version") or entry.get("format") or "gemm").lower()
        if entry.get("backend") == "llm-awq":
            version = "llm-awq"
        if version not in versions:
            raise unknown(origin, f"the layout {version!r}")
        return Declared(
            versions[version],
            entry,
            read_group_size(entry.get("group_size", entry.get("q_group_size")), origin),
            symmetric,
            widths={bits: symmetric},
            skipped=read_names(entry, "modules_to_not_convert", origin),
        )

    def make_entry(
        self, scheme: Scheme, packed: Names, floats: Names, named: Schemes
    ) -> dict[str, Any]:
        listed = [*(experts_of(name) or name for name in floats), *float_roots(packed, floats)]
        return quantization_config(scheme, listed) | {"version": self.version}

    def floats_in_transformers(self, declared: Declared, names: Names) -> set[str]:
        """A pattern matches from the start to a dot, or is a plain suffix."""
        plain = set(filter(_PLAIN_NAME.fullmatch, declared.skipped))
        found = {name for name in names if _has_plain_match(name, plain)}
        for pattern in set(declared.skipped) - plain:
            found |= matching(rf"(?:{pattern})(?:(?<=\.)|(?=\.|$))", names)
        return found


class Awq(AutoAwq):
    name, version, layout = "awq", "gemm", Gemm()
    transformers = replace(AutoAwq.transformers, cpu_output_tile=16)
    vllm = InVllm(
        loads=True,
        required_keys=(("bits", "w_bit"), ("group_size", "q_group_size"), ("zero_point",)),
        wants_zero_point=True,
        needs_expert_groups=True,
        stops_at_split_experts=True,
    )

    def floats_in_vllm(self, declared: Declared, names: Names, packed: Names) -> set[str]:
        """Any part of a name matches. With nothing listed, it goes by the tensors' types."""
        if not (listed := set(declared.skipped)):
            return set(names).difference(packed)
        # A module of experts is matched whole.
        spellings = {n: as_run(n) if experts_of(n) else f"{n}\n{as_run(n)}" for n in names}
        found = {text for text in set(spellings.values()) if any(part in text for part in listed)}
        return {name for name, text in spellings.items() if text in found}
