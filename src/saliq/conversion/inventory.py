"""The files that a run wrote, by its report or record, against those that are there now."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from saliq.checkpoint.side_files import kinds
from saliq.checkpoint.side_files.selection import DESCRIPTIONS
from saliq.core.errors import ModelError
from saliq.core.files import file_digest, read_json_value
from saliq.core.names import CONFIG_FILE, PROJECTOR_FILE, RECORD_FILE, SCALES_FILE

_TENSOR_FILES = (
    *("model.safetensors", "model-*-of-*.safetensors", "pytorch_model*.bin", SCALES_FILE),
    *("model-Q*.gguf", "model-IQ*.gguf", PROJECTOR_FILE, "model-w*-awq-v2.pt"),
)
_EDITABLE_SUFFIXES = (".json", ".jinja", ".py", ".txt", ".yaml")
_WORD_LISTS = ("merges.txt", "vocab.txt", "dict.txt")
_WIDE_MARKS = (b"\xff\xfe", b"\xfe\xff")


def is_of_the_weights(name: str) -> bool:
    """Whether a file holds or describes one set of weights, and is wrong beside any other."""
    return kinds.matches(PurePosixPath(name).name, (*_TENSOR_FILES, *kinds.WEIGHTS, *DESCRIPTIONS))


def describe_files(files: Mapping[str, Path]) -> dict[str, dict[str, Any]]:
    """The part of a report or record that `Inventory` reads."""
    return {
        "files": {name: path.stat().st_size for name, path in files.items()},
        "digests": {name: file_digest(path) for name, path in files.items()},
    }


def _section(account: Mapping[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := account.get(key), dict) else {}


def _is_sound_text(path: Path) -> bool:
    if path.suffix == ".json":
        try:
            read_json_value(path)
        except ModelError:
            return False
        return True
    with path.open("rb") as file:
        content = file.read(64 << 20)
    return bool(content) and (b"\0" not in content or content.startswith(_WIDE_MARKS))


@dataclass(frozen=True)
class Inventory:
    """The first release stored sizes alone, and digests only of some files that it copied."""

    folder: Path
    sizes: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    is_complete: bool = True  # every file has a digest, and none is listed that is not needed
    written_ns: int = 0

    @classmethod
    def of(cls, account: Mapping[str, Any], file: Path) -> "Inventory":
        """`account` is what `file` holds."""
        sizes = {name: size for name, size in account["files"].items() if kinds.is_inside(name)}
        digests = _section(account, "digests")
        if not (is_complete := bool(digests)) and not account.get("vision"):
            copied = _section(_section(account, "fingerprints"), "model")
            digests = {name: copied[name] for name in copied.keys() - {CONFIG_FILE}}
        return cls(file.parent, sizes, digests, is_complete, file.stat().st_mtime_ns)

    def is_as_written(self, name: str) -> bool | None:
        """`None` if only its size says so."""
        path = self.folder / name
        if name not in self.sizes or not path.is_file() or path.stat().st_size != self.sizes[name]:
            return False
        if name in self.digests:
            return file_digest(path) == self.digests[name]
        if kinds.matches(path.name, _TENSOR_FILES):
            return True
        if is_of_the_weights(name) and path.stat().st_mtime_ns <= self.written_ns:
            return True
        return None

    def was_written_as(self, name: str, file: Path) -> bool:
        """Whether `file` has what `name` had at first."""
        if name in self.digests:
            return file_digest(file) == self.digests[name]
        return file.stat().st_size == self.sizes.get(name)

    def is_loaded(self, name: str) -> bool:
        """Whether the model is another, or none, without that file."""
        if kinds.is_document(name):
            return False
        if self.is_complete:
            return True
        inner = kinds.within_part(name)
        if inner == RECORD_FILE:  # The first release copied its source's.
            return False
        return kinds.matches(inner, kinds.LOADED_BY_NAME) or (
            "/" not in inner and is_of_the_weights(inner)
        )

    def could_be_edited(self, name: str) -> bool:
        """Whether a file that is not as written reads like a person's change, and not damage."""
        path = self.folder / name
        if not path.is_file():
            return False
        if not self.is_loaded(name):
            return True
        if path.name in _WORD_LISTS and path.stat().st_size < self.sizes.get(name, 0):
            return False
        return path.suffix in _EDITABLE_SUFFIXES and _is_sound_text(path)

    def damage(self) -> list[str]:
        """A sentence for each file that the model needs and no longer has."""
        found = []
        for name in filter(self.is_loaded, self.sizes):
            path = self.folder / name
            if not path.is_file():
                found.append(f"{path} is missing.")
            elif self.is_as_written(name) is False and not self.could_be_edited(name):
                found.append(f"{path} is damaged: it is no longer what saliq wrote.")
        return found
