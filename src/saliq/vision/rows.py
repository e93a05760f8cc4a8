"""Calibration rows with media, which are decoded again whenever their pixels are needed."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash
from PIL import Image
from torch import Tensor

from saliq.calibration.chat import undated
from saliq.calibration.media import Media
from saliq.calibration.media_rows import MediaRow
from saliq.calibration.readers.illustrated import bare
from saliq.calibration.samples import Illustrated
from saliq.core.errors import CalibrationError, SettingsError
from saliq.core.files import file_digest
from saliq.vision.drawn import drawn_picture
from saliq.vision.images import at_most, read_image
from saliq.vision.prompts import Part, Prompt, Viewer
from saliq.vision.videos import NoDecoder
from saliq.vision.viewers import open_viewer

# Some models spend a token on every few pixels, and one photograph would use up the budget.
MOST_PIXELS = 1 << 21
LONGEST_MEDIA = 32_768
_STRIP = (512, 128)  # Processors that enlarge a picture and tile it cut a strip into few.
_FIRST_SEED = 3  # That picture has shapes and letters too, and may be the only one.


class Showing:
    """Makes rows for one model. Its processor is loaded only if there is something to show."""

    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool,
        seq_len: int,
        context: int | None,
        template_options: Mapping[str, Any],
    ) -> None:
        self._open = functools.partial(open_viewer, folder, trust_remote_code)
        self._seq_len = seq_len
        self._longest = min(context or LONGEST_MEDIA, LONGEST_MEDIA)
        self._template_options = template_options

    def __getstate__(self) -> dict[str, Any]:
        """Another rank opens its own viewer, as not every processor can be pickled."""
        return {name: value for name, value in vars(self).items() if name != "viewer"}

    @functools.cached_property
    def viewer(self) -> Viewer:
        return self._open()

    def __call__(self, sample: Illustrated) -> "ShownRow":
        return ShownRow(self, sample)

    def prompt(self, sample: Illustrated) -> Prompt:
        """All up to the last of the media, and at most `seq_len` tokens after it."""
        try:
            prompt = self._encode(sample)
        except NoDecoder:
            raise
        except SettingsError as error:
            raise CalibrationError(str(error)) from error
        if prompt.media_end >= self._longest:
            raise CalibrationError(
                f"{_name(sample)} takes {prompt.media_end:,} tokens, and a row of this model may "
                f"have {self._longest:,}."
            )
        return _cut(prompt, min(prompt.media_end + self._seq_len, self._longest))

    def _encode(self, sample: Illustrated) -> Prompt:
        messages = [{**m, "content": list(map(self._read, m["content"]))} for m in sample.messages]
        if not (template := self.viewer.chat_template):
            return self.viewer.encode_raw([p for m in messages for p in (*m["content"], "\n")])
        options: dict[str, Any] = {"add_generation_prompt": messages[-1]["role"] != "assistant"}
        options |= self._template_options
        named = template if isinstance(template, dict) else {"default": template}
        chosen = options.get("chat_template", "default")
        if "strftime_now" in (source := named.get(chosen, chosen)):
            options["chat_template"] = undated(source)
        return self.viewer.encode(messages, **options)

    def _read(self, part: str | Media) -> Part:
        if isinstance(part, str):
            return part
        if part.kind == "image" or isinstance(part.source, Image.Image):
            return at_most(read_image(part.source), MOST_PIXELS)
        return self.viewer.read_video(part.source)


class ShownRow(MediaRow):
    def __init__(self, showing: Showing, sample: Illustrated) -> None:
        prompt = showing.prompt(sample)
        super().__init__(prompt.ids, self._digest(sample))
        self.showing = showing
        self.text_tokens = len(prompt.ids) - prompt.media_end
        self.pixel_values = prompt.pixel_values
        self._sample = sample

    def prompt(self) -> Prompt:
        prompt = self.showing.prompt(self._sample)
        if prompt.ids != self or self._digest(self._sample) != self.digest:
            raise CalibrationError(f"{_name(self._sample)} changed during the run.")
        return prompt

    def _digest(self, sample: Illustrated) -> str:
        """Of the files and not their pixels, so that another version of a decoder is the same."""
        digest = xxhash.xxh3_128()
        for source in (media.source for media in sample.media):
            if isinstance(source, Path):
                is_folder = source.is_dir()
                files = sorted(filter(Path.is_file, source.iterdir())) if is_folder else [source]
                digest.update("".join(map(file_digest, files)).encode())
            else:
                digest.update(source if isinstance(source, bytes) else source.tobytes())
        return digest.hexdigest()


class DrawnRow(ShownRow):
    """saliq's own, and so known by its number."""

    def __init__(self, showing: Showing, number: int) -> None:
        self._number = number
        picture = drawn_picture(_FIRST_SEED + number).resize(_STRIP)
        super().__init__(showing, bare([Media("image", picture)]))

    def _digest(self, sample: Illustrated) -> str:
        return f"drawn {self._number}"


def _name(sample: Illustrated) -> str:
    first = sample.media[0]
    return str(first.source) if isinstance(first.source, Path) else f"A sample's {first.kind}"


def _cut(prompt: Prompt, length: int) -> Prompt:
    def cut(value: Any) -> Any:
        is_table = isinstance(value, Tensor) and not value.is_floating_point()
        return value[:, :length] if is_table and value.shape[:2] == (1, len(prompt.ids)) else value

    extras = {name: cut(value) for name, value in prompt.extras.items()}
    return replace(prompt, ids=prompt.ids[:length], extras=extras)
