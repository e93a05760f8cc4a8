"""The rows that a run calibrates on, and the few that it is scored on."""

from __future__ import annotations

import hashlib
import math
import random
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from saliq.calibration import embedded, sources
from saliq.calibration.encoder import Encoder
from saliq.calibration.media_rows import MediaRow, Show, draw_media_rows, rows_filled
from saliq.calibration.notes import Notes
from saliq.calibration.rows import Packer
from saliq.calibration.samples import ChatSample, Found, Illustrated, Sample, shuffled
from saliq.calibration.sources import CalibrationData
from saliq.core.errors import CalibrationError
from saliq.core.text import counted

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Held-out rows pass through every block twice, so there are few and they are short.
_HELD_OUT_ROWS = 2
_HELD_OUT_TOKENS = 256
_HELD_OUT_CANDIDATES = 32
# Fewer tokens than a layer has inputs leave its statistics short of full rank.
_FEW_TOKENS = 2048
_MEDIA_KIND = "media"


@dataclass(frozen=True)
class Calibration:
    rows: list[list[int]]
    """Never padded, so they may differ in length."""
    held_out: dict[str, list[list[int]]]
    """By kind of text, rows that are not in `rows`."""
    origin: str
    notes: list[str]
    """Things to say aloud."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    @property
    def media_rows(self) -> list[MediaRow]:
        """Those that are calibrated on, then those held out."""
        rows = [*self.rows, *(row for part in self.held_out.values() for row in part)]
        return [row for row in rows if isinstance(row, MediaRow)]

    @property
    def fingerprint(self) -> str:
        """SHA-256 of each row's length and ids, as little-endian 32-bit integers; then of media."""
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(struct.pack(f"<{len(row) + 1}I", len(row), *row))
        digest.update("".join(row.digest for row in self.media_rows).encode())
        return digest.hexdigest()

    def to_json(self) -> dict[str, Any]:
        """Media are not stored. `with_media_of` brings them back."""
        return vars(self._with_rows(_stored_row))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Calibration:
        return cls(**stored)._with_rows(lambda r: MediaRow(**r) if isinstance(r, dict) else r)

    def with_media_of(self, fresh: Calibration) -> Calibration:
        """`fresh` has the same fingerprint, and knows where the data and its media are now."""
        rows = {(row.digest, *row): row for row in fresh.media_rows}
        by_digest = {row.digest: row for row in fresh.media_rows}

        def with_media(row: list[int]) -> list[int]:
            if not isinstance(row, MediaRow):
                return row
            return rows.get((row.digest, *row)) or by_digest[row.digest].with_ids(row)

        found = self._with_rows(with_media)
        return replace(found, origin=fresh.origin)  # A stored one may be a private file's name.

    def _with_rows(self, change: Callable[[Any], Any]) -> Calibration:
        held_out = {kind: list(map(change, rows)) for kind, rows in self.held_out.items()}
        return replace(self, rows=list(map(change, self.rows)), held_out=held_out)


def _stored_row(row: list[int]) -> Any:
    return {"ids": list(row), "digest": row.digest} if isinstance(row, MediaRow) else row


