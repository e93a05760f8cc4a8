"""Where a result goes: whose the place is, who may write to it, and how it appears there."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from saliq.conversion.inventory import Inventory
from saliq.conversion.locating import WORK_FOLDER
from saliq.conversion.replacing import Replacement
from saliq.conversion.staging import Staging
from saliq.core.errors import OutputError
from saliq.core.files import read_versioned, sync, write_atomically
from saliq.core.names import CONFIG_FILE, LITTER, PAGE_FILE, RECORD_FILE

SCHEMA_VERSION = 1
_LOCK_FILE = "lock"


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / RECORD_FILE
    record = read_versioned(path, SCHEMA_VERSION)
    if not isinstance(record.get("files"), dict) or not isinstance(record.get("losses"), list):
        raise OutputError(f"{path} is damaged.")
    return record


def clear(work: Path, keep: Iterable[Path] = ()) -> None:
    """Empty a work folder that is `locked`."""
    for entry in set(work.glob("*")) - {work / _LOCK_FILE, *keep}:
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


@contextlib.contextmanager
def locked(work: Path, destination: Path, keep_with: str | None = None) -> Iterator[None]:
    """Hold the folder `work` alone. No trace of it is left, unless it has the file `keep_with`."""
    if work.is_symlink():
        raise OutputError(f"{work} is a link, which saliq did not make.")
    created = [path for path in work.parents if not path.exists()]
    work.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(work / _LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise OutputError(f"Another saliq run is writing to {destination}.") from None
    try:
        yield
    finally:
        is_kept = keep_with is not None and (work / keep_with).exists()
        if not is_kept:
            clear(work)
        lock.release()
        if not is_kept:
            with contextlib.suppress(OSError):  # Folders that are not empty stay.
                (work / _LOCK_FILE).unlink(missing_ok=True)
                for path in (work, *created):
                    path.rmdir()


def foreign_names(folder: Path, work: str) -> set[str]:
    """Of what is in an output folder, apart from litter and the folder `work`."""
    if folder.exists() and not folder.is_dir():
        raise OutputError(f"{folder} is a file. Choose a new or empty folder.")
    return {entry.name for entry in folder.glob("*")} - LITTER - {work, PAGE_FILE}


def refuse_foreign(folder: Path, names: Iterable[str], writer: str) -> OutputError:
    return OutputError(
        f"{folder} holds files that {writer} did not write, such as {min(names)}. "
        "They are never removed, even by --overwrite. Choose a new or empty folder."
    )


class FileDestination:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite

    def check(self) -> None:
        if self.path.exists() and not self._overwrite:
            raise OutputError(f"{self.path} exists. --overwrite replaces it.")

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields a file to write. It takes the destination's place if all goes well."""
        work = self.path.with_name(f".{self.path.name}.{WORK_FOLDER}")
        with locked(work, self.path):
            self.check()
            yield work / "partial"
            (work / "partial").replace(self.path)
            sync(self.path.parent)

    def add_beside(self, suffix: str, text: str) -> str:
        """No record says whose a file of that name is, so it stays. Returns what to say."""
        path, content = self.path.with_suffix(f".{suffix}"), text.encode()
        if not os.path.lexists(path):
            write_atomically(path, lambda partial: partial.write_bytes(content))
        elif not path.is_file() or path.read_bytes() != content:
            return f"{path.name} was there, and stays. For this model's, remove it and repeat."
        return f"Its {suffix} is {path.name}."


class FolderDestination:
    def __init__(self, path: Path, overwrite: bool, source: Path) -> None:
        self.path, self._overwrite, self._source = path, overwrite, source
        self.notes: list[str] = []  # on what became of the user's own files

    def _earlier(self) -> Inventory:
        """What an earlier conversion put here, by its own record."""
        if not (self.path / RECORD_FILE).is_file():
            return Inventory(self.path)
        return Inventory.of(read_record(self.path), self.path / RECORD_FILE)

    def check(self) -> None:
        others = foreign_names(self.path, WORK_FOLDER)
        if others and not self._earlier().sizes:
            raise refuse_foreign(self.path, others, "`saliq convert`")
        if CONFIG_FILE in others and not self._overwrite:
            raise OutputError(f"{self.path} holds an earlier conversion. --overwrite replaces it.")

    @contextlib.contextmanager
    def staging(self) -> Iterator[Staging]:
        """The files that it is given move in if all goes well. One must be the record."""
        work = self.path / WORK_FOLDER
        with locked(work, self.path):
            self.check()
            clear(work)  # of a killed run's files
            staging = Staging(work)
            yield staging
            record = staging.files.pop(RECORD_FILE)
            replacement = Replacement(self._earlier(), staging.files, self._source)
            self.notes = replacement.carry_out(RECORD_FILE, record)
