"""What a model that writes down speech is given: its feature extractor's view of a sound."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoFeatureExtractor, PretrainedConfig

from saliq.core.errors import ModelError, first_line

_USUAL_CLIP_SECONDS = 30
_FULL_SCALE = 1 << 15


@functools.lru_cache(maxsize=1)
def _extractor(folder: str) -> Any:
    try:
        return AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises whatever it likes.
        raise ModelError(
            f"{folder} has no feature extractor that can be loaded, and a model that listens needs "
            f"its preprocessor_config.json: {first_line(error)}"
        ) from error


class Listener:
    """Sounds are mono, in 16-bit integers, with `rate` of them a second."""

    def __init__(self, config: PretrainedConfig) -> None:
        self._extractor = _extractor(config.name_or_path)
        self.rate: int = self._extractor.sampling_rate
        self.clip_length: int = getattr(
            self._extractor, "n_samples", _USUAL_CLIP_SECONDS * self.rate
        )

    def features(self, sound: Tensor, device: torch.device | None = None) -> dict[str, Tensor]:
        wave = (sound / _FULL_SCALE).numpy()
        with torch.autocast("cpu", enabled=False):  # It ends in numpy, which has no bfloat16.
            found = self._extractor(wave, sampling_rate=self.rate, return_tensors="pt")
        return {name: own.to(device) for name, own in found.items() if isinstance(own, Tensor)}

    def inputs(
        self, sound: Tensor, ids: Sequence[int], device: torch.device | None = None
    ) -> dict[str, Any]:
        said = torch.tensor([list(ids)], device=device)
        return self.features(sound, device) | {"decoder_input_ids": said, "use_cache": False}

    def noise(self, seed: int = 0) -> Tensor:
        """A second of it."""
        random = torch.Generator().manual_seed(seed)
        return torch.randint(-4000, 4000, (self.rate,), generator=random, dtype=torch.int16)

    def clip_positions(self, positions_of_noise: int) -> int:
        """Of a whole clip. Some extractors pad every sound to that, and some do not."""
        sounds = self.noise(), self.noise().repeat(-(-self.clip_length // self.rate))
        short, long = (max(t.numel() for t in self.features(each).values()) for each in sounds)
        return -(-positions_of_noise * long // short)
