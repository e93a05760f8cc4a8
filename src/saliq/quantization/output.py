"""The output folder of `quantize`: the result that is in it, and the sealed one that is to come."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from saliq.checkpoint.side_files.kinds import is_inside
from saliq.conversion.destination import clear, foreign_names, locked, read_record, refuse_foreign
from saliq.conversion.inventory import Inventory
from saliq.conversion.replacing import Replacement
from saliq.conversion.staging import restore_pieces
from saliq.core.errors import OutputError
from saliq.core.files import file_digest, read_json, write_json
from saliq.core.names import CONFIG_FILE, RECORD_FILE, REPORT_FILE, UNFINISHED_FOLDER
from saliq.quantization.report import SCHEMA_VERSION, read_report, read_report_file

JOURNAL_FILE = "journal.json"
_MANIFEST_FILE = "manifest.json"


def check_apart(source: Path, out: Path) -> None:
    source, out = source.resolve(), out.resolve()
    if out.is_relative_to(source) or source.is_relative_to(out):
        raise OutputError(
            f"The output {out} overlaps the source {source}, which is never modified. "
            "Choose a folder outside it."
        )


def damaged_files(folder: Path) -> list[str]:
    """A sentence for each, by the folder's report or record of conversion. It reads every file.

    An edited or removed card is no damage, and neither is an edited config that still parses.
    """
    for name, read in ((REPORT_FILE, read_report), (RECORD_FILE, read_record)):
        if (folder / name).is_file():
            return Inventory.of(read(folder), folder / name).damage()
    return []


class Manifest:
    """A sealed result's files, with where each waits in the folder `work`.

    One that is no longer there has been moved into the folder around it.
    """

    def __init__(self, work: Path) -> None:
        self._work, self._folder = work, work.parent
        self._path = work / _MANIFEST_FILE

    def write(self, places: dict[str, Path]) -> None:
        work = self._work.absolute()
        inner = {name: p.absolute().relative_to(work).as_posix() for name, p in places.items()}
        write_json(self._path, inner)

    def places(self) -> dict[str, Path]:
        stored = read_json(self._path, OutputError)
        if not all(
            isinstance(text, str) and is_inside(text) for text in (*stored, *stored.values())
        ):
            raise OutputError(f"{self._path} is damaged.")
        return {name: self._work / place for name, place in stored.items()}

    def is_sound(self) -> bool:
        """Whether every file is as the result's report has it.

        The first release's never is: it has no digests, and lists private files of the source.
        """
        try:
            files = {n: p if p.exists() else self._folder / n for n, p in self.places().items()}
            digests = read_report_file(files.pop(REPORT_FILE))["digests"]
            return digests == {name: file_digest(path) for name, path in files.items()}
        except (OutputError, OSError, KeyError):
            return False

    def withdraw(self) -> None:
        """So that the result is sealed anew. Blocks that were moved in return to the journal."""
        try:
            places = {} if (self._folder / CONFIG_FILE).exists() else self.places()
        except OutputError:
            places = {}
        for name, place in places.items():
            moved = self._folder / name
            if place.suffix == ".shard" and not place.exists() and moved.is_file():
                moved.replace(place)
        self._path.unlink(missing_ok=True)
        restore_pieces(self._work)


class Output:
    """An earlier result stays as it is until the new one is whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.work = folder / UNFINISHED_FOLDER
        self.manifest = Manifest(self.work)

    def report(self, overwrite: bool) -> dict[str, Any] | None:
        """That of the result which is here, whole or in part. `overwrite` forgives its damage."""
        if not (self.folder / REPORT_FILE).is_file():
            return None
        try:
            return read_report(self.folder)
        except OutputError as error:
            if self._has_later_report():
                raise
            if overwrite:
                return None
            raise OutputError(f"{error} --overwrite makes the result again.") from error

    def _has_later_report(self) -> bool:
        with contextlib.suppress(OutputError):
            version = read_json(self.folder / REPORT_FILE, OutputError).get("schema_version")
            return isinstance(version, int) and version > SCHEMA_VERSION
        return False

    def inventory(self) -> Inventory:
        if (report := self.report(overwrite=True)) is None:
            return Inventory(self.folder)
        return Inventory.of(report, self.folder / REPORT_FILE)

    def holds_model(self) -> bool:
        return (self.folder / CONFIG_FILE).is_file()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder alone. A run that ends before it has a journal leaves no trace."""
        names = foreign_names(self.folder, UNFINISHED_FOLDER)
        if names and REPORT_FILE not in names and not (self.work / JOURNAL_FILE).is_file():
            raise refuse_foreign(self.folder, names, "saliq")
        with locked(self.work, self.folder, keep_with=JOURNAL_FILE):
            yield

    def clear_work(self, keep: Iterable[Path] = ()) -> None:
        (self.work / JOURNAL_FILE).unlink(missing_ok=True)  # First: it vouches for the rest.
        clear(self.work, keep)

    def publish(self, source: Path) -> list[str]:
        """Move in what the manifest lists. After a crash, doing so again completes the move.

        Returns what to say of the user's own files.
        """
        places = self.manifest.places()
        report = places.pop(REPORT_FILE)
        waiting = {name: place for name, place in places.items() if place.exists()}
        replacement = Replacement(self.inventory(), waiting, source, places.keys() - waiting.keys())
        notes = replacement.carry_out(REPORT_FILE, report)
        self.clear_work()
        return notes
