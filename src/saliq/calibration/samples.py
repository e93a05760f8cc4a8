"""What any input is reduced to: texts, token ids, and conversations with or without media."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from saliq.calibration.media import Media

Message: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class ChatSample:
    messages: list[Message]
    tools: list[Any] | None = None


@dataclass(frozen=True)
class TokenIds:
    ids: list[int]
    # Without an attention mask, only the tokenizer can tell which ids are padding.
    may_be_padded: bool = True


@dataclass(frozen=True)
class Illustrated:
    """The content of each message is a list of strings and media."""

    messages: list[Message]
    has_text: bool  # of the user's own, beside a stock question

    @property
    def media(self) -> list[Media]:
        return [part for m in self.messages for part in m["content"] if isinstance(part, Media)]


Sample: TypeAlias = str | ChatSample | TokenIds
Found: TypeAlias = Sample | Illustrated
_Found = TypeVar("_Found", bound=Found)

_MEDIA_BYTES_PER_CHARACTER = 4

# JSON can hold half of an emoji, which tokenizers cannot encode.
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def with_unix_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def tidy(text: str) -> str:
    """`text` without the differences that come from how it was saved."""
    text = LONE_SURROGATE.sub("\ufffd", with_unix_newlines(text))
    text = text.replace("\ufeff", "").replace("\0", "").replace("\N{NO-BREAK SPACE}", " ")
    text = "\n".join(map(str.rstrip, unicodedata.normalize("NFC", text).split("\n"))).rstrip()
    body = text.lstrip()
    if "\n" not in body:
        return body
    # The first line's indentation matters beside that of the others.
    return text[text.rfind("\n", 0, len(text) - len(body)) + 1 :]


def size(sample: Found) -> int:
    """Length in characters, of which a token has about four. Media count if they are in memory."""
    if isinstance(sample, Illustrated):
        held = sum(len(media.source) for media in sample.media if isinstance(media.source, bytes))
        text = sum(len(p) for m in sample.messages for p in m["content"] if isinstance(p, str))
        return text + held // _MEDIA_BYTES_PER_CHARACTER
    if isinstance(sample, ChatSample):
        return sum(len(str(value)) for message in sample.messages for value in message.values())
    return 4 * len(sample.ids) if isinstance(sample, TokenIds) else len(sample)


def shuffled(samples: Iterable[_Found], seed: int) -> list[_Found]:
    """Ordered by a hash of seed and content, so the order they came in has no effect."""
    copies: Counter[bytes] = Counter()

    def rank(sample: Found) -> bytes:
        digest = hashlib.sha256(_content(sample).encode()).digest()
        copies[digest] += 1  # or repeats would sit side by side
        return hashlib.sha256(f"{seed}:{copies[digest]}:".encode() + digest).digest()

    # Conversations that say the same may still differ in other fields.
    return sorted(sorted(samples, key=_details), key=rank)


def _label(media: Media) -> str:
    """Cheap to tell, and the same after the data has been moved."""
    if isinstance(media.source, Path):
        return media.source.name
    return hashlib.sha256(media.source).hexdigest() if isinstance(media.source, bytes) else ""


def _content(sample: Found) -> str:
    if isinstance(sample, ChatSample | Illustrated):
        turns = [[message["role"], message["content"]] for message in sample.messages]
        return json.dumps(turns, default=_label)
    return str(sample.ids) if isinstance(sample, TokenIds) else sample


def _details(sample: Found) -> str:
    if isinstance(sample, ChatSample):
        return json.dumps([sample.messages, sample.tools], sort_keys=True, default=str)
    return ""
