"""Choosing the files of a Hub repository that a model needs, and fetching them."""

import logging
import posixpath
from collections.abc import Iterable

from saliq.checkpoint import draft_weights
from saliq.checkpoint.draft_weights import Drafts
from saliq.checkpoint.hub.snapshot import Snapshot
from saliq.checkpoint.side_files import kinds
from saliq.checkpoint.side_files.kinds import TOKENIZER_FILES, is_inside, matches
from saliq.checkpoint.side_files.own_code import module_file, relative_imports
from saliq.checkpoint.side_files.selection import (
    ADAPTER_CONFIG_FILE,
    DESCRIPTIONS,
    SETTINGS_FILES,
    needed_by_name,
    stages,
)
from saliq.checkpoint.weight_files import may_be_weights
from saliq.checkpoint.weights import ENTRY_FILES, read_places
from saliq.core.errors import ModelError
from saliq.core.files import read_json
from saliq.core.names import CONFIG_FILE

logger = logging.getLogger(__name__)

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Tried one by one when a repository cannot be listed.
_USUAL_FILES = (
    *(name for name in kinds.LOADED_BY_NAME if not {"*", "["}.intersection(name)),
    *DESCRIPTIONS,
    *("chat_template.jinja", "qwen.tiktoken", "sentence_bert_config.json", "params.json"),
    *("README.md", "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "USE_POLICY.md"),
)


class Download:
    """Of the model in the folder `within` of a repository. Names are relative to that folder."""

    def __init__(self, snapshot: Snapshot, within: str = "") -> None:
        self._snapshot = snapshot
        self._prefix = posixpath.join(within, "")
        self.folder = snapshot.folder / within
        self._names = None
        if snapshot.names is not None:
            own = (name for name in snapshot.names if name.startswith(self._prefix))
            self._names = {name.removeprefix(self._prefix) for name in own}

    def _fetch(self, names: Iterable[str]) -> list[str]:
        found = self._snapshot.fetch(self._prefix + name for name in names if is_inside(name))
        return [name.removeprefix(self._prefix) for name in found]

    def _first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if self._fetch([name])), None)

    def _inner(self, name: str) -> "Download":
        return Download(self._snapshot, self._prefix + name)

    def require(self, names: Iterable[str]) -> None:
        self._snapshot.require(self._prefix + name for name in names)

    def model(self, with_weights: bool) -> None:
        """Without weights, only the language model's own are left out."""
        self._side_files()
        if (self.folder / ADAPTER_CONFIG_FILE).is_file():
            self._first_of(ADAPTER_WEIGHTS)  # transformers loads an adapter that it finds here.
        if parts := self._vila_parts():
            for part, inner in parts.items():
                inner.model(with_weights or part != "llm")
        elif with_weights:
            self._weights()

    def adapter(self) -> None:
        if self._first_of(ADAPTER_WEIGHTS) is None:
            self._snapshot.require_hub()
        names = _USUAL_FILES if self._names is None else self._names
        self._fetch(name for name in names if matches(name, TOKENIZER_FILES))

    def _side_files(self) -> None:
        if self._names is None:
            self._guess_side_files()
            return
        wanted = set(needed_by_name(self._names))
        for name in [name for name in wanted if name.endswith("/model.safetensors")]:
            wanted.discard(name.replace("/model.safetensors", "/pytorch_model.bin"))
        self._fetch(wanted)

    def _guess_side_files(self) -> None:
        if not self._prefix:
            logger.warning(
                "The Hub did not list the files of %s, so only those of usual names are fetched.",
                self._snapshot.repository,
            )
        found = self._fetch(_USUAL_FILES)
        self._own_code(name for name in SETTINGS_FILES if name in found)
        for stage in stages(self.folder):
            if path := stage.get("path"):
                inner = self._inner(str(path))
                inner._fetch([CONFIG_FILE])
                inner._first_of(("model.safetensors", "pytorch_model.bin"))

    def _own_code(self, settings_files: Iterable[str]) -> None:
        waiting: set[str] = set()
        for file in settings_files:
            classes = read_json(self.folder / file).get("auto_map") or {}
            for entry in classes.values() if isinstance(classes, dict) else classes:
                references = entry if isinstance(entry, list) else [entry]
                waiting |= {module_file(str(reference)) for reference in references if reference}
        seen: set[str] = set()
        while waiting:
            seen |= waiting
            imported = {
                posixpath.join(posixpath.dirname(name), f"{module.replace('.', '/')}.py")
                for name in self._fetch(waiting)
                for module in relative_imports(self.folder / name)
            }
            waiting = imported - seen

    def _vila_parts(self) -> dict[str, "Download"]:
        config = read_json(self.folder / CONFIG_FILE)
        if "llm_cfg" not in config:
            return {}
        parts = {}
        for key, entry in config.items():
            if key.endswith("_cfg") and entry:
                part = key.removesuffix("_cfg")
                places = [entry.removeprefix("./").rstrip("/")] if isinstance(entry, str) else []
                found = self._first_of(f"{place}/{CONFIG_FILE}" for place in (*places, part))
                if found is not None:
                    parts[part] = self._inner(posixpath.dirname(found))
        return parts

    def _weights(self) -> None:
        entry = self._first_of(ENTRY_FILES)
        if entry is None:
            self._weights_of_other_names()
            return
        files = {entry}
        if entry.endswith(".json"):
            places = read_places(self.folder / entry)
            keys, files = list(places), set(places.values())
            self.require(files)
        elif entry.endswith(".safetensors"):
            keys = self._snapshot.read_keys(self._prefix + entry)
        else:
            keys = []
        drafts = self.drafts(keys, files)
        self.require([*drafts.places.values(), *drafts.whole_files])

    def _weights_of_other_names(self) -> None:
        """Early quantizers named the file after their settings."""
        names = [name for name in self._names or () if "/" not in name and may_be_weights(name)]
        if not self._fetch([name for name in names if name.endswith(".safetensors")] or names):
            self._snapshot.require_hub()
            raise ModelError(
                f"{self._snapshot.repository} on the Hugging Face Hub has no weights that saliq "
                f"reads: none of {', '.join(ENTRY_FILES)}."
            )

    def drafts(self, own_keys: Iterable[str], own_files: Iterable[str]) -> Drafts:
        names = set(draft_weights.USUAL_NAMES) if self._names is None else self._names
        return draft_weights.find_drafts(
            read_json(self.folder / CONFIG_FILE),
            set(own_keys),
            names.difference(own_files),
            lambda name: self._snapshot.read_keys(self._prefix + name),
        )
