"""Prompts for VILA: tiles for its tower, and a place in the text for each of their features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from saliq.checkpoint.vila import VilaLayout
from saliq.core.errors import ModelError, SettingsError, first_line
from saliq.core.files import read_json
from saliq.vision.prompts import (
    Message,
    Part,
    Prompt,
    Viewer,
    media_in,
    parts_of,
    render,
    without_placeholders,
)
from saliq.vision.videos import Video
from saliq.vision.vila import tiles
from saliq.vision.vila.chat import IMAGE_TOKEN, MEDIA_TOKENS, VIDEO_TOKEN, vila_tokenizer
from saliq.vision.vila.settings import Framing, Settings, read_settings
from saliq.vision.vila.times import Timestamps

_PROCESSORS = {"siglip_vision_model": "Siglip", "clip_vision_model": "CLIP"}
_FEATURE = -1


@dataclass(frozen=True)
class _Item:
    """What one media token stands for. `grid` is that of the largest scale under dynamic S2."""

    tiles: list[Image.Image]
    is_video: bool = False
    grid: tuple[int, int] = (0, 0)


class VilaViewer(Viewer):
    def __init__(self, layout: VilaLayout, trust_remote_code: bool = False) -> None:
        self.layout = layout
        self.settings = read_settings(layout)
        self.tokenizer = vila_tokenizer(layout, trust_remote_code)
        self.video_frames, self.video_fps = self.settings.video_frames, self.settings.video_fps
        self._processor = _image_processor(layout, self.settings)

    @property
    def chat_template(self) -> Any:
        return self.tokenizer.chat_template

    def encode(self, messages: Sequence[Message], **template_options: Any) -> Prompt:
        items: list[_Item] = []
        images = _count_images(messages)
        spelled = [
            {**message, "content": self._spell(parts_of(message), images, items).strip()}
            for message in messages
        ]
        prompt = self._expand(render(self.tokenizer, spelled, template_options), items)
        return self._with_timestamps(prompt, messages)

    def encode_raw(self, parts: Sequence[Part]) -> Prompt:
        items: list[_Item] = []
        messages = [{"content": parts}]
        prompt = self._expand(self._spell(parts, _count_images(messages), items), items)
        return self._with_timestamps(prompt, messages)

    def _with_timestamps(self, prompt: Prompt, messages: Sequence[Message]) -> Prompt:
        """As in VILA, they are of the last video."""
        videos = [part for part in media_in(messages) if isinstance(part, Video)]
        if not videos:
            return prompt
        timestamps = Timestamps.of(self.layout.config, videos[-1].length / videos[-1].fps)
        return replace(prompt, reply_filter=timestamps or prompt.reply_filter)

    def _spell(self, parts: Sequence[Part], images: int, items: list[_Item]) -> str:
        """The text, with a token for each of the items that it adds to `items`."""
        text = ""
        for part in without_placeholders(parts, MEDIA_TOKENS):
            if isinstance(part, str):
                text += part
            elif isinstance(part, Video):
                items.append(self._video(part))
                text += VIDEO_TOKEN
            elif images == 1 and self.settings.aspect == "dynamic":
                pieces = tiles.dynamic_tiles(part, self.settings, self.settings.max_tiles)
                items += [_Item([piece]) for piece in pieces]
                text += f"{IMAGE_TOKEN}\n" * len(pieces)
            else:
                items.append(self._image(part, is_alone=images == 1))
                text += IMAGE_TOKEN
        return text

    def _image(self, image: Image.Image, is_alone: bool) -> _Item:
        """As in VILA's own inference, only a prompt's sole image is tiled."""
        if is_alone and self.settings.aspect == "dynamic_s2":
            pieces, grid = tiles.s2_tiles(image, self.settings)
            return _Item(pieces, grid=grid)
        return _Item([tiles.single_tile(image, self.settings, self._processor.image_mean)])

    def _video(self, video: Video) -> _Item:
        settings = self.settings
        is_tiled = settings.video_max_tiles > 1

        def pieces(frame: Image.Image) -> list[Image.Image]:
            if is_tiled and settings.aspect == "dynamic":
                return tiles.dynamic_tiles(frame, settings, settings.video_max_tiles)
            return self._image(frame, is_alone=is_tiled).tiles

        return _Item([piece for frame in video.frames for piece in pieces(frame)], is_video=True)

    def _ids(self, text: str | None) -> list[int]:
        # With any start token that the tokenizer adds, as in training.
        return [] if text is None else self.tokenizer.encode(text, verbose=False)

    def _framed(self, framing: Framing, features: int) -> list[int]:
        return [*self._ids(framing.start), *[_FEATURE] * features, *self._ids(framing.end)]

    def _positions(self, item: _Item) -> list[int]:
        settings = self.settings
        if not item.is_video:
            rows, columns = settings.output_grid(*item.grid) if any(item.grid) else (1, 1)
            return self._framed(settings.image, rows * columns * settings.tile_tokens)
        positions = []
        for time, height, width in settings.video.pools:
            frame = self._framed(settings.video, settings.tile_tokens // (height * width))
            positions += frame * -(-len(item.tiles) // time) + self._ids(settings.video.separator)
        return positions

    def _expand(self, text: str, items: Sequence[_Item]) -> Prompt:
        tokens = self._ids(text)
        media_ids = self.tokenizer.convert_tokens_to_ids(list(MEDIA_TOKENS))
        if sum(token in media_ids for token in tokens) != len(items):
            raise SettingsError("The chat template does not show each image and video just once.")
        if not items:
            return Prompt(tokens)
        waiting = iter(items)
        ids: list[int] = []
        for token in tokens:
            ids += self._positions(next(waiting)) if token in media_ids else [token]
        mask = torch.tensor([ids]) == _FEATURE
        extras = {
            "pixel_values": self.pixels([piece for item in items for piece in item.tiles]),
            "media_layout": torch.tensor([(len(i.tiles), i.is_video, *i.grid) for i in items]),
            "mm_token_type_ids": mask.long(),
        }
        # Any id will do under the mask; this one changes nothing for a repetition penalty.
        filler = self._ids("\n")[-1]
        ids = [filler if token == _FEATURE else token for token in ids]
        return Prompt(ids, extras, int(mask[0].nonzero()[-1]) + 1)

    def pixels(self, pieces: Sequence[Image.Image]) -> Tensor:
        return _pixels(self._processor, pieces)


def _count_images(messages: Sequence[Message]) -> int:
    return sum(isinstance(part, Image.Image) for part in media_in(messages))


def _pixels(processor: Any, pieces: Sequence[Image.Image]) -> Tensor:
    return processor(images=list(pieces), return_tensors="pt")["pixel_values"]


def _image_processor(layout: VilaLayout, settings: Settings) -> Any:
    path, side = layout.tower / "preprocessor_config.json", settings.tower.image_size
    stored = read_json(path)
    if settings.scales:
        stored["size"] = {"height": side, "width": side}
    kind = getattr(transformers, f"{_PROCESSORS[settings.tower.model_type]}ImageProcessorPil")
    try:
        processor = kind.from_dict(stored)
        shape = _pixels(processor, [Image.new("RGB", (side, 2 * side))]).shape
    except Exception as error:  # Processor classes raise whatever they like.
        raise ModelError(f"{path} is not valid: {first_line(error)}") from error
    if shape[-2:] != (side, side):
        raise ModelError(f"{path} does not give the {side} by {side} pixels that the tower takes.")
    return processor
