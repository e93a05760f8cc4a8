"""Samples to pieces of token ids, tokenizing no further than is asked for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from saliq.calibration.chat import ChatRenderer
from saliq.calibration.notes import Notes
from saliq.calibration.samples import ChatSample, Sample, TokenIds
from saliq.core.errors import CalibrationError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHARACTERS_PER_TOKEN = 6
# The last tokens of a text cut short may differ from those of the whole.
_UNSETTLED_TOKENS = 16


class Encoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        vocab_size: int,
        template_options: Mapping[str, Any],
        notes: Notes,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._notes = notes
        self._chat = None if tokenizer is None else ChatRenderer(tokenizer, template_options, notes)
        # What the tokenizer puts before any text. Some models are lost in a row without it.
        self.start = [] if tokenizer is None else self._start_tokens()
        self.separator = [] if tokenizer is None else self._encode("\n\n")

    @property
    def has_chat_template(self) -> bool:
        return self._chat is not None and self._chat.has_template

    def render(self, conversation: ChatSample) -> str:
        assert self._chat is not None
        return self._chat.render(conversation)

    def check(self, samples: list[Sample]) -> None:
        """Refuse bad input whether or not the seed would have drawn it."""
        for number, sample in enumerate(samples, start=1):
            if not isinstance(sample, TokenIds):
                self.require_tokenizer()
            elif (bad := self._outside_vocabulary(self._unpadded(sample))) is not None:
                raise CalibrationError(
                    f"Calibration row {number} holds token id {bad}, outside the model's "
                    f"vocabulary of {self._vocab_size:,}. Use this model's tokenizer, or pass text."
                )

    def opening(self, sample: Sample, seq_len: int) -> list[int]:
        """What goes before each piece of `sample` in a row. Given ids are taken as they are."""
        return [] if isinstance(sample, TokenIds) else self.start[: seq_len - 1]

    def pieces(self, sample: Sample, seq_len: int) -> Iterator[list[int]]:
        """Consecutive stretches of `sample`, each of which fits in a row after its opening."""
        width = seq_len - len(self.opening(sample, seq_len))
        if isinstance(sample, TokenIds):
            return _split(self._unpadded(sample), width)
        if isinstance(sample, ChatSample):
            sample = self.render(sample)
        return self._text_pieces(sample, width)

    def _text_pieces(self, text: str, width: int) -> Iterator[list[int]]:
        """Tokenizes ever longer beginnings of `text`, so that a book costs no more than is used."""
        done, characters = 0, (width + _UNSETTLED_TOKENS) * _CHARACTERS_PER_TOKEN
        while characters < len(text):
            ids = self._without_start(self._encode(text[:characters]))
            while done + width <= len(ids) - _UNSETTLED_TOKENS:
                yield ids[done : done + width]
                done += width
            characters *= 2
        yield from _split(self._without_start(self._encode(text))[done:], width)

    def require_tokenizer(self) -> PreTrainedTokenizerBase:
        if self._tokenizer is None:
            raise CalibrationError(
                "Calibrating on text needs a tokenizer, and this model came without one. Put its "
                "tokenizer files beside it, pass tokenizer=, or give token ids as calibration data."
            )
        return self._tokenizer

    def _encode(self, text: str, special: bool = False) -> list[int]:
        # Not verbose: it would warn of a sequence too long for the model, which never sees it.
        ids = self.require_tokenizer().encode(text, add_special_tokens=special, verbose=False)
        if (bad := self._outside_vocabulary(ids)) is not None:
            raise CalibrationError(
                f"The tokenizer gives id {bad}, outside the model's vocabulary of "
                f"{self._vocab_size:,}. It seems to belong to another model."
            )
        return list(ids)

    def _outside_vocabulary(self, ids: list[int]) -> int | None:
        ends = (min(ids), max(ids)) if ids else ()
        return next((token for token in ends if not 0 <= token < self._vocab_size), None)

    def _start_tokens(self) -> list[int]:
        bare, dressed = self._encode("a"), self._encode("a", special=True)
        return list(takewhile(lambda token: token != bare[0], dressed)) if bare else []

    def _without_start(self, ids: list[int]) -> list[int]:
        """A chat template, or text that has been through one, brings its own start token."""
        while self.start and ids[: len(self.start)] == self.start:
            ids = ids[len(self.start) :]
        return ids

    def _unpadded(self, sample: TokenIds) -> list[int]:
        ids, tokenizer = sample.ids, self._tokenizer
        if tokenizer is None or not sample.may_be_padded:
            return ids
        pad = tokenizer.pad_token_id
        left, right = _run_of(pad, ids), _run_of(pad, reversed(ids))
        # Where the padding token also starts or ends a text, a single one is no padding.
        if left == 1 and pad == tokenizer.bos_token_id:
            left = 0
        if right == 1 and pad == tokenizer.eos_token_id:
            right = 0
        if left or right:
            self._notes.add("Padding tokens at the ends of rows were removed.")
        return ids[left : len(ids) - right]


def _run_of(token: int | None, ids: Iterable[int]) -> int:
    return sum(1 for _ in takewhile(lambda other: other == token, ids))


def _split(ids: list[int], width: int) -> Iterator[list[int]]:
    return (ids[start : start + width] for start in range(0, len(ids), width))
