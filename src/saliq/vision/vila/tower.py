"""Loading VILA's tower, float or int8, and running it to the layer whose output is used."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from saliq.checkpoint.weights import Checkpoint
from saliq.core.errors import ModelError
from saliq.hf.skeleton import build_skeleton
from saliq.vision.int8 import to_int8
from saliq.vision.vila.settings import Settings

PREFIX = "vision_model."
INT8_METHOD = "saliq-w8a8"
INT8_FORMAT_VERSION = 1
_TILES_AT_ONCE = 8


class Tower(nn.Module):
    """Built without weights. Its tensors have the names that they have on disk."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        super().__init__()
        config = copy.deepcopy(settings.tower)
        self.is_int8 = _is_int8(vars(config).pop("quantization_config", None), folder)
        config.vision_use_head = False
        config.architectures = ["VisionModel"]
        self.vision_model: Any = build_skeleton(config, trust_remote_code=False)
        self.depth = settings.depth
        self._first_token = int(settings.drops_first_token)
        if self.is_int8:
            to_int8(self.vision_model.get_submodule("encoder"))

    def forward(self, pixels: Tensor, depth: int | None = None) -> Tensor:
        """`[tiles, patches, width]`."""
        model = self.vision_model
        parts = []
        for some in pixels.split(_TILES_AT_ONCE):
            hidden = model.embeddings(some.to(model.embeddings.patch_embedding.weight))
            if hasattr(model, "pre_layrnorm"):  # CLIP's, as transformers spells it
                hidden = model.pre_layrnorm(hidden)
            hidden = self.through_layers(hidden, self.depth if depth is None else depth)
            parts.append(hidden[:, self._first_token :])
        return torch.cat(parts)

    def through_layers(self, hidden: Tensor, depth: int) -> Tensor:
        return through_modules(self.vision_model.encoder, hidden, depth)


def through_modules(encoder: Any, hidden: Tensor, depth: int) -> Tensor:
    for layer in encoder.layers[:depth]:
        hidden = layer(hidden, None)
    return hidden


def _is_int8(entry: Any, folder: Path) -> bool:
    if entry is None:
        return False
    if not isinstance(entry, dict) or entry.get("quant_method") != INT8_METHOD:
        raise ModelError(f"{folder} is quantized in a way that saliq cannot run.")
    if (version := entry.get("format_version")) != INT8_FORMAT_VERSION:
        raise ModelError(
            f"{folder} has int8 format version {version}, and this saliq reads version "
            f"{INT8_FORMAT_VERSION}. Upgrade saliq."
        )
    return True


def stored_keys(module: nn.Module, checkpoint: Checkpoint) -> dict[str, str]:
    """The key on disk of each of `module`'s tensors, which must all be there, in shape."""
    keys = {}
    for name, expected in module.state_dict().items():
        # transformers 5 may save a tower without the prefix.
        key = name if name in checkpoint.tensors else name.removeprefix(PREFIX)
        if (stored := checkpoint.tensors.get(key)) is None:
            raise ModelError(f"The tensor {name} is missing from {checkpoint.folder}.")
        is_codes = expected.dtype == torch.int8
        if stored.shape != tuple(expected.shape) or is_codes != (stored.dtype == torch.int8):
            raise ModelError(
                f"The tensor {key} in {checkpoint.folder} is {stored.dtype} {list(stored.shape)}, "
                f"but the configuration calls for {'int8' if is_codes else 'floats'} "
                f"{list(expected.shape)}."
            )
        keys[name] = key
    return keys


def fill(module: nn.Module, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
    if not module.state_dict():
        return
    checkpoint = Checkpoint(folder)
    keys = stored_keys(module, checkpoint)
    stored = checkpoint.read(keys.values())
    refuse_damaged(stored, folder)
    tensors = {
        name: stored[key].to(device, _running_dtype(name, dtype), copy=True)
        for name, key in keys.items()
    }
    module.load_state_dict(tensors, assign=True)
    module.to(device).eval().requires_grad_(False)


def refuse_damaged(tensors: Mapping[str, Tensor], folder: Path) -> None:
    for key, tensor in tensors.items():
        # The int8 product relies on every code having a negative.
        is_sound = tensor.min() > -128 if tensor.dtype == torch.int8 else tensor.isfinite().all()
        if not is_sound:
            raise ModelError(f"The tensor {key} in {folder} holds values that are out of range.")


def _running_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    return {"weight_int8": torch.int8, "weight_scale": torch.float32}.get(
        name.rpartition(".")[2], dtype
    )
