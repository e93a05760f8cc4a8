"""The corpus that ships with the package: model-written texts, and a few that a script made."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

from saliq.calibration.chat import TemplateRejection, as_plain_text
from saliq.calibration.encoder import Encoder
from saliq.calibration.notes import Notes
from saliq.calibration.readers.items import to_samples
from saliq.calibration.rows import Packer
from saliq.calibration.samples import ChatSample, Sample, shuffled

ORIGIN = "embedded corpus (model-written)"
# Of the rows, in percent. Fixed, because a kind's size in tokens depends on the tokenizer.
SHARES = {"prose": 53, "code": 20, "mathematics": 4, "dialogue": 8, "multilingual": 15}
KINDS = tuple(SHARES)


@dataclass(frozen=True)
class Documents:
    calibration: list[Sample]
    held_out: list[Sample]


@cache
def _entries(name: str) -> list[dict[str, Any]]:
    file = resources.files(__package__) / "corpus" / f"{name}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))["document"]


@cache
def documents(kind: str) -> Documents:
    generated = [entry for entry in _entries("generated") if entry["kind"] == kind]
    found = Documents([], [])
    for entry in _entries(kind) + generated:
        part = found.held_out if entry.get("held_out") else found.calibration
        part.extend(to_samples(entry.get("messages") or entry["text"], Notes()))
    return found


def corpus_rows(
    encoder: Encoder, samples: int, seq_len: int, seed: int, notes: Notes
) -> list[list[int]]:
    if samples:
        encoder.require_tokenizer()
    streams = {
        kind: _rows_of(documents(kind).calibration, encoder, seq_len, seed, notes) for kind in KINDS
    }
    return draw_in_shares(streams, samples)


def draw_in_shares(by_kind: Mapping[str, Iterator[list[int]]], samples: int) -> list[list[int]]:
    """Each row comes from the kind that is furthest behind its share."""
    streams = dict(by_kind)
    drawn = dict.fromkeys(streams, 0)
    rows: list[list[int]] = []
    while streams and len(rows) < samples:
        kind = min(streams, key=lambda kind: drawn[kind] / SHARES[kind])
        if row := next(streams[kind], None):
            rows.append(row)
            drawn[kind] += 1
        else:
            del streams[kind]
    return rows


def corpus_held_out(
    encoder: Encoder, width: int, rows: list[list[int]], notes: Notes
) -> dict[str, list[list[int]]]:
    """For each kind, the first `width` tokens of each of its held-out documents."""
    beginnings = [row[:width] for row in rows]

    def first_unseen(sample: Sample) -> list[int] | None:
        # A chat template's preamble can fill a row, and opens calibration rows too.
        pieces = Packer([sample], encoder, width, join=False).rows()
        return next((piece for piece in pieces if piece not in beginnings), None)

    found = {}
    for kind in KINDS:
        samples = fit_to_template(documents(kind).held_out, encoder, notes)
        if held_out := [row for row in map(first_unseen, samples) if row]:
            found[kind] = held_out
    return found


def _rows_of(
    texts: list[Sample], encoder: Encoder, seq_len: int, seed: int, notes: Notes
) -> Iterator[list[int]]:
    """Full rows first, since short ones would waste the few that the user asked for."""
    samples = fit_to_template(shuffled(texts, seed), encoder, notes)
    short = []
    for row in Packer(samples, encoder, seq_len, join=True).rows():
        if len(row) == seq_len:
            yield row
        else:
            short.append(row)
    yield from sorted(short, key=len, reverse=True)


def fit_to_template(samples: list[Sample], encoder: Encoder, notes: Notes) -> list[Sample]:
    """The user cannot mend our conversations, so any that cannot be rendered become prose."""

    def fit(conversation: ChatSample) -> Sample:
        if encoder.has_chat_template:
            try:
                encoder.render(conversation)
                return conversation
            except TemplateRejection:
                notes.add("The chat template fails on embedded dialogue; plain text was used.")
        return as_plain_text(conversation)

    return [fit(sample) if isinstance(sample, ChatSample) else sample for sample in samples]
