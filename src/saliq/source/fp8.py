"""Weights stored as 8-bit floats with scales, seen as the floats that they stand for."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from saliq.checkpoint.weights import View, Weights
from saliq.core.errors import ModelError
from saliq.core.names import CONFIG_FILE
from saliq.formats.compressed_tensors import config_groups

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_ENTRY_NAMES = ("quantization_config", "compression_config")
_DEFAULT_BLOCK = (128, 128)
_SLAB = 1 << 20  # values decoded at a time
# Ranges of activations, kept beside an FP8 weight, and of the KV cache, kept near it.
_ACTIVATION_SCALES = ("activation_scale", "input_scale", "input_scale_ub", "output_scale")
_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale")

BlockShape = tuple[int, int]


def quantization_entry(stored: Mapping[str, Any]) -> Any:
    """What a config says of its quantization, or `None`. Some multimodal models nest it."""
    holders = [stored, *(value for value in stored.values() if isinstance(value, dict))]
    return next(filter(None, (h.get(name) for h in holders for name in _ENTRY_NAMES)), None)


def without_quantization(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in stored.items()
        if key not in _ENTRY_NAMES
    }


def is_fp8(stored: Mapping[str, Any]) -> bool:
    """Whether a config declares weights that are FP8 values times scales, and no more."""
    entry = quantization_entry(stored)
    if not isinstance(entry, dict):
        return False
    if entry.get("quant_method") == "compressed-tensors":
        settings = [group["weights"] for group in config_groups(entry)]
        kinds = [(weights.get("type"), weights.get("num_bits")) for weights in settings]
        is_rotated = entry.get("transform_config")
        return bool(kinds) and all(kind == ("float", 8) for kind in kinds) and not is_rotated
    return entry.get("quant_method") in ("fp8", "fbgemm_fp8") or entry.get("quant_algo") == "FP8"


def holds_scaled_fp8(weights: Weights) -> bool:
    tensors = weights.tensors
    return any(info.dtype in _FP8 and _scale_key(key, tensors) for key, info in tensors.items())


def _declared_blocks(stored: Mapping[str, Any], folder: Path) -> list[BlockShape]:
    entry = quantization_entry(stored) or {}
    declared = [entry.get("weight_block_size")]
    for weights in (each["weights"] for each in config_groups(entry)):
        group = weights.get("group_size")
        declared += [weights.get("block_structure"), None if group in (None, -1) else [1, group]]
    blocks = []
    for block in filter(None, declared):
        if not (
            isinstance(block, list)
            and len(block) == 2
            and all(type(side) is int and 0 < side < 1 << 31 for side in block)
        ):
            raise ModelError(f"{folder / CONFIG_FILE} gives the impossible FP8 block {block!r}.")
        blocks.append((block[0], block[1]))
    return blocks or [_DEFAULT_BLOCK]


def _scale_key(key: str, tensors: Mapping[str, object]) -> str | None:
    # Despite its name, `weight_scale_inv` multiplies, as the others do.
    candidates = (f"{key}_scale_inv", f"{key}_scale", key.removesuffix("weight") + "scale")
    return next((name for name in candidates if name in tensors), None)


def decoded_dtype(stored: Mapping[str, Any], weights: Weights) -> torch.dtype:
    """The model's own type, as transformers would decode to."""
    if (named := str(stored.get("dtype") or stored.get("torch_dtype"))) in _FLOATS:
        return _FLOATS[named]
    floats = [info for info in weights.tensors.values() if info.dtype in _FLOATS.values()]
    return max(floats, key=lambda info: info.count).dtype if floats else torch.bfloat16


