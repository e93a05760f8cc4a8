"""Mixtures that are released with 4-bit experts, seen as the floats that those stand for.

gpt-oss comes as MXFP4, and Kimi K2 as compressed-tensors' integers. Neither has a float original.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from saliq.checkpoint.weight_files import TensorInfo
from saliq.checkpoint.weights import View, Weights
from saliq.core.errors import ModelError
from saliq.core.names import CONFIG_FILE, RECORD_FILE, REPORT_FILE
from saliq.formats import bitstream
from saliq.formats.compressed_tensors import config_groups
from saliq.source.fp8 import decoded_dtype, quantization_entry

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MX_BYTES = 16  # of a block: 32 values
_BITS, _PER_WORD = 4, 8
_OF_AN_EXPERT = re.compile(r"\.experts\.\d+\.")
_SLAB = 1 << 20  # values decoded at a time


def _misshapen(key: str, info: TensorInfo, expected: str) -> ModelError:
    return ModelError(f"The tensor {key} is {info.dtype} {list(info.shape)}, not {expected}.")


def _beside(key: str, other: str, weights: Weights) -> TensorInfo:
    if other not in weights.tensors:
        raise ModelError(
            f"The tensor {other}, which {key} needs, is missing from {weights.folder}."
        )
    return weights.tensors[other]


@dataclass(frozen=True)
class _Mxfp4:
    """A stack of experts: `[experts, out, blocks, 16]` bytes, and a power of two for each block."""

    parts: tuple[str, ...]
    shape: tuple[int, ...]

    NAME, CODES, DECODED = "MXFP4", "_blocks", ""
    CAN_BE_RUN = False  # by saliq, as it is

    @classmethod
    def of(cls, key: str, weights: Weights) -> "_Mxfp4":
        scales_key = key.removesuffix(cls.CODES) + "_scales"
        codes, scales = weights.tensors[key], _beside(key, scales_key, weights)
        if codes.dtype != torch.uint8 or codes.shape[3:] != (_MX_BYTES,):
            raise _misshapen(key, codes, f"bytes [experts, outputs, blocks, {_MX_BYTES}]")
        if (
            scales.dtype not in (torch.uint8, torch.float8_e8m0fnu)
            or scales.shape != codes.shape[:3]
        ):
            raise _misshapen(scales_key, scales, f"exponents {list(codes.shape[:3])}")
        experts, outputs, blocks, _ = codes.shape
        return cls((key, scales_key), (experts, blocks * 2 * _MX_BYTES, outputs))

    def decode(self, tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
        levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)])
        pairs = torch.cartesian_prod(levels, levels).flip(1)  # by byte; its low half comes first
        decoded = torch.empty(self.shape, dtype=dtype)
        for codes, exponents, result in zip(*tensors, decoded, strict=True):
            steps = exponents.view(torch.float8_e8m0fnu).float()  # 255 is NaN, and is refused.
            values = pairs.index_select(0, codes.flatten().int()).view(*steps.shape, -1)
            result.copy_(values.mul_(steps[..., None]).flatten(1).T)
        return decoded


@dataclass(frozen=True)
class _Int4:
    """One linear in `pack-quantized`, with or without zero points."""

    parts: tuple[str, ...]
    shape: tuple[int, ...]

    NAME, CODES, DECODED = "INT4", ".weight_packed", ".weight"
    CAN_BE_RUN = True

    @classmethod
    def of(cls, key: str, weights: Weights) -> "_Int4":
        module = key.removesuffix(cls.CODES)
        parts = [key, *(f"{module}.weight_{part}" for part in ("scale", "shape"))]
        codes, steps, _ = (_beside(key, part, weights) for part in parts)
        if codes.dtype != torch.int32 or len(codes.shape) != 2:
            raise _misshapen(key, codes, "a matrix of int32")
        outputs, inputs = codes.shape[0], codes.shape[1] * _PER_WORD
        groups = steps.shape[1] if steps.shape[:-1] == (outputs,) else 0
        if not (groups and steps.dtype.is_floating_point) or inputs % groups:
            raise _misshapen(parts[1], steps, f"a step for each group of {[outputs, inputs]}")
        if zeros := weights.tensors.get(zeros_key := f"{module}.weight_zero_point"):
            if (zeros.dtype, zeros.shape) != (torch.int32, (-(-outputs // _PER_WORD), groups)):
                raise _misshapen(zeros_key, zeros, "packed zero points")
            parts.append(zeros_key)
        if f"{module}.weight_g_idx" in weights.tensors:
            raise ModelError(
                f"{weights.folder} is already quantized, with its inputs reordered (it holds "
                f"{module}.weight_g_idx). Start from the original model."
            )
        return cls(tuple(parts), (outputs, inputs))

    def decode(self, tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
        words, steps, stated, *packed_zeros = tensors
        if tuple(stated.tolist()) != self.shape:
            raise ModelError(
                f"The tensor {self.parts[2]} says {stated.tolist()}, but the codes beside it are "
                f"{list(self.shape)}."
            )
        zeros = torch.tensor(1 << _BITS - 1).expand(steps.shape)
        if packed_zeros:
            zeros = bitstream.unpack(packed_zeros[0].T.contiguous(), _BITS)[:, : len(words)].T
        decoded = torch.empty(self.shape, dtype=dtype)
        at_once = max(_SLAB // self.shape[1], 1)
        for start in range(0, len(words), at_once):
            rows = slice(start, start + at_once)
            codes = bitstream.unpack(words[rows], _BITS).unflatten(1, (steps.shape[1], -1)).float()
            values = codes.sub_(zeros[rows, :, None]).mul_(steps[rows, :, None])
            decoded[rows] = values.to(steps.dtype).flatten(1)  # Loaders multiply in that type.
        return decoded


Kind = type[_Mxfp4] | type[_Int4]


def _is_mxfp4(stored: Mapping[str, Any]) -> bool:
    entry = quantization_entry(stored)
    return isinstance(entry, dict) and entry.get("quant_method") == "mxfp4"


def _is_int4(stored: Mapping[str, Any]) -> bool:
    entry = quantization_entry(stored)
    if not isinstance(entry, dict) or entry.get("quant_method") != "compressed-tensors":
        return False
    settings = [group["weights"] for group in config_groups(entry)]
    kinds = [(weights.get("type", "int"), weights.get("num_bits")) for weights in settings]
    is_rotated = entry.get("transform_config")
    return bool(kinds) and all(kind == ("int", 4) for kind in kinds) and not is_rotated


def declared_kind(stored: Mapping[str, Any], folder: Path) -> Kind | None:
    """saliq's own results have originals, whatever layers they pack."""
    if any((folder / name).is_file() for name in (REPORT_FILE, RECORD_FILE)):
        return None
    return _Mxfp4 if _is_mxfp4(stored) else _Int4 if _is_int4(stored) else None


