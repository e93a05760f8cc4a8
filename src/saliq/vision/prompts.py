"""A prompt that may hold images and video, and what turns messages into one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor

from saliq.core.errors import SettingsError, first_line
from saliq.core.torch_compat import tree_leaves, tree_map_only
from saliq.vision.files import MediaFile
from saliq.vision.videos import DEFAULT_FRAMES, Video, read_video

Part: TypeAlias = str | Image.Image | Video
# Its "content" is a text or a list of parts. Other keys are the chat template's business.
Message: TypeAlias = Mapping[str, Any]


class ReplyFilter:
    """Turns a reply as the model wrote it into what the user reads. This one changes nothing."""

    def split(self, text: str) -> tuple[str, str]:
        """What can be shown now, and an end of `text` that must wait for what follows it."""
        return text, ""

    @contextmanager
    def showing(self, show: Callable[[str], object]) -> Iterator[Callable[[str], None]]:
        """Gives what takes a reply piece by piece, and passes it on to `show`."""
        waiting = ""

        def take(piece: str) -> None:
            nonlocal waiting
            settled, waiting = self.split(waiting + piece)
            show(settled)

        try:
            yield take
        finally:
            if waiting:
                show(waiting)


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    """One for each position, those of the media among them."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Pixels and their layout, as further arguments of the model's first call."""
    media_end: int = 0
    """All is text from this position on."""
    reply_filter: ReplyFilter = field(default_factory=ReplyFilter, compare=False)

    @property
    def pixel_values(self) -> int:
        """How many numbers the tower is given."""
        pixels = tree_leaves([value for name, value in self.extras.items() if "pixel" in name])
        return sum(t.numel() for t in pixels if isinstance(t, Tensor) and t.is_floating_point())

    def inputs(self, model: Any) -> dict[str, Any]:
        """Arguments for `model` or its `generate`."""
        return self.inputs_on(model.device, model.dtype)

    def inputs_on(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        ids = torch.tensor([self.ids], device=device)
        extras = tree_map_only(Tensor, moved, self.extras)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **extras}


class Viewer(ABC):
    """Prepares prompts for one vision-language model, without its weights."""

    tokenizer: Any
    video_frames = DEFAULT_FRAMES
    video_fps = 0.0

    @property
    @abstractmethod
    def chat_template(self) -> Any: ...

    @abstractmethod
    def encode(self, messages: Sequence[Message], **template_options: Any) -> Prompt: ...

    @abstractmethod
    def encode_raw(self, parts: Sequence[Part]) -> Prompt:
        """With no chat template."""

    def read_video(self, source: MediaFile, frames: int | None = None) -> Video:
        """By default, the frames that this model was trained to see."""
        if frames is None:
            return read_video(source, self.video_frames, self.video_fps)
        return read_video(source, frames)


def parts_of(message: Message) -> list[Part]:
    content = message.get("content")
    parts = list(content) if isinstance(content, list | tuple) else [content or ""]
    for part in parts:
        if not isinstance(part, str | Image.Image | Video):
            raise SettingsError(
                f"A message holds strings, PIL images and videos, not a {type(part).__name__}."
            )
    return parts


def media_in(messages: Iterable[Message]) -> list[Image.Image | Video]:
    return [part for m in messages for part in parts_of(m) if not isinstance(part, str)]


def without_placeholders(parts: Sequence[Part], placeholders: Sequence[str]) -> list[Part]:
    """A placeholder that was typed would stand for media that are not there."""
    joined: list[Part] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    return [_without(part, placeholders) if isinstance(part, str) else part for part in joined]


def _without(text: str, words: Sequence[str]) -> str:
    for word in words:
        text = text.replace(word, "")
    # Taking one out of the middle of another leaves a whole one, which is broken instead.
    for word in words:
        text = text.replace(word, f"{word[0]} {word[1:]}")
    return text


def render(renderer: Any, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
    """`renderer` is a tokenizer or a processor."""
    settings = {"add_generation_prompt": True, **options, "tokenize": False}
    try:
        return str(renderer.apply_chat_template(list(messages), **settings))
    except (TemplateError, TypeError, ValueError, LookupError) as error:
        raise SettingsError(f"The model's chat template failed: {first_line(error)}") from error