def _grid(scale_shape: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    """A scale's shape with an axis for each of its weight's."""
    if math.prod(scale_shape) == 1:
        return (1,) * ndim
    return scale_shape + (1,) * (ndim - len(scale_shape))


def _block_of(
    shape: tuple[int, ...], grid: tuple[int, ...], blocks: list[BlockShape]
) -> BlockShape | None:
    """Never found by division alone: 2 scales for 192 rows mean 128 and 64, not 96 and 96."""
    if len(shape) < 2 or len(grid) != len(shape) or 0 in shape:
        return None
    if grid[:-2] not in (shape[:-2], (1,) * (len(shape) - 2)):
        return None
    rows, columns = shape[-2:]
    for height, width in (*blocks, (rows, columns), (1, columns), (rows, 1)):
        if grid[-2:] == (math.ceil(rows / height), math.ceil(columns / width)):
            return height, width
    return None


def _decode(values: Tensor, scales: Tensor, block: BlockShape, dtype: torch.dtype) -> Tensor:
    if scales.dtype == torch.uint8:  # Powers of two, stored as biased exponents.
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float().reshape(_grid(tuple(scales.shape), values.ndim))
    rows, columns = values.shape[-2:]
    grids = scales.expand(*values.shape[:-2], -1, -1).reshape(-1, *scales.shape[-2:])
    grid_rows, grid_columns = torch.arange(rows) // block[0], torch.arange(columns) // block[1]
    matrices = values.reshape(-1, rows, columns)
    decoded = torch.empty(matrices.shape, dtype=dtype)
    step = max(_SLAB // columns, 1)
    for matrix, grid, result in zip(matrices, grids, decoded, strict=True):
        for start in range(0, rows, step):
            slab = slice(start, start + step)
            used, places = grid_rows[slab].unique_consecutive(return_inverse=True)
            result[slab] = matrix[slab].float().mul_(grid[used][:, grid_columns][places])
    return decoded.view(values.shape)


class DecodedWeights(View):
    """`base` with its FP8 tensors in the model's own type, and without their scales."""

    def __init__(self, base: Weights, stored_config: Mapping[str, Any]) -> None:
        super().__init__(base)
        self.dtype = decoded_dtype(stored_config, base)
        self.scaled: dict[str, tuple[str, BlockShape]] = {}
        blocks = _declared_blocks(stored_config, base.folder)
        for key, info in base.tensors.items():
            if info.dtype in _FP8:
                self.scaled[key] = self._scale_of(key, blocks)
                self.tensors[key] = replace(info, dtype=self.dtype)
        for scale, _ in self.scaled.values():
            self.tensors.pop(scale, None)
        self._drop_activation_scales()
        self._refuse_leftovers()

    def _scale_of(self, key: str, blocks: list[BlockShape]) -> tuple[str, BlockShape]:
        tensors = self.base.tensors
        if (scale := _scale_key(key, tensors)) is None:
            raise ModelError(
                f"The tensor {key} is FP8, but its scale ({key}_scale_inv or {key}_scale) "
                f"is missing from {self.folder}."
            )
        shape, found = tensors[key].shape, tensors[scale]
        block = _block_of(shape, _grid(found.shape, len(shape)), blocks)
        if block is None or not (found.dtype.is_floating_point or found.dtype == torch.uint8):
            raise ModelError(
                f"The tensor {scale} is {found.dtype} {list(found.shape)}, which is not a scale "
                f"for {list(shape)}: whole, by channel, or in blocks of {list(blocks[0])}."
            )
        return scale, block

    def _drop_activation_scales(self) -> None:
        for key in self.scaled:
            for name in _ACTIVATION_SCALES:
                self.tensors.pop(f"{key.rpartition('.')[0]}.{name}", None)
                self.tensors.pop(f"{key}_{name}", None)
        for key in [key for key in self.tensors if key.rpartition(".")[2] in _CACHE_SCALES]:
            del self.tensors[key]

    def _refuse_leftovers(self) -> None:
        """Zero points, input scalings and the like would change what the weights mean."""
        for key in self.tensors:
            module, _, leaf = key.rpartition(".")
            is_beside_fp8 = f"{module}.weight" in self.scaled and leaf not in ("weight", "bias")
            if is_beside_fp8 or leaf in ("weight_scale", "weight_scale_inv"):
                raise ModelError(
                    f"{self.folder} is already quantized, and not as FP8 values times scales "
                    f"alone (it holds {key}). Start from the original model."
                )

    @property
    def files(self) -> list[Path]:
        return [*self.base.files, self.folder / CONFIG_FILE]  # It gives the block and the type.

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        names = list(names)
        scales = [self.scaled[name][0] for name in names if name in self.scaled]
        stored = self.base.read([*names, *scales])
        tensors = {name: stored[name] for name in names}
        for name in tensors.keys() & self.scaled.keys():
            scale, block = self.scaled[name]
            tensors[name] = _decode(stored[name], stored[scale], block, self.dtype)
        return tensors
