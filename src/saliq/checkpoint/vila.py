"""Where a VILA checkpoint keeps its parts, and their files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from saliq.checkpoint.side_files.kinds import VILA_PARTS, WEIGHTS, matches
from saliq.checkpoint.side_files.own_code import holds
from saliq.checkpoint.side_files.selection import side_paths
from saliq.checkpoint.weights import read_places
from saliq.core.errors import ModelError
from saliq.core.files import read_json
from saliq.core.names import CONFIG_FILE

LLM, TOWER, PROJECTOR = VILA_PARTS


@dataclass(frozen=True)
class VilaLayout:
    root: Path
    config: dict[str, Any]
    llm: Path
    tower: Path
    projector: Path


def find_vila(folder: Path) -> VilaLayout | None:
    """`None` for any other model. Its keys tell it, since its `model_type` has changed."""
    if not (folder / CONFIG_FILE).is_file():
        return None
    config = read_json(folder / CONFIG_FILE)
    if not all(config.get(f"{part}_cfg") is not None for part in VILA_PARTS):
        return None
    return VilaLayout(
        folder, config, *(_part(folder, part, config[f"{part}_cfg"]) for part in VILA_PARTS)
    )


def _part(root: Path, name: str, entry: object) -> Path:
    """A path that leads out of the root is one on the machine where the model was trained."""
    places = [root / name]
    if isinstance(entry, str) and "\0" not in entry:
        named = (root / entry).resolve()
        if root.resolve() in named.parents:
            places.insert(0, root / named.relative_to(root.resolve()))
    for place in places:
        if (place / CONFIG_FILE).is_file():
            return place
    elsewhere = f" Copy {entry!r} there." if isinstance(entry, str) else ""
    raise ModelError(
        f"{root} is a VILA checkpoint, but {name}/{CONFIG_FILE} is missing.{elsewhere}"
    )


def weight_files(folder: Path) -> list[Path]:
    """With their index."""
    files = {file for file in folder.glob("*") if matches(file.name, WEIGHTS)}
    for index in [file for file in files if file.suffix == ".json"]:
        files |= {folder / name for name in read_places(index).values() if holds(folder, name)}
    return sorted(files)


def parts_in(root: Path) -> dict[str, Path]:
    """The folders of towers and projectors: each has an entry `NAME_cfg` in the root's config."""
    names = set()
    for key, entry in read_json(root / CONFIG_FILE).items():
        if key.endswith("_cfg") and key != f"{LLM}_cfg":
            places = (str(entry).removeprefix("./").rstrip("/"), key.removesuffix("_cfg"))
            names.update([place for place in places if holds(root, f"{place}/{CONFIG_FILE}")][:1])
    return {name: root / name for name in sorted(names)}


def outer_files(root: Path, parts: Mapping[str, Path]) -> dict[str, Path]:
    """By their names in a result, where each of `parts` lies under its key."""
    files = {
        name: path
        for name, path in side_paths(root).items()
        if name.partition("/")[0] not in (LLM, *parts)
    }
    for part, folder in parts.items():
        own = [folder / CONFIG_FILE, *side_paths(folder).values(), *weight_files(folder)]
        files |= {f"{part}/{path.relative_to(folder).as_posix()}": path for path in own}
    return files
