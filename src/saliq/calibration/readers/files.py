"""A file, or a folder of them, to samples."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from saliq.calibration import limits
from saliq.calibration.media import Media, kind_of
from saliq.calibration.notes import Notes, read_in_part
from saliq.calibration.readers.decoding import DECOMPRESSORS, WINDOWS_ENCODING, FileText, read_start
from saliq.calibration.readers.illustrated import bare
from saliq.calibration.readers.json_files import has_json_record_first, json_items
from saliq.calibration.readers.parquet import parquet_items
from saliq.calibration.readers.records import read_items
from saliq.calibration.readers.tables import has_known_header, table_items
from saliq.calibration.samples import Found, Illustrated, tidy
from saliq.core.errors import CalibrationError
from saliq.core.text import counted

_JSON = {".json", ".jsonl", ".ndjson"}
_TABLES = {".csv", ".tsv", ".tab"}
_PARQUET = {".parquet", ".pq"}
_UNSTRUCTURED = {".txt", ".text", ".raw", ""}
DATA_SUFFIXES = _JSON | _TABLES | _PARQUET | {*DECOMPRESSORS, ".txt", ".text", ".md"}

# A folder may hold settings and pictures too, but a broken file of these kinds was meant as data.
_NEVER_SKIPPED = (_JSON | _TABLES | _PARQUET | {".txt"}) - {".json"}
_ABOUT_THE_FOLDER = {"readme", "license", "licence", "dataset_info", "dataset_infos"}
# Data that a chat model wrote is often saved with the fence around it.
_CODE_FENCE = re.compile(r"```\w*(\n.*\n)```", re.DOTALL)
_TOOL_FOLDERS = {"__pycache__", "__MACOSX", "node_modules"}

# Nobody wraps text wider than this.
_WIDEST_WRAP = 160
_LINES_TO_JUDGE = 5_000
_SENTENCE_END = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u061f\u0964][\"'\u201d\u2019\u00bb)]*$")


def read_path(path: Path, column: str | None, notes: Notes, sees: bool) -> Iterator[Found]:
    """`sees` is whether the model takes images and video."""
    paths = _files_under(path) if path.is_dir() else [path]
    media = {file: Media(kind, file.absolute()) for file in paths if (kind := kind_of(file.name))}
    if not sees and len(media) == len(paths):
        raise CalibrationError(f"{paths[0]} is not a text file, and this model reads only text.")
    if sees and media:
        return _read_with_media(paths, media, column, notes)
    if path.is_dir():
        return _read_files(paths, column, notes, sees)
    return read_file(path, column, notes, limits.FILE_BYTES, sees)


def _read_with_media(
    paths: list[Path], media: dict[Path, Media], column: str | None, notes: Notes
) -> Iterator[Found]:
    """Media that no record names stand alone, or with the caption in the `.txt` of their name."""
    captions = {file.with_suffix(".txt") for file in media}.intersection(paths)
    others = [path for path in paths if path not in media and path not in captions]
    named = set()
    for sample in _read_files(others, column, notes, sees=True, must_give=False):
        if isinstance(sample, Illustrated):
            named |= {m.source.resolve() for m in sample.media if isinstance(m.source, Path)}
        yield sample
    for file, found in media.items():
        if named.isdisjoint((file.resolve(), file.parent.resolve())):
            beside = file.with_suffix(".txt")
            text = read_start(beside, limits.CAPTION_BYTES).text if beside in captions else ""
            yield bare([found], tidy(text))


def _format_of(path: Path) -> str:
    inner = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
    return inner.suffix.lower()


def read_file(
    path: Path, column: str | None, notes: Notes, limit: int, sees: bool
) -> Iterator[Found]:
    """The samples in its first `limit` bytes."""
    beside = path.parent if sees else None
    if _format_of(path) in _PARQUET:
        yield from read_items(parquet_items(path, limit, notes), path.name, column, notes, beside)
        return
    decoded = read_start(path, limit)
    if decoded.encoding == WINDOWS_ENCODING:
        notes.add(f"{path.name} is not UTF-8; it was read as Windows-1252.")
    if not decoded.complete:
        notes.add(read_in_part(path.name, limit))
    yield from read_items(_items(path, decoded, column, notes), path.name, column, notes, beside)


def _items(path: Path, decoded: FileText, column: str | None, notes: Notes) -> Iterable[Any]:
    suffix, text = _format_of(path), decoded.text
    unstructured = suffix in _UNSTRUCTURED
    if suffix in _JSON | _TABLES and (fenced := _CODE_FENCE.fullmatch(text.strip())):
        decoded = replace(decoded, text=fenced[1])
    if suffix in _JSON or (unstructured and has_json_record_first(text)):
        return json_items(decoded, path.name, column)
    if suffix in _TABLES or (unstructured and has_known_header(text, column)):
        return table_items(decoded, path.name, column, notes)
    if unstructured and is_one_document_a_line(text):
        notes.add("Each line of plain text was taken as one document.")
        whole_lines = text if decoded.complete else text.rpartition("\n")[0]
        return filter(str.strip, whole_lines.split("\n"))
    return [text]


def _read_files(
    paths: list[Path], column: str | None, notes: Notes, sees: bool, must_give: bool = True
) -> Iterator[Found]:
    share = max(limits.FILE_BYTES // max(1, len(paths)), limits.SMALLEST_FILE_SHARE)
    failures: list[tuple[Path, CalibrationError]] = []
    for path in paths:
        try:
            yield from read_file(path, column, notes, share, sees)
        except CalibrationError as error:
            if _format_of(path) in _NEVER_SKIPPED:
                raise
            failures.append((path, error))
    if must_give and len(failures) == len(paths):
        raise failures[0][1]
    if failures:
        path, reason = failures[0]
        example = str(reason).replace(str(path), path.name)
        notes.add(f"Skipped {counted(len(failures), 'unreadable file')}, such as: {example}")


def _files_under(folder: Path) -> list[Path]:
    paths: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name not in _TOOL_FOLDERS]
        found = (Path(parent, name) for name in names if not name.startswith((".", "~$")))
        paths += filter(Path.is_file, found)
        if len(paths) > limits.FOLDER_FILES:
            raise CalibrationError(
                f"{folder} holds more than {limits.FOLDER_FILES:,} files; name a part of it."
            )
    if not paths:
        raise CalibrationError(f"{folder} is empty: it holds no files to calibrate on.")
    data = [path for path in paths if path.stem.lower() not in _ABOUT_THE_FOLDER]
    # Scattered, so that a folder too large to read is not represented by its first subfolder.
    return sorted(
        data or paths,
        key=lambda path: hashlib.sha256(os.fsencode(path.relative_to(folder).as_posix())).digest(),
    )


def is_one_document_a_line(text: str) -> bool:
    """In doubt, no: lines kept in order lose nothing, while shuffled code or prose is nonsense."""
    lines = [line.rstrip() for line in text.split("\n", _LINES_TO_JUDGE)[:_LINES_TO_JUDGE]]
    lines = [line for line in lines if line]
    indented = sum(line.startswith(("  ", "\t")) for line in lines)
    if len(lines) < 2 or len(lines) / 5 < indented < len(lines):
        return False
    unwrapped = sum(len(line) for line in lines if len(line) > _WIDEST_WRAP)
    finished = sum(bool(_SENTENCE_END.search(line[-8:])) for line in lines)
    return unwrapped > sum(map(len, lines)) / 2 or finished >= 0.7 * len(lines)
