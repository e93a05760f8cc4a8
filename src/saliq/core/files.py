"""Reading JSON as people save it, and writing files so that a crash cannot tear them."""

import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from saliq.core.errors import ModelError, OutputError, SaliqError, SettingsError, first_line

MAX_JSON_BYTES = 100 << 20

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def read_json_value(path: Path, failure: type[SaliqError] = ModelError) -> object:
    """JSON in UTF-8, -16 or -32, with or without a byte order mark."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise failure(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
        return json.loads(path.read_bytes())
    except SaliqError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise failure(f"{path} cannot be read as JSON: {first_line(error)}") from error


def read_json(path: Path, failure: type[SaliqError] = ModelError) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path, failure), dict):
        raise failure(f"{path} should hold a JSON object.")
    return content


def read_versioned(path: Path, readable: int) -> dict[str, Any]:
    """A JSON file of saliq's own, whose `schema_version` must be `readable`."""
    content = read_json(path, OutputError)
    if (version := content.get("schema_version")) != readable:
        raise OutputError(
            f"{path} has schema version {version!r:.40}, and this saliq reads version {readable}."
        )
    return content


def sync(path: Path) -> None:
    """Flush a file, or the list of a folder's entries, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """After any crash, `path` is either as it was or complete."""
    partial = path.with_name(path.name + ".partial")
    try:
        write(partial)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_json(path: Path, content: object, indent: int | None = 2) -> None:
    text = json.dumps(content, indent=indent) + "\n"
    write_atomically(path, lambda partial: partial.write_text(text, "utf-8"))


def create_like(source: Path, target: Path) -> None:
    """An empty file that no more people can read than can read `source`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    target.touch(mode=source.stat().st_mode & 0o066 | 0o600)


def copy_file(source: Path, target: Path) -> None:
    """At no moment can more people read the copy than can read `source`."""
    create_like(source, target)
    shutil.copyfile(source, target)


def parse_bytes(size: object, option: str) -> int:
    if isinstance(size, int) and not isinstance(size, bool) and size >= 0:
        return size
    if not isinstance(size, str) or not (found := _SIZE.fullmatch(size.strip())):
        raise SettingsError(f"{option} takes sizes such as 6GiB or 500MB, not {size!r}.")
    number, prefix, is_binary = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if is_binary else 1000) ** power)


def format_bytes(count: float) -> str:
    for unit, size in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1024:.1f} KiB"


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()
