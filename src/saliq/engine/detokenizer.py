"""Turning tokens into text as they arrive."""

import re
from collections.abc import Mapping, Sequence

from transformers import PreTrainedTokenizerBase

from saliq.hf.internals import bytes_to_unicode, plain_decoder

_PROMPT_CONTEXT = 8
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Detokenizer:
    """A token's text depends on its neighbours: a character can span several tokens, and the
    first token loses its space. So new tokens are decoded behind the ones last shown.

    Special tokens have no text, but for those in `marks`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: Sequence[int],
        marks: Mapping[int, str] | None = None,
    ) -> None:
        self._decode, self._marks = plain_decoder(tokenizer), marks or {}
        self._shown = list(prompt[-_PROMPT_CONTEXT:])
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """The text that `token` completes, which may be none yet."""
        if token in self._marks:
            text = self.pending_text() + self._marks[token]
            self._shown, self._pending = self._shown + self._pending, []
            return text
        self._pending.append(token)
        text = self.pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._shown, self._pending = self._pending, []
        return text

    def pending_text(self) -> str:
        return self._decode(self._shown + self._pending)[len(self._decode(self._shown)) :]


class StopStrings:
    """Holds back text that may be the start of a stop string, which is never shown."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.found: str | None = None
        self._strings = [string for string in strings if string]
        self._held = ""

    def add(self, text: str, is_last: bool = False) -> str:
        if not self._strings:
            return text
        text = self._held + text
        if present := [string for string in self._strings if string in text]:
            self.found = min(present, key=text.index)
            return text[: text.index(self.found)]
        suspects = (place for place in range(len(text)) if self._may_start(text[place:]))
        safe = len(text) if is_last else next(suspects, len(text))
        self._held = text[safe:]
        return text[:safe]

    def _may_start(self, text: str) -> bool:
        return any(string.startswith(text) for string in self._strings)


class TokenBytes:
    """What single tokens stand for, which may be part of a character."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode([]))

    def __call__(self, token: int) -> bytes:
        text = self._decode([token])
        if _INCOMPLETE in text:
            spelling = str(self._tokenizer.convert_ids_to_tokens(token))
            if byte := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF_LETTER for letter in spelling):
                return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        return text[self._anchor_length :].encode()

    def _decode(self, tokens: list[int]) -> str:
        tokens = self._anchor + tokens
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
