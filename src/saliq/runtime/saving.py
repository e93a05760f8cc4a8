"""`save_pretrained`, for the models that stock transformers may be unable to load packed."""

import types
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from saliq.conversion.engines import examine
from saliq.conversion.layer_map import make_layer_map
from saliq.conversion.packed import open_packed
from saliq.conversion.preview import with_stop
from saliq.core.errors import SettingsError
from saliq.core.files import read_json, write_json
from saliq.core.names import CONFIG_FILE
from saliq.formats import mlx
from saliq.formats.mlx_config import older_names
from saliq.formats.quant_config import ENTRY_KEY
from saliq.formats.registry import MLX
from saliq.layers.blocks import BlockLinear


def save_pretrained(model: PreTrainedModel, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """transformers leaves out of a saved config the very key that makes it stop."""
    if any(isinstance(module, BlockLinear) for module in model.modules()):
        raise SettingsError(
            "transformers' folders cannot hold GGUF's types. `saliq convert` writes them as floats."
        )
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    file = Path(save_directory, CONFIG_FILE)
    if file.is_file() and (saved := open_packed(file.parent)) is not None:
        if saved.format is MLX:  # transformers has renamed what mlx-lm reads.
            config = read_json(file)
            write_json(file, config | older_names(config) | {mlx.CONFIG_KEY: config[ENTRY_KEY]})
        findings = examine(saved, make_layer_map(saved, trust_remote_code=False))["transformers"]
        if obstacle := next((finding for finding in findings if finding.fatal), None):
            write_json(file, with_stop(read_json(file), obstacle))


def check_when_saved(model: Any) -> None:
    model.save_pretrained = types.MethodType(save_pretrained, model)
