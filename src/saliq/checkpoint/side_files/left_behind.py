"""Telling the user which of a folder's files a result does not get."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from saliq.checkpoint.side_files.kinds import WEIGHTS, matches
from saliq.checkpoint.side_files.selection import DESCRIPTIONS, leads_astray
from saliq.core.names import LITTER

_MOST_NAMED = 12
_UNREMARKABLE = (
    *(*DESCRIPTIONS, *WEIGHTS, *sorted(LITTER), "saliq-*", "adapter_model.*"),
    *(".git", ".gitattributes", ".cache", "__pycache__"),
)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _unused(root: Path, folder: Path, used: set[Path], holders: set[Path]) -> Iterator[str]:
    for entry in sorted(folder.glob("*")):
        name = entry.relative_to(root).as_posix()
        if entry in used or matches(entry.name, _UNREMARKABLE):
            continue
        if entry in holders:
            yield from _unused(root, entry, used, holders)
        elif entry.is_dir():
            yield f"{name}/"
        else:
            yield f"{name} (a link to another file)" if leads_astray(entry) else name


def left_behind(folder: Path, used: Iterable[Path]) -> list[str]:
    """A note for the terminal, if one is due. It belongs in no file: the names may be private."""
    folder, taken = folder.absolute(), {file.absolute() for file in used}
    holders = {parent for file in taken for parent in file.parents}
    if not (names := list(_unused(folder, folder, taken, holders))):
        return []
    return [f"Left behind in {folder}, as the model does not need them: {listed(names)}."]
