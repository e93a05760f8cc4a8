"""A VILA checkpoint as one model: its language model, fed by its tower."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from saliq.checkpoint.vila import VilaLayout
from saliq.core.errors import ModelError
from saliq.vision.vila.chat import end_of_turn, vila_tokenizer
from saliq.vision.vila.encoder import MediaEncoder, embed
from saliq.vision.vila.settings import UnsupportedVision, read_settings

logger = logging.getLogger(__name__)

_MEDIA_ARGUMENTS = ("pixel_values", "media_layout", "mm_token_type_ids")


class VilaModel(nn.Module):
    """Takes `Prompt.inputs`. Any attribute that it lacks is the language model's."""

    def __init__(self, llm: nn.Module, encoder: MediaEncoder) -> None:
        super().__init__()
        self.llm: Any = llm
        self.media_encoder = encoder
        self.eval()

    @property
    def vision_tower(self) -> nn.Module:
        return self.media_encoder.tower

    @property
    def mm_projector(self) -> nn.Module:
        return self.media_encoder.projector

    @property
    def generation_config(self) -> Any:
        return self.llm.generation_config

    @generation_config.setter
    def generation_config(self, value: Any) -> None:
        self.llm.generation_config = value

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__"):
                raise
            return getattr(super().__getattr__("llm"), name)

    def _take_media(self, ids: Any, arguments: dict[str, Any]) -> Tensor | None:
        """Takes the media out of `arguments`. If there are pixels, gives the embedded prompt."""
        pixels, layout, mask = (arguments.pop(name, None) for name in _MEDIA_ARGUMENTS)
        if pixels is None:
            return None
        return embed(self.llm, ids, mask, self.media_encoder(pixels, layout))

    def forward(self, input_ids: Tensor | None = None, **arguments: Any) -> Any:
        if (embedded := self._take_media(input_ids, arguments)) is not None:
            return self.llm(inputs_embeds=embedded, **arguments)
        return self.llm(input_ids=input_ids, **arguments)

    @torch.no_grad()
    def generate(self, input_ids: Tensor | None = None, **arguments: Any) -> Any:
        """As in transformers, the result starts with `input_ids`."""
        if (embedded := self._take_media(input_ids, arguments)) is not None:
            arguments["inputs_embeds"] = embedded
        return self.llm.generate(input_ids, **arguments)

    def save_pretrained(self, *_: Any, **__: Any) -> None:
        raise ModelError("A VILA model cannot be saved whole. Save its `llm`, or copy its folder.")


def with_vision(llm: Any, layout: VilaLayout, trust_remote_code: bool = False) -> Any:
    """`llm`, loaded from `layout.llm`, with the tower beside it on its device and in its dtype."""
    ends = llm.generation_config.eos_token_id
    known = [] if ends is None else ends if isinstance(ends, list) else [ends]
    closing = end_of_turn(vila_tokenizer(layout, trust_remote_code))
    llm.generation_config.eos_token_id = list(dict.fromkeys([*known, *closing])) or None
    try:
        settings = read_settings(layout)
    except UnsupportedVision as reason:
        logger.warning("%s The model is loaded for text alone.", reason)
        return llm
    return VilaModel(llm, MediaEncoder(layout, settings).load(llm.dtype, llm.device))
