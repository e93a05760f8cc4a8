"""Moving a finished result into a folder that may hold an earlier one, and the user's own files.

`config.json` leaves first and arrives last, so only a whole model can be loaded. The report or
record changes in between, so it always lists every file of ours that is there. After a crash,
doing the same again completes the move.
"""

import contextlib
import filecmp
import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

from saliq.checkpoint.side_files.kinds import WEIGHTS, is_document, matches
from saliq.checkpoint.side_files.left_behind import listed
from saliq.conversion.inventory import Inventory, is_of_the_weights
from saliq.core.files import sync
from saliq.core.names import CONFIG_FILE, PAGE_FILE

ASIDE_FOLDER = "saliq-replaced"


def _arrival(name: str) -> tuple[bool, bool, str]:
    return name == CONFIG_FILE, PurePosixPath(name).name == CONFIG_FILE, name


def _is_twin(path: Path, other: Path | None) -> bool:
    if other is None or not (path.is_file() and other.is_file()) or path.samefile(other):
        return False
    return filecmp.cmp(path, other, shallow=False)


def _obstacle(folder: Path, name: str) -> str | None:
    """A file or link that stands where a folder of `name` would. Nothing goes through a link."""
    for parent in reversed(PurePosixPath(name).parents[:-1]):
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            return parent.as_posix()
    return None


class Replacement:
    """Settles what becomes of each file that is there, before any is touched.

    `arriving` are the new files by name, without the report or record. `arrived` were moved in
    before a crash. `source` is the folder that the earlier result may have had copies from.
    """

    def __init__(
        self,
        earlier: Inventory,
        arriving: Mapping[str, Path],
        source: Path,
        arrived: Collection[str] = (),
    ) -> None:
        self._earlier, self._folder, self._arriving = earlier, earlier.folder, arriving
        self._removed: list[str] = []
        self._staying: list[str] = []
        self._places: list[str] = []  # of what has been set aside
        self._aside = {o for name in arriving if (o := _obstacle(self._folder, name))}
        for name in sorted({*earlier.sizes, *arriving, *self._stray_weights()} - set(arrived)):
            path = self._folder / name
            if not os.path.lexists(path) or _obstacle(self._folder, name):
                continue
            state = not path.is_symlink() and earlier.is_as_written(name)
            original = source / name if state is None else None
            if state or _is_twin(path, arriving.get(name)) or _is_twin(path, original):
                self._removed.append(name)
            elif self._may_stay(name, is_surely_edited=state is False):
                self._staying.append(name)
            else:
                self._aside.add(name)

    def _stray_weights(self) -> Iterator[str]:
        """Whoever wrote them, a loader might take them for the new ones."""
        for inner in {PurePosixPath(name).parent for name in self._arriving}:
            names = (file.name for file in (self._folder / inner).glob("model*"))
            yield from ((inner / name).as_posix() for name in names if matches(name, WEIGHTS))

    def _may_stay(self, name: str, is_surely_edited: bool) -> bool:
        earlier = self._earlier
        if name not in self._arriving:
            return not (earlier.is_loaded(name) or matches(PurePosixPath(name).name, WEIGHTS))
        if is_of_the_weights(name) or not earlier.could_be_edited(name):
            return False
        # An edit of the very file that would arrive still holds.
        if earlier.was_written_as(name, self._arriving[name]):
            return True
        return is_document(name) and is_surely_edited

    def _set_aside(self, name: str) -> None:
        folders = (f"{ASIDE_FOLDER}-{n}" if n > 1 else ASIDE_FOLDER for n in itertools.count(1))
        for place in (f"{folder}/{name}" for folder in folders):
            if not (os.path.lexists(self._folder / place) or _obstacle(self._folder, place)):
                (self._folder / place).parent.mkdir(parents=True, exist_ok=True)
                (self._folder / name).rename(self._folder / place)
                self._places.append(place)
                return

    def _clear(self) -> None:
        (self._folder / PAGE_FILE).unlink(missing_ok=True)  # It describes the earlier result.
        for name in sorted({*self._removed, *self._aside}, key=_arrival, reverse=True):
            if name in self._aside:
                self._set_aside(name)
            else:
                (self._folder / name).unlink()
            if name == CONFIG_FILE:
                sync(self._folder)
            with contextlib.suppress(OSError):
                for parent in PurePosixPath(name).parents[:-1]:
                    (self._folder / parent).rmdir()
        sync(self._folder)

    def carry_out(self, account_name: str, account: Path) -> list[str]:
        """`account` is the new report or record. Returns what to tell the user."""
        folder = self._folder
        if account.exists() and not self._earlier.sizes and (folder / account_name).exists():
            self._aside.add(account_name)  # It could not be read.
        self._clear()
        if account.exists():
            account.replace(folder / account_name)
            sync(folder)
        names = sorted(self._arriving.keys() - set(self._staying), key=_arrival)
        for name in names:
            if name == CONFIG_FILE:
                for inner in {(folder / other).parent for other in names}:
                    sync(inner)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._arriving[name].replace(folder / name)
        sync(folder)
        return self._notes()

    def _notes(self) -> list[str]:
        notes = []
        if self._staying:
            notes.append(f"Kept as they were in {self._folder}: {listed(self._staying)}.")
        if self._aside:
            notes.append(
                f"Set aside in {self._folder}, as saliq did not write them so and they do not fit "
                f"the new model: {listed(sorted(self._places))}."
            )
        return notes


def before_replacing(earlier: Inventory) -> str:
    text = f"The model in {earlier.folder} stays until the new one is whole."
    changed = [
        name
        for name in earlier.sizes
        if earlier.could_be_edited(name) and earlier.is_as_written(name) is False
    ]
    if not changed:
        return text
    return (
        f"{text} Your changes to {listed(changed)} are kept: in place if they fit the new model, "
        f"and otherwise in {ASIDE_FOLDER}."
    )


def needless_copies(earlier: Inventory, copied: Collection[str]) -> list[str]:
    """The first release copied nearly all of a source's folder. `copied` is what is taken now."""
    names = [
        name
        for name in earlier.sizes
        if not (earlier.is_loaded(name) or name in copied or is_of_the_weights(name))
        and (earlier.folder / name).exists()
    ]
    if earlier.is_complete or not names:
        return []
    return [
        f"Warning: {earlier.folder} holds copies of files that the model does not need. Remove "
        f"any that are private before you share it: {listed(names)}."
    ]
