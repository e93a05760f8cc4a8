"""What a job on a VILA checkpoint writes beside `llm/`: the tower, the projector and the root."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from saliq.calibration import Calibration
from saliq.checkpoint.vila import (
    LLM,
    PROJECTOR,
    TOWER,
    VilaLayout,
    find_vila,
    outer_files,
    parts_in,
    weight_files,
)
from saliq.conversion.staging import Staging
from saliq.core.errors import SettingsError
from saliq.core.files import file_digest, read_json
from saliq.core.names import CONFIG_FILE
from saliq.vision.vila.encoder import MediaEncoder
from saliq.vision.vila.int8_tower import INT8_CONFIG, quantize_tower
from saliq.vision.vila.settings import UnsupportedVision, read_settings
from saliq.vision.vila.viewer import VilaViewer

_TOWER_FILE = "model.safetensors"
_FUNCTIONAL_SUFFIXES = (".json", ".py", ".safetensors", ".bin")


def open_root(folder: Path, vision: str, trust_remote_code: bool = False) -> "VilaRoot | None":
    if (layout := find_vila(folder)) is not None:
        if vision not in ("float", "w8a8"):
            raise SettingsError(f"A VILA checkpoint's tower takes --vision w8a8, and not {vision}.")
        return VilaRoot(layout, vision, trust_remote_code)
    if vision == "w8a8":
        raise SettingsError(f"--vision {vision} is for VILA checkpoints, and {folder} is not one.")
    return None


class VilaRoot:
    """Opening refuses a tower or projector that could be run, but for its damage."""

    def __init__(self, layout: VilaLayout, vision: str, trust_remote_code: bool) -> None:
        self.llm = layout.llm
        self._layout = layout
        self._viewer = None
        self._copies = _files(layout)
        if vision == "w8a8":
            self._viewer = VilaViewer(layout, trust_remote_code)
        try:
            encoder = MediaEncoder(layout, read_settings(layout))
        except UnsupportedVision:
            return
        encoder.check()
        if self._viewer is not None and encoder.tower.is_int8:
            raise SettingsError(f"{layout.tower} is already int8. Leave out --vision.")

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self._copies.values())

    @property
    def files_read(self) -> list[Path]:
        return [*self._copies.values(), self._layout.root / CONFIG_FILE]

    def copied(self, beside_llm: Iterable[str]) -> set[str]:
        return {*self._copies, *(f"{LLM}/{name}" for name in beside_llm)}

    def fingerprints(self) -> dict[str, str]:
        """Other parts, such as a tower for speech, are only copied, and bear on no stored work."""
        others = parts_in(self._layout.root).keys() - {TOWER, PROJECTOR}
        files = {n: p for n, p in self._copies.items() if n.partition("/")[0] not in others}
        files[f"root {CONFIG_FILE}"] = self._layout.root / CONFIG_FILE
        return {n: file_digest(p) for n, p in files.items() if n.endswith(_FUNCTIONAL_SUFFIXES)}

    def stage(
        self, staging: Staging, calibration: Calibration, device: torch.device
    ) -> dict[str, Any]:
        """`staging` holds the language model so far. Returns the report's section."""
        layout, copies = self._layout, self._copies
        entries = {
            "llm_cfg": staging.move_into(LLM),
            "vision_tower_cfg": read_json(layout.tower / CONFIG_FILE),
            "mm_projector_cfg": read_json(layout.projector / CONFIG_FILE),
        }
        section = describe(layout)
        if self._viewer is not None:
            tensors, measured = quantize_tower(self._viewer, calibration, device)
            entries["vision_tower_cfg"] |= INT8_CONFIG
            staging.add_tensors(f"{TOWER}/{_TOWER_FILE}", tensors)
            staging.add_json(f"{TOWER}/{CONFIG_FILE}", entries["vision_tower_cfg"])
            replaced = {*weight_files(layout.tower), layout.tower / CONFIG_FILE}
            copies = {name: path for name, path in copies.items() if path not in replaced}
            size = sum(tensor.nbytes for tensor in tensors.values())
            section |= {"weights": "w8a8", "tower_bytes": size, **measured}
        staging.add_copies(copies)
        # An entry that was a path would still lead to the original.
        staging.add_json(CONFIG_FILE, layout.config | entries)
        return section


def describe(layout: VilaLayout) -> dict[str, Any]:
    tower = read_json(layout.tower / CONFIG_FILE)
    return {
        "tower": tower.get("model_type"),
        "projector": read_json(layout.projector / CONFIG_FILE).get("mm_projector_type"),
        "weights": "w8a8" if tower.get("quantization_config") else "float",
        "tower_bytes": sum(path.stat().st_size for path in weight_files(layout.tower)),
    }


def _files(layout: VilaLayout) -> dict[str, Path]:
    """All that is copied, by its name in the result."""
    known = {TOWER: layout.tower, PROJECTOR: layout.projector}
    others = {
        name: path for name, path in parts_in(layout.root).items() if path not in known.values()
    }
    return outer_files(layout.root, others | known)
