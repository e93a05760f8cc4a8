"""The model behind an AutoAWQ object: a folder until its weights are needed, and both after."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.utils import GENERATION_CONFIG_NAME

from awq._work import discard, weights_digest
from awq.models._contents import beside_weights, whole_model
from awq.models._edits import Edits, read_generation_config
from awq.models._saving import files_in, publish
from saliq.checkpoint.config import read_stored_config
from saliq.core.errors import OutputError
from saliq.core.files import copy_file
from saliq.core.names import CONFIG_FILE
from saliq.formats.quant_config import ENTRY_KEY
from saliq.runtime.adapters import moved_to
from saliq.runtime.loading import SavedModel
from saliq.runtime.placement import Placement
from saliq.runtime.saved_config import entry_for_saving


class StoredModel:
    """`options` go to transformers' `from_pretrained`."""

    def __init__(
        self,
        saved: SavedModel,
        dtype: torch.dtype | None,
        place: torch.device | Placement,
        options: dict[str, Any],
    ) -> None:
        self.saved, self.dtype, self.place, self._options = saved, dtype, place, options
        self.config = Edits(saved.config)
        self.generation = Edits(read_generation_config(saved.folder, saved.config))
        self.loaded: Any = None
        self._digest = ""
        self._original = saved.root if saved.scheme is None else None
        self._is_disposable = False

    def load(self) -> Any:
        if self.loaded is None:
            self.saved.config = self.config.config
            model = self.saved.load_folder(self.dtype, self.place, **self._options)
            self.config.follow(model.config)
            if model.can_generate():
                self.generation.follow(model.generation_config)
            self.loaded, self._digest = model, weights_digest(model)
        return self.loaded

    def device(self) -> torch.device | None:
        """Where to quantize. AutoAWQ takes a GPU even for a model that is kept on the CPU."""
        place = self.place
        device = place.main_device() if isinstance(place, Placement) else place
        return None if device.type == "cpu" else device

    def limits(self) -> Mapping[Any, Any] | None:
        return self.place.max_memory if isinstance(self.place, Placement) else None

    def differs_from_folder(self) -> bool:
        return self.loaded is not None and weights_digest(self.loaded) != self._digest

    def switch_to(self, result: Path) -> None:
        """Stand for the checkpoint in the cache's folder `result`, which `save` removes."""
        self.saved = SavedModel(result, self.saved.trust_remote_code)
        self.config.follow(self.saved.config)
        self.loaded, self._is_disposable = None, True

    def save(self, folder: Path) -> None:
        folder = folder.expanduser().resolve()
        if self._original is not None and folder == self._original.resolve():
            raise OutputError(f"{folder} is the original, which is never modified. Save elsewhere.")
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"{folder} is a file. Choose a folder.")
        if self.differs_from_folder():
            self._save_loaded(folder)
            return
        root = self.saved.root.resolve()
        file = self.saved.file
        files = (
            whole_model(root)
            if file is None
            else beside_weights(root) | {file.name: file.resolve()}
        )
        publish(files, self._documents(), folder, disposable=self._is_disposable)
        if self._is_disposable:
            self.saved, self._is_disposable = (
                SavedModel(folder, self.saved.trust_remote_code),
                False,
            )
            self._renamed(folder)
            discard(root)

    def _renamed(self, folder: Path) -> None:
        self.config.config.name_or_path = str(folder)
        if self.loaded is not None:
            moved_to(self.loaded, folder)

    def _documents(self) -> dict[str, Any]:
        root, inner = self.saved.root, self.saved.folder
        documents = {CONFIG_FILE: read_stored_config(root)}
        prefix = inner.relative_to(root)
        documents[(prefix / CONFIG_FILE).as_posix()] = self.config.applied_to(
            read_stored_config(inner)
        )
        if self.generation.made:
            settings = self.generation.config.to_diff_dict()
            documents[(prefix / GENERATION_CONFIG_NAME).as_posix()] = settings
        return documents

    def _save_loaded(self, folder: Path) -> None:
        source = self.saved.folder.resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saliq-", dir=folder) as scratch:
            for name, file in beside_weights(source).items():
                copy_file(file, Path(scratch, name))
            self.loaded.save_pretrained(scratch, max_shard_size="5GB")
            config = read_stored_config(Path(scratch))
            if ENTRY_KEY in config and self.saved.packed:  # A script may have replaced the entry.
                config[ENTRY_KEY] = entry_for_saving(self.loaded, self.saved.packed)
            documents = {CONFIG_FILE: self.config.applied_to(config)}
            publish(files_in(Path(scratch)), documents, folder, disposable=True)
