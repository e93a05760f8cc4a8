"""The tokens of a long text, in memory that does not grow with it.

A tokenizer takes some 200 bytes for each character that it is given at once.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from saliq.calibration import limits, read_text
from saliq.calibration.readers.decoding import DECOMPRESSORS, read_start

_PIECE = 1 << 16
# Characters on each side of a cut that are tokenized to see whether it is safe.
_CONTEXT = 256
_CUTS_TRIED = 8
_WORD_END = re.compile(r"(?<=\w)(?=\W)")


def pieces_of(text: str) -> Iterator[str]:
    return (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def file_pieces(file: Path) -> Iterator[str]:
    """Together they are `read_text(file)`, and they fail where that does."""
    file = file.expanduser()
    if file.is_file() and file.stat().st_size <= limits.WHOLE_TEXT_BYTES:
        encoding = read_start(file, _PIECE).encoding
        if _is_all_in(encoding, file):
            return _decoded(file, encoding)
    # A pipe can be read but once, and only the whole of a file shows a late change of encoding.
    return pieces_of(read_text(file))


def _is_all_in(encoding: str, file: Path) -> bool:
    try:
        sizes = itertools.accumulate(len(p.encode(encoding)) for p in _decoded(file, encoding))
        return all(size <= limits.WHOLE_TEXT_BYTES for size in sizes)
    except Exception:  # Each decompressor has errors of its own, which `read_text` explains.
        return False


def _decoded(file: Path, encoding: str) -> Iterator[str]:
    opener = DECOMPRESSORS.get(file.suffix.lower(), open)
    with opener(file, "rt", encoding=encoding) as stream:
        piece = stream.read(_PIECE)
        while following := stream.read(_PIECE):
            yield piece.replace("\ufeff", "")
            piece = following
        yield piece.replace("\ufeff", "").removesuffix("\x1a")


def token_runs(tokenizer: PreTrainedTokenizerBase, pieces: Iterable[str]) -> Iterator[list[int]]:
    """Together they are the tokens of the joined `pieces`, with no special ones added.

    Each run is tokenized behind the text before it, since many tokenizers mark a text's start.
    """

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    text, known = "", 0  # So many tokens at the start of `text` have been given already.
    for piece in pieces:
        start = max(len(text), _CONTEXT)
        text += piece
        ends = _WORD_END.finditer(text, start, max(start, len(text) - _CONTEXT))
        for cut in (found.start() for found in itertools.islice(ends, _CUTS_TRIED)):
            before = encode(text[cut - _CONTEXT : cut])
            if encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                yield encode(text[:cut])[known:]
                text, known = text[cut - _CONTEXT :], len(before)
                break
    yield encode(text)[known:]
