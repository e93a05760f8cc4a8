"""Bytes on disk to text, in whichever encoding an editor or a spreadsheet chose."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer

from saliq.calibration import limits
from saliq.calibration.samples import with_unix_newlines
from saliq.core.errors import CalibrationError, first_line

DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
WINDOWS_ENCODING = "cp1252"
# Given a free choice, the detector takes Western text for one of a dozen similar code pages.
_UNMARKED_ENCODINGS = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be", WINDOWS_ENCODING]

# UTF-32's mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or an Office file; unpack it, or save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Office file; save it as CSV or text",
    b"%PDF-": "a PDF; save it as text",
    b"\x1f\x8b": "gzipped; add .gz to its name",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}
_PROBE_BYTES = 1 << 16
_CONTROL_CHARACTER = re.compile("[\x00-\x06\x0e-\x19]")


@dataclass(frozen=True)
class FileText:
    text: str
    encoding: str
    complete: bool


def read_text(path: Path) -> str:
    """All of a text file, with Unix line ends and no byte-order mark."""
    path = Path(path).expanduser()
    limit = limits.WHOLE_TEXT_BYTES
    if not (path.is_file() and path.stat().st_size > limit):
        decoded = read_start(path, limit)
        if decoded.complete:
            return decoded.text
    raise CalibrationError(f"{path} is larger than {limit // limits.MIB} MiB; use a part of it.")


def read_start(path: Path, limit: int) -> FileText:
    """The text in the first `limit` bytes, counted after unpacking."""
    raw = read_bytes(path, limit + 1)
    complete = len(raw) <= limit
    for signature, description in _SIGNATURES.items():
        if raw.startswith(signature):
            raise CalibrationError(f"{path} is {description}.")
    text, encoding = _decode(raw[:limit], complete, path)
    # Files joined with `cat` keep their marks, and `copy` ends its output with Ctrl-Z.
    text = with_unix_newlines(text).replace("\ufeff", "").removesuffix("\x1a")
    return FileText(text, encoding, complete)


def read_bytes(path: Path, limit: int) -> bytes:
    opener = DECOMPRESSORS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as stream:
            return stream.read(limit)
    except FileNotFoundError:
        raise CalibrationError(f"{path}: no such file.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise CalibrationError(f"{path} cannot be read: {reason}.") from error


def _decode(raw: bytes, complete: bool, path: Path) -> tuple[str, str]:
    """Only a file that is neither marked nor UTF-8 is guessed at: formulas mislead the detector."""
    marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), None)
    encoding, refusal = marked or "utf-8", f"{path} is not a text file."
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(raw, final=complete)
        if not _is_binary(text):
            return text, encoding
    except UnicodeDecodeError as error:
        if not _is_binary(raw[:_PROBE_BYTES].decode(encoding, "replace")):
            line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
            refusal = (
                f"{path}, line {line}: not valid {encoding.upper()}. The file is damaged, mixes "
                "encodings or uses a regional one; save it as UTF-8."
            )
    whole_units = raw if complete else raw[: len(raw) // 4 * 4]
    guess = charset_normalizer.from_bytes(whole_units, cp_isolation=_UNMARKED_ENCODINGS).best()
    if marked or guess is None or _is_binary(str(guess)):
        raise CalibrationError(refusal)
    if guess.encoding == WINDOWS_ENCODING and _is_damaged_utf8(raw):
        raise CalibrationError(refusal)
    return str(guess), guess.encoding


def _is_binary(text: str) -> bool:
    probe = text[:_PROBE_BYTES]
    return len(_CONTROL_CHARACTER.findall(probe)) > len(probe) // 100


def _is_damaged_utf8(raw: bytes) -> bool:
    """Read as Windows-1252 for the sake of one bad byte, it would have every accent garbled."""
    ascii_bytes = len(raw.decode("ascii", "ignore"))
    in_valid_utf8 = len(raw.decode("utf-8", "ignore").encode()) - ascii_bytes
    return in_valid_utf8 >= (len(raw) - ascii_bytes) / 4
