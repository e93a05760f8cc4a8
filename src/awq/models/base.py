"""What `AutoAWQForCausalLM` returns."""

import copy
import inspect
import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import nn

import saliq
from awq import _work
from awq._arguments import calibration_of, ignore, logger, refuse_unknown
from awq.models._config import AwqConfig
from awq.models._pending import PendingModel
from awq.models._stored import StoredModel
from awq.quantize.pre_quant import apply_awq, get_blocks, get_named_linears, search_in_cache
from awq.quantize.quantizer import AwqQuantizer
from saliq.calibration.readers.hub import is_hub_name
from saliq.core.devices import resolve_device
from saliq.core.errors import ModelError, SettingsError
from saliq.hf.skeleton import build_skeleton
from saliq.layers.activations import fold_activation_scales

_CHUNK_MEMORY = 1 << 30
_KINDS = (transformers.PreTrainedModel, transformers.GenerationMixin)
_SET_ON_MODELS = ("generation_config", "hf_device_map", "name_or_path")


class BaseAWQForCausalLM(nn.Module):
    """`model` reads its weights when something other than its configuration is first touched."""

    model: Any

    def __init__(self, stored: StoredModel) -> None:
        super().__init__()
        self._stored = stored
        self.model_type = stored.saved.config.model_type
        self.is_quantized = stored.saved.scheme is not None
        self.quant_config = AwqConfig.of_checkpoint(stored.saved.packed)
        self.search_result: dict[str, Any] | None = None
        self._unpacked: tuple[dict[str, Any], str | None] | None = None
        self.training = False
        self._put_off_loading()

    def _put_off_loading(self) -> None:
        pending: Any = PendingModel(self._load, self._known_without_weights)
        self._modules["model"] = pending

    def _load(self) -> Any:
        model = self._stored.load()
        if type(self.model) is PendingModel:
            self._modules["model"] = model
        return model

    def _known_without_weights(self) -> dict[str, Any]:
        if (stored := self._stored).loaded is not None:
            return {}
        return {
            "config": stored.config.config,
            "generation_config": stored.generation.config,
            "name_or_path": stored.saved.name,
        }

    def _current(self) -> StoredModel:
        """A script may have put another model in our place, such as one with an adapter merged."""
        if type(self.model) is not PendingModel:
            self._stored.loaded = self.model
        return self._stored

    @property
    def config(self) -> Any:
        return self.model.config

    @cached_property
    def processor(self) -> Any:
        from saliq.vision.processors import PROCESSOR_FILES, load_processor  # Slow to import.

        saved = self._stored.saved
        if not any((saved.folder / name).is_file() for name in PROCESSOR_FILES):
            return None
        return load_processor(saved.folder, saved.config, saved.trust_remote_code)

    def __getattr__(self, name: str) -> Any:
        """Scripts hand this object to pipelines, which take it for a transformers model."""
        is_public = not name.startswith("_") and name != "model"
        if is_public and (name in _SET_ON_MODELS or any(hasattr(kind, name) for kind in _KINDS)):
            return getattr(self.model, name)
        return super().__getattr__(name)

    def train(self, mode: bool = True) -> Self:
        # A model is loaded in evaluation mode, so `eval()` is no reason to load it.
        return self if not mode and type(self.model) is PendingModel else super().train(mode)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Returns `model`. Before the weights are read, a device only says where they will go."""
        target = args[0] if len(args) == 1 and not kwargs else None
        if type(self.model) is PendingModel and isinstance(target, str | int | torch.device):
            self._stored.place = resolve_device(target)
            return self.model
        return self.model.to(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.generate(*args, **kwargs)

    def quantize(
        self,
        tokenizer: Any = None,
        quant_config: Any = None,
        calib_data: Any = "pileval",
        split: str = "train",
        text_column: str = "text",
        duo_scaling: bool = True,
        export_compatible: bool = False,
        apply_clip: bool = True,
        n_parallel_calib_samples: int | None = None,
        max_calib_samples: int = 128,
        max_calib_seq_len: int = 512,
        max_chunk_memory: int = _CHUNK_MEMORY,
        quantizer_cls: type = AwqQuantizer,
        **kwargs: Any,
    ) -> None:
        """Run `saliq.quantize` in the user's cache, where a rerun resumes it."""
        refuse_unknown("quantize", kwargs, [*inspect.signature(self.quantize).parameters][:-1])
        if self.is_quantized:
            raise ModelError("The model is already quantized. Start from the original model.")
        config = AwqConfig.from_dict(quant_config)
        ignore(
            "quantize",
            duo_scaling=not duo_scaling,
            apply_clip=not apply_clip and not export_compatible,
            n_parallel_calib_samples=n_parallel_calib_samples,
            max_chunk_memory=max_chunk_memory != _CHUNK_MEMORY,
            quantizer_cls=quantizer_cls is not AwqQuantizer,
        )
        settings = {
            "bits": config.w_bit,
            "group_size": config.q_group_size,
            "symmetric": not config.zero_point,
            "calib": _calibration(calib_data, split),
            "calib_column": None if text_column == "text" else text_column,
            "samples": max_calib_samples,
            "seq_len": max_calib_seq_len,
            "tokenizer": tokenizer,
            "skip": self._skipped(config.modules_to_not_convert or []),
            "format": config.format,
        }
        if export_compatible:
            self._scale_and_clip(settings, apply_clip)
        else:
            self._quantize(self._source(), settings)
        self.quant_config, self.is_quantized = config, True

    def _source(self) -> Any:
        stored = self._current()
        return stored.loaded if stored.differs_from_folder() else stored.saved.root

    def _skipped(self, entries: list[str]) -> list[str]:
        """An entry is any part of a linear's name within its block. The rest is float anyway."""
        if isinstance(entries, str):
            raise SettingsError(f"modules_to_not_convert is a list, such as [{entries!r}].")
        if not entries:
            return []
        saved = self._stored.saved
        skeleton = build_skeleton(copy.deepcopy(saved.config), saved.trust_remote_code)
        everything = [name for name, _ in skeleton.named_modules()]
        for entry in entries:
            if not any(entry in name for name in everything):
                logger.warning("%r in modules_to_not_convert matches no module.", entry)
        names = {name for block in get_blocks(skeleton) for name in get_named_linears(block)}
        # transformers' spelling of an entry is a full name.
        full_names = set(entries) & get_named_linears(skeleton).keys()
        return sorted(full_names | {n for n in names if any(entry in n for entry in entries)})

    def _quantize(self, source: Any, settings: dict[str, Any]) -> None:
        stored = self._stored
        folder = _work.work_folder("quantize", source, settings)
        if isinstance(source, Path):  # Then a loaded copy only takes up the GPU.
            stored.loaded = None
            self._put_off_loading()
        job = partial(saliq.quantize, source, folder, device=stored.device(), **settings)
        _work.resume(
            partial(job, trust_remote_code=stored.saved.trust_remote_code), stored.limits()
        )
        stored.switch_to(folder)
        self._put_off_loading()

    def _scale_and_clip(self, settings: dict[str, Any], clips: bool) -> None:
        source, stored = self._source(), self._stored
        wanted = {k: v for k, v in settings.items() if k not in ("skip", "format")}
        wanted["trust_remote_code"] = stored.saved.trust_remote_code
        with search_in_cache(source, stored.device(), stored.limits(), **wanted) as found:
            self.search_result = found if clips else found | {"clip": []}
            if stored.loaded is None:  # Offloaded weights could not be changed.
                stored.place, stored.dtype = torch.device("cpu"), stored.dtype or stored.saved.dtype
            apply_awq(model := self._load(), self.search_result)
            fold_activation_scales(model)
        self._unpacked = settings, _work.weights_digest(model) if isinstance(source, Path) else None

    def pack(self) -> None:
        """After `export_compatible`, make the 4-bit model that `quantize` would have made."""
        if self._unpacked is None:
            raise ModelError("pack() follows quantize(export_compatible=True), and only once.")
        (settings, digest), stored = self._unpacked, self._current()
        is_untouched = digest == _work.weights_digest(stored.loaded)
        self._quantize(stored.saved.root if is_untouched else stored.loaded, settings)
        self._unpacked = None

    def save_quantized(
        self, save_dir: str | os.PathLike[str], safetensors: bool = True, shard_size: Any = "5GB"
    ) -> None:
        """Move the result into `save_dir`, with any edits made to its configuration."""
        if not self.is_quantized:
            raise ModelError("The model is not quantized yet. Call quantize() first.")
        if not os.fspath(save_dir):
            raise SettingsError("The output folder's name is empty.")
        ignore("save_quantized", safetensors=not safetensors, shard_size=shard_size != "5GB")
        self._current().save(Path(save_dir))


def _calibration(calib_data: Any, split: str) -> Any:
    data = _work.replayable(calibration_of(calib_data))
    is_name = isinstance(data, str) and is_hub_name(data) and not os.path.exists(data)  # noqa: PTH110
    return f"{data}::{split}" if is_name and ":" not in data.removeprefix("hf:") else data