def packs_only_experts(kind: Kind, weights: Weights) -> bool:
    """A model with other layers in 4 bits was quantized afterwards, and so has an original."""
    keys = [key for key in weights.tensors if key.endswith(kind.CODES)]
    return bool(keys) and (kind is _Mxfp4 or all(map(_OF_AN_EXPERT.search, keys)))


class DecodedExperts(View):
    """`base` with its 4-bit tensors in the model's own type, and without their scales."""

    def __init__(self, base: Weights, stored_config: Mapping[str, Any], kind: Kind) -> None:
        super().__init__(base)
        self.dtype, self.kind = decoded_dtype(stored_config, base), kind
        self.coded: dict[str, _Mxfp4 | _Int4] = {}
        for key, info in base.tensors.items():
            if key.endswith(kind.CODES):
                name = key.removesuffix(kind.CODES) + kind.DECODED
                coded = self.coded[name] = kind.of(key, base)
                for part in coded.parts:
                    del self.tensors[part]
                self.tensors[name] = TensorInfo(coded.shape, self.dtype, info.file)

    @property
    def files(self) -> list[Path]:
        return [*self.base.files, self.folder / CONFIG_FILE]  # It gives the type.

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        names = list(names)
        parts = {name: self.coded[name].parts if name in self.coded else (name,) for name in names}
        stored = self.base.read([key for keys in parts.values() for key in keys])
        return {
            name: self.coded[name].decode([stored[key] for key in keys], self.dtype)
            if name in self.coded
            else stored[name]
            for name, keys in parts.items()
        }
