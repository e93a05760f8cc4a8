"""GGUF files for llama.cpp. The `gguf` library is optional, so it is imported on demand."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PretrainedConfig

from saliq.core.errors import SettingsError

if TYPE_CHECKING:
    from saliq.conversion.llama_cpp.file import GgufFile


def require_library() -> None:
    if importlib.util.find_spec("gguf") is None:
        raise SettingsError("For the format gguf, run in saliq's clone: pip install '.[gguf]'.")


def require_known(config: PretrainedConfig) -> None:
    require_library()
    from saliq.conversion.llama_cpp.description import family_of

    family_of(config)


def gguf_file(
    config: PretrainedConfig, folder: Path, side_files: Mapping[str, Path], trust_remote_code: bool
) -> "GgufFile":
    """Refuses a model or tokenizer that llama.cpp would get wrong."""
    require_library()
    from saliq.conversion.llama_cpp.file import GgufFile

    return GgufFile(config, folder, side_files, trust_remote_code)
