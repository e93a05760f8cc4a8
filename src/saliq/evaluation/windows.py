"""The runs of tokens that models are scored on."""

import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from saliq.calibration.embedded import corpus_held_out
from saliq.calibration.encoder import Encoder
from saliq.calibration.notes import Notes
from saliq.core.errors import CalibrationError
from saliq.evaluation.long_texts import file_pieces, token_runs

# The first token is never predicted.
SHORTEST_WINDOW = 2
_ID_TYPE = "i"


def text_windows(
    file: Path, tokenizer: PreTrainedTokenizerBase, count: int, length: int
) -> list[list[int]]:
    """At most `count` whole windows, evenly spaced; or all of a text that fills none."""
    size = array(_ID_TYPE).itemsize
    # Where the windows lie depends on how many tokens there are, so all wait on the disk.
    with tempfile.TemporaryFile() as ids:
        for run in token_runs(tokenizer, _unless_blank(file_pieces(file))):
            array(_ID_TYPE, run).tofile(ids)
        if (total := ids.tell() // size) < SHORTEST_WINDOW:
            raise CalibrationError(
                f"{file} is empty or too short: a score needs two tokens or more."
            )
        whole, windows = max(1, total // length), []
        for index in range(0, whole, max(1, whole // count))[:count]:
            ids.seek(index * length * size)
            windows.append(array(_ID_TYPE, ids.read(length * size)).tolist())
    return windows


def _unless_blank(pieces: Iterator[str]) -> Iterator[str]:
    opening = []
    for piece in pieces:
        opening.append(piece)
        if piece.strip():
            yield from opening
            yield from pieces


def held_out_windows(
    tokenizer: PreTrainedTokenizerBase, count: int, length: int
) -> dict[str, list[list[int]]]:
    """For each kind of text, the start of at most `count` documents that calibration never sees."""
    notes = Notes()
    encoder = Encoder(tokenizer, len(tokenizer), {}, notes)
    by_kind = corpus_held_out(encoder, width=length, rows=[], notes=notes)
    return {kind: rows[:count] for kind, rows in by_kind.items()}
