"""`AutoAWQForCausalLM`."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from transformers import CONFIG_MAPPING

from awq._arguments import ignore, ignoring_if_set, needs_remote_code, refuse_unknown
from awq.models._stored import StoredModel
from awq.models.base import BaseAWQForCausalLM
from saliq.checkpoint.hub.resolving import download_model, fetching
from saliq.checkpoint.hub.snapshot import HubOptions
from saliq.conversion.locating import locate
from saliq.core.errors import ModelError
from saliq.runtime.dtypes import parse_dtype
from saliq.runtime.loading import SavedModel
from saliq.runtime.placement import Placement

_DOWNLOADING = ("revision", "token", "cache_dir", "force_download", "local_files_only")
_BUILDING = ("attn_implementation", "experts_implementation")
_MEANINGLESS = (
    *("use_safetensors", "offload_state_dict", "offload_buffers", "resume_download"),
    *("max_new_tokens", "low_cpu_mem_usage", "use_flash_attention_2", "use_qbits"),
)
_OTHERS = ("dtype", "torch_dtype", "max_memory", "offload_folder", "subfolder", "use_auth_token")
_UNWANTED_FILES = (
    *("*.pt", "*.pth", "*.h5", "*.msgpack", "*.onnx*", "*.gguf", "consolidated*"),
    *("*.nemo", "*.keras", "*.npz", "*.ckpt", "*.tflite", "*checkpoint*/*"),
)


class UnsupportedModelError(ModelError, TypeError):
    """Also a `TypeError`, which is what AutoAWQ raises."""


def _snapshot_as_asked(name: str, safetensors: bool, options: dict[str, Any]) -> str:
    """For a script that steers the Hub client itself, as with `local_dir` or `allow_patterns`."""
    unwanted = options.get("ignore_patterns") or []
    unwanted = [unwanted] if isinstance(unwanted, str) else unwanted
    other_kind = "*.bin" if safetensors else "*.safetensors*"
    options = options | {"ignore_patterns": [*_UNWANTED_FILES, other_kind, *unwanted]}
    with fetching(name, options.get("revision")):
        return str(huggingface_hub.snapshot_download(name, **options))


def _folder(
    path: Any, download_kwargs: Any, safetensors: bool, given: dict[str, Any], filename: str = ""
) -> Any:
    """`path`, or where it has been downloaded to if the script says how."""
    options = {name: given[name] for name in _DOWNLOADING if given.get(name) is not None}
    options |= {"token": given["use_auth_token"]} if given.get("use_auth_token") else {}
    options |= download_kwargs or {}
    subfolder = given.get("subfolder") or ""
    if (options or subfolder or filename) and not Path(path).expanduser().exists():
        if options.keys() <= {*_DOWNLOADING, "ignore_patterns"}:
            access = HubOptions(**{name: options[name] for name in _DOWNLOADING if name in options})
            return download_model(os.fspath(path), access, subfolder, not filename, filename)
        path = _snapshot_as_asked(os.fspath(path), safetensors, options)
    return Path(path, subfolder) if subfolder else path


def _open(folder: Any, filename: str, trust_remote_code: bool) -> SavedModel:
    location = locate(folder)
    model_type = location.config.get("model_type")
    if str(model_type) not in CONFIG_MAPPING and "auto_map" not in location.config:
        raise UnsupportedModelError(f"transformers does not know the model type {model_type!r}.")
    trusted = trust_remote_code and needs_remote_code(location.root)
    if filename:
        return SavedModel(location.folder / filename, trusted, location.root)
    saved = SavedModel(location.root, trusted)
    saved.name = saved.config.name_or_path = os.fspath(folder)
    return saved


def _wrap(
    call: Callable[..., Any], saved: SavedModel, dtype: Any, device_map: Any, given: dict[str, Any]
) -> BaseAWQForCausalLM:
    """`given` are the keywords beyond `call`'s own: options for loading, or edits to the config."""
    settings = {*saved.config.to_dict(), *saved.config.attribute_map, "rope_scaling"}
    options = {*_DOWNLOADING, *_BUILDING, *_MEANINGLESS, *_OTHERS}
    refuse_unknown(call.__name__, given, {*settings, *options, *inspect.signature(call).parameters})
    ignore(call.__name__, **{name: given.get(name) for name in _MEANINGLESS})
    place: torch.device | Placement = torch.device("cpu")
    if device_map is not None or given.get("max_memory"):
        limits, folder = given.get("max_memory"), given.get("offload_folder")
        place = Placement("auto" if device_map is None else device_map, limits, folder)
        place.main_device()  # A bad device or size is refused now, though loading comes later.
    building = {name: given[name] for name in _BUILDING if name in given}
    stored = StoredModel(saved, parse_dtype(given.get("dtype") or dtype), place, building)
    for name in given.keys() - options:
        setattr(saved.config, name, given[name])
    return BaseAWQForCausalLM(stored)


class AutoAWQForCausalLM:
    def __init__(self) -> None:
        raise OSError("Use AutoAWQForCausalLM.from_pretrained or .from_quantized.")

    @classmethod
    def from_pretrained(
        cls,
        model_path: str | os.PathLike[str],
        torch_dtype: Any = "auto",
        trust_remote_code: bool = True,
        safetensors: bool = True,
        device_map: Any = None,
        download_kwargs: dict[str, Any] | None = None,
        low_cpu_mem_usage: bool = True,
        use_cache: bool = False,
        **model_init_kwargs: Any,
    ) -> BaseAWQForCausalLM:
        """Reads no weights. `quantize` streams them, within `max_memory` if it can."""
        folder = _folder(model_path, download_kwargs, safetensors, model_init_kwargs)
        saved = _open(folder, "", trust_remote_code)
        ignore("from_pretrained", low_cpu_mem_usage=not low_cpu_mem_usage, use_cache=use_cache)
        return _wrap(cls.from_pretrained, saved, torch_dtype, device_map, model_init_kwargs)

    @classmethod
    @ignoring_if_set("fuse_layers")
    def from_quantized(
        cls,
        quant_path: str | os.PathLike[str],
        quant_filename: str = "",
        max_seq_len: int = 2048,
        trust_remote_code: bool = True,
        fuse_layers: bool = True,
        use_exllama: bool = False,
        use_exllama_v2: bool = False,
        use_ipex: bool = False,
        batch_size: int = 1,
        safetensors: bool = True,
        device_map: Any = "balanced",
        max_memory: dict[Any, Any] | None = None,
        offload_folder: str | os.PathLike[str] | None = None,
        download_kwargs: dict[str, Any] | None = None,
        **config_kwargs: Any,
    ) -> BaseAWQForCausalLM:
        """Loads at once, in float16 unless `torch_dtype` is given."""
        folder = _folder(quant_path, download_kwargs, safetensors, config_kwargs, quant_filename)
        saved = _open(folder, quant_filename, trust_remote_code)
        if saved.scheme is None:
            raise ModelError(f"{saved.name} is not quantized. Use from_pretrained, then quantize.")
        ignore(
            "from_quantized",
            max_seq_len=max_seq_len != 2048,
            use_exllama=use_exllama,
            use_exllama_v2=use_exllama_v2,
            use_ipex=use_ipex,
            batch_size=batch_size != 1,
        )
        given = config_kwargs | {"max_memory": max_memory, "offload_folder": offload_folder}
        dtype = given.get("torch_dtype") or torch.float16
        model = _wrap(cls.from_quantized, saved, dtype, device_map, given)
        model.model.eval()
        return model
