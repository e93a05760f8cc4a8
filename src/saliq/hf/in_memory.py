"""Giving a model that is already in memory a folder, so that it is read like any other."""

import copy
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from saliq.checkpoint.hub.resolving import known_folder
from saliq.core.errors import ModelError, first_line
from saliq.hf.tokenizer import read_tokenizer


def _own_tokenizer(
    model: PreTrainedModel, trust_remote_code: bool
) -> PreTrainedTokenizerBase | None:
    """The tokenizer of the folder that `model` was loaded from, if that is at hand."""
    folder = known_folder(model.name_or_path) if model.name_or_path else None
    return None if folder is None else read_tokenizer(folder, trust_remote_code)


def save_copy(
    model: object, tokenizer: PreTrainedTokenizerBase | None, folder: Path, trust_remote_code: bool
) -> None:
    """`model` is left as it was, wherever its weights are: transformers gathers offloaded ones."""
    if not isinstance(model, PreTrainedModel):
        raise ModelError(
            f"Expected a folder, a Hugging Face name or a transformers model, "
            f"not {type(model).__name__}."
        )
    if getattr(model.config, "quantization_config", None):
        raise ModelError("The model is already quantized. Start from the original model.")
    if not hasattr(model, "hf_device_map") and any(p.is_meta for p in model.parameters()):
        raise ModelError("The model has weights on the meta device. Pass its folder instead.")
    config = model.config
    model.config = copy.deepcopy(config)  # Saving writes into it.
    try:
        model.save_pretrained(folder, max_shard_size="2GB")
    except (ValueError, RuntimeError, NotImplementedError) as error:
        raise ModelError(f"transformers cannot save this model: {first_line(error)}") from error
    finally:
        model.config = config
    if tokenizer is None:
        tokenizer = _own_tokenizer(model, trust_remote_code)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
