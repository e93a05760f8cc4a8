"""Records that name or hold images and video, to conversations that show them."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from saliq.calibration.media import Kind, Media, kind_of, locate, source_in, to_media
from saliq.calibration.readers import columns
from saliq.calibration.readers.values import is_blank, native, parse_list, plain_name
from saliq.calibration.samples import ChatSample, Found, Illustrated, Message, Sample, TokenIds
from saliq.core.errors import CalibrationError

_MEDIA_COLUMN = re.compile(
    r"(?:(?P<image>image|img|picture|photo)|video)s?(?:_?(?:path|file|file_?name|name|url|\d+)s?)?"
)
# These hold media only if the name in them says so.
_FILE_COLUMN = re.compile(r"(?:media|file|path|file_?name|file_?path)s?")
_PART_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
# A private character stands for a typed part while the conversation is read as text.
_PART = "\U0010fffd"
_MARKER = re.compile(rf"(?:<(?P<typed>image|video|vila/video)>|{_PART}(?P<part>\d+){_PART})\n?")
_QUESTIONS = (
    "Describe this {}.",
    "What does this {} show?",
    "Describe the {} in detail.",
    "Write a short caption for this {}.",
    "What stands out in this {}?",
)


def bare(media: Sequence[Media], caption: str = "") -> Illustrated:
    """A stock question about `media`, and `caption` as its answer."""
    name = media[0].source.name if isinstance(media[0].source, Path) else caption
    choice = hashlib.sha256(name.encode(errors="replace")).digest()[0] % len(_QUESTIONS)
    question = _QUESTIONS[choice].format(media[0].kind)
    messages: list[Message] = [{"role": "user", "content": [*media, question]}]
    if caption:
        messages.append({"role": "assistant", "content": [caption]})
    return Illustrated(messages, has_text=bool(caption))


def _column_kind(name: object, value: Any) -> Kind | None:
    if isinstance(value, Image.Image):
        return "image"
    named = _MEDIA_COLUMN.fullmatch(plain_name(name))
    if not (named or _FILE_COLUMN.fullmatch(plain_name(name))) or not (found := _sources(value)):
        return None
    by_suffix = kind_of(found[0]) if isinstance(found[0], str) else None
    # Running text is no name, and many pictures are a video given as its frames.
    if not named or columns.is_wordy(found[0]) or (len(found) > 1 and by_suffix == "image"):
        return by_suffix
    return "image" if named["image"] else "video"


def _sources(value: Any) -> list[Any]:
    value = parse_list(native(value))
    found = map(source_in, value if isinstance(value, list) else [value])
    return [source for source in found if source is not None]


def names_media(item: Any) -> bool:
    return isinstance(item, Mapping) and any(_column_kind(*field) for field in item.items())


def without_media(item: Any) -> Any:
    if not isinstance(item, Mapping):
        return item
    return {name: value for name, value in item.items() if not _column_kind(name, value)}


def read_item(item: Any, folder: Path, read_text: Callable[[Any], list[Sample]]) -> list[Found]:
    """`read_text` reads an item that has no media. Names are looked up in `folder`."""
    if isinstance(item, Image.Image):
        return [bare([Media("image", item)])]
    if isinstance(item, str) and (kind := kind_of(item)) and locate(item.strip(), folder):
        return [bare([to_media(item.strip(), kind, folder)])]
    listed = [
        to_media(source, kind, folder)
        for name, value in (item.items() if isinstance(item, Mapping) else ())
        if (kind := _column_kind(name, value))
        for source in _sources(value)
    ]
    parts: list[Media | Kind] = []
    marked = _with_marked_parts(without_media(item), folder, parts)
    if not listed and not any(isinstance(part, Media) for part in parts):
        return list(read_text(item))
    asks = isinstance(marked, Mapping) and _holds_only_a_question(marked)
    texts = read_text(marked) or [""]
    return [_joined(text, listed, parts, asks) for text in texts]


def _holds_only_a_question(record: Mapping[Any, Any]) -> bool:
    filled = {plain_name(name) for name, value in record.items() if not is_blank(native(value))}
    return filled.isdisjoint((*columns.TEXT, *columns.CAPTIONS)) and not filled.isdisjoint(
        columns.QUESTIONS
    )


def _with_marked_parts(value: Any, folder: Path, parts: list[Media | Kind], depth: int = 0) -> Any:
    """Typed parts for media go to `parts`, and leave a marker. An empty one gives its kind."""
    if depth > 4:  # a record, its turns, a turn, its content, a part
        return value
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
        return [_with_marked_parts(member, folder, parts, depth + 1) for member in value]
    if not isinstance(value, Mapping):
        return value
    if depth and (kind := _PART_KINDS.get(str(value.get("type")))):
        source = source_in(value)
        parts.append(kind if source is None else to_media(source, kind, folder))
        return {"type": "text", "text": f"{_PART}{len(parts) - 1}{_PART}"}
    return {
        name: _with_marked_parts(
            parse_list(field) if plain_name(name) in columns.CONVERSATION else field,
            folder,
            parts,
            depth + 1,
        )
        for name, field in value.items()
    }


def _joined(
    text: Sample, listed: list[Media], parts: list[Media | Kind], asks: bool
) -> Illustrated:
    if isinstance(text, TokenIds):
        raise CalibrationError("token ids cannot be joined with images or video; give text")
    if isinstance(text, str):
        if listed and not (text and (asks or text.endswith("?") or _MARKER.search(text))):
            return bare(listed, text)
        text = ChatSample([{"role": "user", "content": text}])
    waiting = list(listed)
    messages = [
        {**message, "content": list(_split(message["content"], waiting, parts))}
        for message in text.messages
    ]
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    first["content"][:0] = waiting
    return Illustrated(messages, has_text=True)


def _split(text: str, waiting: list[Media], parts: list[Media | Kind]) -> Iterator[str | Media]:
    """A marker takes the next of `waiting` that is of its kind, or else vanishes."""
    position = 0
    for marker in [*_MARKER.finditer(text), None]:
        if piece := text[position : marker.start() if marker else None]:
            yield piece
        if marker is None:
            return
        position = marker.end()
        wanted = marker["typed"] or (parts[int(marker["part"]) :] or ["image"])[0]
        if isinstance(wanted, Media):
            yield wanted
        elif waiting:
            fitting = (i for i, media in enumerate(waiting) if wanted.endswith(media.kind))
            yield waiting.pop(next(fitting, 0))