def prepare(
    data: CalibrationData | None,
    tokenizer: PreTrainedTokenizerBase | None,
    *,
    samples: int,
    seq_len: int,
    seed: int,
    vocab_size: int,
    column: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    show: Show | None = None,
) -> Calibration:
    """At most `samples` rows of at most `seq_len` tokens from `data`, or the embedded corpus.

    `show` is given for a model that takes images and video. A row with those may be longer.
    """
    _check_settings(data, samples, seq_len, column)
    notes = Notes()
    encoder = Encoder(tokenizer, vocab_size, template_options or {}, notes)
    rows: list[list[int]] = []
    spare: dict[str, list[list[int]]] = {}
    if data is None:
        origin, lacking = embedded.ORIGIN, samples
    else:
        found, origin = sources.load(data, samples, column, notes, sees=show is not None)
        rows, spare, lacking = _mixed_rows(found, encoder, show, samples, seq_len, seed, notes)
    if lacking:
        rows += embedded.corpus_rows(encoder, lacking, seq_len, seed, notes)
    _check_amount(rows, samples, seq_len, notes)

    width = min(seq_len, _HELD_OUT_TOKENS // _HELD_OUT_ROWS)
    held_out = {} if tokenizer is None else embedded.corpus_held_out(encoder, width, rows, notes)
    held_out |= {kind: kept for kind, kept in spare.items() if kept}
    if not held_out:
        held_out["random tokens"] = _random_rows(vocab_size, width, seed)
    return Calibration(rows, held_out, origin, notes.lines)


def _check_settings(data: object, samples: int, seq_len: int, column: str | None) -> None:
    if samples < 0:
        raise CalibrationError(f"--samples cannot be negative, but is {samples}.")
    if seq_len < 1:
        raise CalibrationError(f"--seq-len must be at least 1, but is {seq_len}.")
    if data is None and column is not None:
        raise CalibrationError("--calib-column needs --calib, the data to take that column from.")


def _mixed_rows(
    found: list[Found],
    encoder: Encoder,
    show: Show | None,
    samples: int,
    seq_len: int,
    seed: int,
    notes: Notes,
) -> tuple[list[list[int]], dict[str, list[list[int]]], int]:
    """Rows to calibrate on, rows held out by kind, and how many the corpus is to add.

    Media get their share of the samples.
    """
    texts = [sample for sample in found if not isinstance(sample, Illustrated)]
    shown = shuffled((sample for sample in found if isinstance(sample, Illustrated)), seed)
    encoder.check(texts)
    # Pictures alone would teach nothing about the text that the model writes of them.
    needs_text = not texts and not any(sample.has_text for sample in shown)
    rows: list[list[int]] = []
    spare = {}
    if show is not None and shown:
        share = 0.5 if needs_text else len(shown) / len(found)
        quota = min(math.ceil(samples * share), samples - 1 if texts else samples)
        rows, spare[_MEDIA_KIND] = draw_media_rows(
            shown, show, quota, _HELD_OUT_ROWS, seq_len, notes
        )
    left = max(samples - rows_filled(rows, seq_len), min(samples - len(rows), 1))
    if texts:
        more, spare["calibration"] = _user_rows(
            shuffled(texts, seed), encoder, left, seq_len, notes
        )
        rows += more
    elif needs_text and left:
        notes.add(f"The media have no text, so the embedded corpus gives {counted(left, 'row')}.")
    return rows, spare, left if needs_text else 0


def _user_rows(
    found: list[Sample], encoder: Encoder, samples: int, seq_len: int, notes: Notes
) -> tuple[list[list[int]], list[list[int]]]:
    """Rows to calibrate on, and rows held out."""
    packer = Packer(found, encoder, seq_len, join=len(found) > samples)
    rows = list(islice(packer.rows(), samples))
    if packer.rejections:
        if not rows:
            raise CalibrationError(packer.rejections[0])
        skipped = counted(len(packer.rejections), "conversation")
        notes.add(f"Skipped {skipped}. {packer.rejections[0]}")
    if rows and packer.samples_used + len(packer.rejections) < len(found):
        notes.add(f"Drew {packer.samples_used:,} of the {len(found):,} samples read.")
    if packer.samples_cut:
        notes.add(f"Cut {counted(packer.samples_cut, 'sample')} longer than {seq_len:,} tokens.")
    has_conversations = any(isinstance(sample, ChatSample) for sample in found)
    if has_conversations and not encoder.has_chat_template:
        notes.add("The tokenizer has no chat template, so conversations became plain text.")
    return rows, list(islice(_unseen(packer.unused(), rows), _HELD_OUT_ROWS))


def _unseen(candidates: Iterator[list[int]], rows: list[list[int]]) -> Iterator[list[int]]:
    """Data may repeat itself, and a copy of what was calibrated on would flatter the score."""
    seen = "|".join(map(_as_text, rows))
    for candidate in islice(candidates, _HELD_OUT_CANDIDATES):
        row = candidate[:_HELD_OUT_TOKENS]
        # The first token may be a start token, which a joined copy would lack.
        if len(row) > 1 and _as_text(row[1:]) not in seen:
            yield row


def _as_text(row: list[int]) -> str:
    return f" {' '.join(map(str, row))} "


def _check_amount(rows: list[list[int]], samples: int, seq_len: int, notes: Notes) -> None:
    if samples and not rows:
        raise CalibrationError("The calibration data gives no tokens, or only padding.")
    tokens = sum(map(len, rows))
    if rows_filled(rows, seq_len) < samples or tokens < samples * seq_len / 2:
        note = (
            f"The data gives {counted(tokens, 'token')} in {counted(len(rows), 'row')}, "
            f"of the {samples:,} x {seq_len:,} asked for."
        )
        if tokens < _FEW_TOKENS:
            note += " That is very few; more text would give a better model."
        notes.add(note)


def _random_rows(vocab_size: int, width: int, seed: int) -> list[list[int]]:
    generator = random.Random(f"held out {seed}")
    return [generator.choices(range(vocab_size), k=width) for _ in range(_HELD_OUT_ROWS)]
