"""The keys of a vision model's second file, which llama.cpp takes as `--mmproj`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from saliq.conversion.llama_cpp.families import PROJECTORS
from saliq.core.errors import ModelError, SettingsError
from saliq.core.files import read_json


def _picture_settings(side_files: Mapping[str, Path]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if path := side_files.get("preprocessor_config.json"):
        found |= read_json(path)
    if path := side_files.get("processor_config.json"):
        found |= read_json(path).get("image_processor") or {}
    return found


def projector_keys(config: Any, side_files: Mapping[str, Path]) -> dict[str, Any]:
    tower, kind = config.vision_config, PROJECTORS[config.model_type]
    pictures = _picture_settings(side_files)
    if tower.hidden_act != "gelu_pytorch_tanh":
        raise SettingsError(f"llama.cpp has no such tower with hidden_act={tower.hidden_act!r}.")
    try:
        keys = {
            f"clip.vision.{name}": [float(value) for value in pictures[name]]
            for name in ("image_mean", "image_std")
        }
    except (KeyError, TypeError, ValueError):
        raise ModelError(
            "A GGUF file needs the model's image_mean and image_std, from preprocessor_config.json."
        ) from None
    if kind == "gemma3":
        merged = tower.image_size // tower.patch_size // math.isqrt(config.mm_tokens_per_image)
        own = {}
    else:
        merged, edge = config.scale_factor, (pictures.get("size") or {}).get("longest_edge")
        own = {"clip.vision.preproc_image_size": edge or tower.image_size}
    return {
        "clip.has_vision_encoder": True,
        "clip.projector_type": kind,
        "clip.use_gelu": True,
        "clip.vision.image_size": tower.image_size,
        "clip.vision.patch_size": tower.patch_size,
        "clip.vision.embedding_length": tower.hidden_size,
        "clip.vision.feed_forward_length": tower.intermediate_size,
        "clip.vision.block_count": tower.num_hidden_layers,
        "clip.vision.attention.head_count": tower.num_attention_heads,
        "clip.vision.attention.layer_norm_epsilon": float(tower.layer_norm_eps),
        "clip.vision.projection_dim": config.get_text_config().hidden_size,
        "clip.vision.projector.scale_factor": merged,
        **keys,
        **own,
    }
