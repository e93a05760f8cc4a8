"""Which GGUF file a user's path means. This needs no gguf library."""

import re
from pathlib import Path

from saliq.checkpoint.hub.resolving import check_revision, fetching
from saliq.checkpoint.hub.snapshot import HubOptions, Snapshot
from saliq.checkpoint.weight_files import may_be_weights
from saliq.core.errors import ModelError
from saliq.core.names import CONFIG_FILE, RECORD_FILE, REPORT_FILE

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(\w[\w./-]*\.gguf)")


def part_names(name: str) -> list[str]:
    """All the files of a model that `llama-gguf-split` has cut up, by the name of any."""
    if (found := _PART.fullmatch(name)) is None or not int(found[3]):
        return [name]
    return [f"{found[1]}-{n:05d}-of-{found[3]}.gguf" for n in range(1, int(found[3]) + 1)]


def _is_gguf(file: Path) -> bool:
    try:
        with file.open("rb") as content:
            return content.read(4) == b"GGUF" or file.suffix.lower() == ".gguf"
    except OSError as error:
        raise ModelError(f"{file} cannot be read: {error.strerror}.") from error


def _within(folder: Path) -> Path | None:
    names = [file.name for file in folder.iterdir()]
    if any(map(may_be_weights, names)):
        return None
    ggufs = (n for n in names if n.lower().endswith(".gguf") and not n.startswith("."))
    models = sorted({part_names(name)[0] for name in ggufs if "mmproj" not in name})
    if len(models) > 1:
        raise ModelError(
            f"{folder} has several GGUF files ({models[0]}, {models[1]}). Give the file itself."
        )
    return folder / models[0] if models else None


def _fetched(repository: str, name: str, revision: str | None) -> Path:
    with fetching(repository, revision):
        snapshot = Snapshot(repository, name, HubOptions(revision))
        snapshot.require(part_names(name))
    return snapshot.folder / name


def find_gguf(path: object, given: Path, revision: str | None) -> Path | None:
    """`path` is a file, a folder with one model, or a Hub file as `owner/name/file.gguf`."""
    if given.is_file():
        return given if _is_gguf(given) else None
    if given.is_dir():
        return _within(given)
    if given.suffix.lower() != ".gguf":
        return None
    on_the_hub = _ON_THE_HUB.fullmatch(path) if isinstance(path, str) else None
    if on_the_hub is None or Path(given.parts[0]).exists():
        raise ModelError(f"No such file: {given}")
    check_revision(given, revision)
    return _fetched(on_the_hub[1], on_the_hub[2], revision)


def is_in_our_folder(file: Path) -> bool:
    """A `config.json` beside another's file may be a stub, or belong to another model."""
    has_account = any(file.with_name(name).is_file() for name in (REPORT_FILE, RECORD_FILE))
    return has_account and file.name.startswith("model-") and file.with_name(CONFIG_FILE).is_file()
