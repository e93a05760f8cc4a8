"""Which models can see, and how each is shown things."""

from pathlib import Path

from saliq.checkpoint.vila import find_vila
from saliq.core.errors import ModelError
from saliq.hf.config import read_config
from saliq.hf.tokenizer import read_tokenizer
from saliq.vision.processors import PROCESSOR_FILES, ProcessorViewer, load_processor
from saliq.vision.prompts import Viewer
from saliq.vision.vila.viewer import VilaViewer


def can_see(folder: Path, trust_remote_code: bool = False) -> bool:
    if find_vila(folder) is not None:
        return True
    config = read_config(folder, trust_remote_code)
    return getattr(config, "vision_config", None) is not None or any(
        getattr(config, name, None) is not None for name in ("image_token_id", "image_token_index")
    )


def open_viewer(folder: Path, trust_remote_code: bool = False) -> Viewer:
    """For a folder that `can_see`."""
    if (layout := find_vila(folder)) is not None:
        return VilaViewer(layout, trust_remote_code)
    tokenizer = read_tokenizer(folder, trust_remote_code)
    if tokenizer is None or not any((folder / name).is_file() for name in PROCESSOR_FILES):
        raise ModelError(
            f"To be shown images, {folder} needs a tokenizer and {PROCESSOR_FILES[0]}. "
            "Copy the original model's into it."
        )
    processor = load_processor(folder, read_config(folder, trust_remote_code), trust_remote_code)
    if getattr(processor, "image_processor", None) is None:
        raise ModelError(f"The processor in {folder} has no part for images.")
    return ProcessorViewer(processor, tokenizer)
