"""What a model that listens needs beside its weights: a feature extractor, and recordings."""

import wave
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES

from census.specimens import random_text

_RATE, _CLIPS, _SAID_TOKENS = 16_000, 12, 8
# To match the tiny models' sizes.
_SETTINGS: dict[str, dict[str, Any]] = {
    "canary": {"feature_size": 128},
    "whisper": {"chunk_length": 1},
}


def _sound(seed: int) -> Tensor:
    """A second of a few tones, each of which swells and fades."""
    random = torch.Generator().manual_seed(seed)
    pitches, swells = torch.rand(2, 6, 1, generator=random)
    angles = torch.arange(_RATE) * (2 * torch.pi / _RATE)
    return ((angles * 4000 * pitches).sin() * (angles * 8 * swells).sin()).mean(0) / 2


def save_settings(model: PreTrainedModel, folder: Path) -> None:
    model_type = model.config.model_type
    model.generation_config.min_length = 4 * _SAID_TOKENS  # Random weights may end at once.
    model.generation_config.save_pretrained(folder)
    name = FEATURE_EXTRACTOR_MAPPING_NAMES.get(model_type, "Wav2Vec2FeatureExtractor")
    getattr(transformers, name)(**_SETTINGS.get(model_type, {})).save_pretrained(folder)


def recordings(folder: Path) -> Path:
    folder.mkdir()
    for seed in range(_CLIPS):
        with wave.open(str(folder / f"{seed}.wav"), "wb") as file:
            file.setparams((1, 2, _RATE, 0, "NONE", ""))
            file.writeframes((_sound(seed) * 2**15).short().numpy().tobytes())
    return folder


def heard(source: Path, rows: int) -> dict[str, Any]:
    """A model's inputs for sounds that are not among the `recordings`."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    sounds = [_sound(_CLIPS + row).numpy() for row in range(rows)]
    features = extractor(sounds, sampling_rate=_RATE, return_tensors="pt")
    tensors = {name: own for name, own in features.items() if isinstance(own, Tensor)}
    said = random_text(rows, seed=2)[:, :_SAID_TOKENS]
    return {**tensors, "decoder_input_ids": said, "use_cache": False}
