"""Whatever the user passed, to a bounded list of samples and a name for it."""

import difflib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from saliq.calibration import limits
from saliq.calibration.notes import Notes
from saliq.calibration.readers import hub
from saliq.calibration.readers.containers import items_of
from saliq.calibration.readers.files import read_path
from saliq.calibration.readers.records import read_items
from saliq.calibration.samples import ChatSample, Found, Illustrated, TokenIds, size
from saliq.core.errors import CalibrationError
from saliq.core.text import counted

# A file, a folder or a Hub name; or texts, token ids, conversations, records or paths.
CalibrationData: TypeAlias = str | os.PathLike[str] | Iterable[Any] | Mapping[str, Any]

_LONGEST_PATH = 1024
_NOUNS = {
    str: "text",
    ChatSample: "conversation",
    TokenIds: "token-id row",
    Illustrated: "media sample",
}


def load(
    data: CalibrationData, rows: int, column: str | None, notes: Notes, sees: bool = False
) -> tuple[list[Found], str]:
    """The samples, and their origin in words that are safe to publish."""
    here = Path() if sees else None
    if isinstance(data, str) and ("\n" in data or len(data) > _LONGEST_PATH or not data.strip()):
        data = [data]
    if isinstance(data, bytes | bytearray):
        raise CalibrationError("The calibration data is bytes; decode it to text first.")
    if isinstance(data, str) and not _exists(data) and hub.is_hub_name(data):
        most = max(limits.HUB_RECORDS, limits.HUB_RECORDS_PER_ROW * rows)
        stream = read_items(hub.hub_items(data, notes), data, column, notes, here, most)
        return _take(stream, data, notes), data
    if paths := _paths_in(data):
        stream = (sample for path in paths for sample in read_path(path, column, notes, sees))
        return _take(stream, ", ".join(map(_name_of, paths)), notes), _kind_of(paths)
    stream = read_items(items_of(data, column), "the calibration data", column, notes, here)
    samples = _take(stream, "The calibration data", notes)
    return samples, _describe(samples)


def _paths_in(data: CalibrationData) -> list[Path]:
    if isinstance(data, str | os.PathLike):
        return [_existing(data)]
    if isinstance(data, list | tuple) and all(isinstance(item, os.PathLike) for item in data):
        return [_existing(path) for path in data]
    return []


def _kind_of(paths: list[Path]) -> str:
    """Reports are published, and a file's name may be private."""
    if len(paths) > 1:
        return f"{len(paths):,} local paths"
    return "a local folder" if paths[0].is_dir() else "a local file"


def _expanded(name: str | os.PathLike[str]) -> Path:
    # The os.path functions give up quietly where pathlib's raise: no such user, name too long.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _exists(name: str | os.PathLike[str]) -> bool:
    return os.access(_expanded(name), os.F_OK)


def _name_of(path: Path) -> str:
    return path.resolve().name if path.name in ("", "..") else path.name


def _existing(name: str | os.PathLike[str]) -> Path:
    path = _expanded(name)
    if _exists(path):
        return path
    neighbours = [entry.name for entry in path.parent.glob("*")] if _exists(path.parent) else []
    if close := difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.8):
        hint = f"Did you mean {path.with_name(close[0])}?"
    elif " " in path.name and not path.suffix[1:].isalnum():
        hint = "To calibrate on this text itself, pass it in a list."
    else:
        hint = f"A Hub data set is named {hub.PREFIX}{hub.NAME_FORMAT}."
    raise CalibrationError(f"{path}: no such file or folder. {hint}")


def _take(stream: Iterator[Found], name: str, notes: Notes) -> list[Found]:
    samples: list[Found] = []
    characters = 0
    for sample in stream:
        if characters >= limits.CHARACTERS or len(samples) >= limits.RECORDS:
            notes.add(f"Reading stopped after {_describe(samples)}; the rest was not looked at.")
            break
        samples.append(sample)
        characters += size(sample)
    if not samples:
        raise CalibrationError(
            f"{name} is empty or blank. "
            "Give some text, or leave out --calib to use the embedded corpus."
        )
    return samples


def _describe(samples: list[Found]) -> str:
    counts = Counter(map(type, samples))
    return ", ".join(counted(counts[kind], noun) for kind, noun in _NOUNS.items() if counts[kind])
