"""A passing folder for a GGUF file that comes alone, with the config and tokenizer in it."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from saliq.conversion.llama_cpp import description, rotary
from saliq.conversion.llama_cpp.families import FAMILIES
from saliq.conversion.llama_cpp.header import Header
from saliq.conversion.llama_cpp.names import EMBEDDINGS
from saliq.conversion.llama_cpp.stored_tokenizer import UnknownTokenizerError, tokenizer_from
from saliq.core.errors import ModelError, first_line
from saliq.core.files import write_json
from saliq.core.names import CONFIG_FILE
from saliq.hf.auto_classes import causal_class_name

_ADVICE = "Name the model that it was made from with --model, or `model=` in Python."
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def _config(file: Path, header: Header) -> dict[str, Any]:
    architecture = str(header.keys.get("general.architecture"))[:80]
    if architecture == "clip":
        raise ModelError(f"{file} holds only a vision tower. Give the language model's file.")
    keys = header.under(f"{architecture}.")
    if (kind := description.model_type_for(architecture, keys)) is None:
        known = ", ".join(sorted({family.architecture for family in FAMILIES.values()}))
        raise ModelError(f"{file} has the architecture {architecture!r}. saliq reads {known}.")
    if keys["block_count"] > len(header.tensors):
        raise ValueError("it states more blocks than it has tensors")
    if unknown := description.unknown_keys(keys, FAMILIES[kind]):
        raise ModelError(f"saliq does not know {file}'s setting {unknown[0][:80]}. {_ADVICE}")
    tables = {
        name: header.tensors[name].read().view(torch.float32)
        for name in rotary.TENSORS
        if name in header.tensors
    }
    return description.config_from(kind, keys, header.tensors, tables) | {
        "architectures": [causal_class_name(kind)],
        "vocab_size": header.tensors[EMBEDDINGS].shape[0],
        "dtype": "bfloat16",  # The file does not say, and some models overflow float16.
    }


def _token_ids(header: Header) -> dict[str, Any]:
    ids = header.under("tokenizer.ggml.")
    ends = [ids[key] for name in ("eos", "eot", "eom") if (key := f"{name}_token_id") in ids]
    return {
        "bos_token_id": ids.get("bos_token_id"),
        "eos_token_id": list(dict.fromkeys(ends)) or None,
        "pad_token_id": None,
    }


def folder_for(file: Path, header: Header) -> Path:
    """It lasts as long as the process."""
    try:
        config, tokenizer, tokens = (
            _config(file, header),
            tokenizer_from(header),
            _token_ids(header),
        )
    except ModelError:
        raise
    except UnknownTokenizerError as error:
        raise ModelError(f"saliq does not know {file}'s {error}. {_ADVICE}") from error
    except KeyError as error:
        raise ModelError(f"{file} is no sound GGUF file: it lacks {error}.") from error
    except Exception as error:  # Keys may have any type, and tokenizers raises a bare Exception.
        raise ModelError(f"{file} is no sound GGUF file: {first_line(error)}") from error
    scratch = Path(tempfile.mkdtemp(prefix="saliq-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    (folder := scratch / file.name).mkdir()
    tokenizer.save_pretrained(folder)
    write_json(folder / CONFIG_FILE, config | tokens)
    stated = header.under("general.sampling.")
    sampling = {own: stated[key] for key, own in _SAMPLING.items() if key in stated}
    sampling |= {"do_sample": True} if sampling else {}
    write_json(folder / "generation_config.json", tokens | sampling)
    return folder
