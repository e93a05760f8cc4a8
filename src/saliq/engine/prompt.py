"""Turning what the user typed, and any images and video with it, into a model's inputs."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from saliq.checkpoint.hub.resolving import model_folder
from saliq.checkpoint.vila import find_vila
from saliq.core.errors import ModelError, SettingsError
from saliq.hf.tokenizer import read_tokenizer
from saliq.vision.files import MediaFile
from saliq.vision.prompts import Message, Part, Prompt, Viewer, media_in, parts_of, render
from saliq.vision.videos import Video
from saliq.vision.viewers import can_see, open_viewer
from saliq.vision.vila.chat import vila_tokenizer


class Prompter:
    """Prompts for a text model, a vision-language model or VILA. No weights are read."""

    def __init__(self, model: str | os.PathLike[str], trust_remote_code: bool = False) -> None:
        self._folder = model_folder(model)
        self._trust_remote_code = trust_remote_code
        self.sees = can_see(self._folder, trust_remote_code)
        if (layout := find_vila(self._folder)) is not None:
            self.tokenizer: Any = vila_tokenizer(layout, trust_remote_code)
        elif (tokenizer := read_tokenizer(self._folder, trust_remote_code)) is not None:
            self.tokenizer = tokenizer
        else:
            raise ModelError(f"{model} has no tokenizer. Copy the original model's into it.")

    @functools.cached_property
    def _viewer(self) -> Viewer:
        if not self.sees:
            raise SettingsError("This model reads only text, not images or video.")
        return open_viewer(self._folder, self._trust_remote_code)

    @functools.cached_property
    def _text_viewer(self) -> Viewer | None:
        """A processor may hold the only template. Text must work without one, too."""
        try:
            return self._viewer
        except (ModelError, SettingsError):
            return None

    @property
    def chat_template(self) -> Any:
        """Its source, or several by name."""
        return (self._text_viewer or self.tokenizer).chat_template

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template)

    def read_video(self, source: MediaFile, frames: int | None = None) -> Video:
        """By default, as many frames as this model expects."""
        return self._viewer.read_video(source, frames)

    def encode(self, messages: Sequence[Message], **template_options: Any) -> Prompt:
        """A message's content is a string, or a list of strings, PIL images and videos."""
        _check_encoding(part for message in messages for part in parts_of(message))
        viewer = self._viewer if media_in(messages) else self._text_viewer
        if not (self.has_chat_template or template_options.get("chat_template")):
            raise SettingsError("This model has no chat template.")
        if viewer is not None:
            return viewer.encode(messages, **template_options)
        text = render(self.tokenizer, list(map(_with_plain_content, messages)), template_options)
        # The template writes the start token itself.
        return Prompt(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode_raw(self, parts: Sequence[Part]) -> Prompt:
        """Text to continue, with no chat template."""
        _check_encoding(parts)
        if media_in([{"content": parts}]):
            return self._viewer.encode_raw(parts)
        return Prompt(_encode_text(self.tokenizer, "".join(map(str, parts))))

    def encode_turn(self, parts: Sequence[Part], system: str | None, raw: bool) -> Prompt:
        """One turn of a conversation if there is a chat template, and else text to continue."""
        if self.has_chat_template and not raw:
            turns = [] if system is None else [{"role": "system", "content": system}]
            return self.encode([*turns, {"role": "user", "content": list(parts)}])
        if system is not None:
            reason = "--raw turns it off" if raw else "this model has none"
            raise SettingsError(f"--system needs a chat template, and {reason}.")
        return self.encode_raw(parts)


def _check_encoding(parts: Iterable[Part]) -> None:
    try:
        "".join(part for part in parts if isinstance(part, str)).encode()
    except UnicodeEncodeError as error:
        raise SettingsError("The prompt is not valid UTF-8.") from error


def _with_plain_content(message: Message) -> Message:
    if not isinstance(message.get("content"), list | tuple):
        return message
    return {**message, "content": "".join(map(str, parts_of(message)))}


def _encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    start = tokenizer.bos_token
    has_start = start is not None and text.startswith(start)
    if ids := tokenizer.encode(text, add_special_tokens=not has_start, verbose=False):
        return ids
    if start is None:
        raise SettingsError("The prompt is empty, and this model has no start token to go on from.")
    return [tokenizer.bos_token_id]
