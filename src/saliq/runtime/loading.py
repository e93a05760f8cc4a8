"""From a folder to a model that runs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from saliq.checkpoint.vila import find_vila
from saliq.conversion.locating import locate
from saliq.conversion.mlx_tensors import MlxWeights
from saliq.conversion.modelopt import ModelOptWeights
from saliq.conversion.packed import open_located
from saliq.core.devices import explain_out_of_memory, resolve_device
from saliq.core.errors import ModelError, SettingsError
from saliq.engine.generation import speed_up
from saliq.hf.auto_classes import auto_class
from saliq.hf.config import read_config
from saliq.hf.pretrained import load_pretrained
from saliq.hf.tokenizer import read_tokenizer
from saliq.layers.expanding import KERNEL_DEVICES
from saliq.runtime.dtypes import default_dtype, parse_dtype, stored_dtype
from saliq.runtime.offload import Offload
from saliq.runtime.placement import DeviceMap, Placement
from saliq.runtime.saved_config import entry_for_saving
from saliq.runtime.stored import Packing

PathLike = str | os.PathLike[str]
_USUAL_WEIGHTS = ("model.safetensors*", "pytorch_model.bin*")


def load(
    path: PathLike,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    *,
    device_map: DeviceMap | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    offload_folder: PathLike | None = None,
    model: PathLike | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """Load a quantized checkpoint as a transformers model whose weights stay packed.

    `path` is a folder, a Hugging Face name, a GGUF file, or a file of weights that belongs to the
    folder `model`. `dtype` defaults to the checkpoint's, or to float32 on a CPU that would have to
    emulate that; `device` to the current GPU, or else the CPU. `device_map`, `max_memory` and
    `offload_folder` are transformers', and stand instead of `device`. `revision` is a Hugging
    Face name's branch, tag or commit.
    """
    place: torch.device | Placement
    if device_map is None and max_memory is None:
        place = resolve_device(device)
    elif device is None:
        place = Placement("auto" if device_map is None else device_map, max_memory, offload_folder)
    else:
        raise SettingsError("Give either device, or device_map and max_memory, but not both.")
    chosen_dtype = parse_dtype(dtype)
    saved = SavedModel(path, trust_remote_code, model, revision)
    if saved.scheme is None:
        raise ModelError(
            f"{saved.name} is not quantized. Run `saliq quantize` on it, "
            "or load it with transformers."
        )
    return saved.load(chosen_dtype, place)


class SavedModel:
    """A model, quantized or not, checked as far as it can be without reading its weights.

    `folder` holds the language model. It is `root` too, except in a VILA checkpoint.
    """

    def __init__(
        self,
        path: PathLike,
        trust_remote_code: bool = False,
        model: PathLike | None = None,
        revision: str | None = None,
    ) -> None:
        self.name = os.fspath(path)
        location = locate(path, model, revision)
        self.root, self.vila = location.root, find_vila(location.root)
        if self.vila and self.vila.llm != location.folder:
            location = (
                locate(location.file, self.vila.llm) if location.file else locate(self.vila.llm)
            )
        # transformers would not run them.
        self.location = location = replace(location, with_drafts=False)
        self.folder, self.file = location.folder, location.file
        self.config = read_config(self.folder, trust_remote_code)
        self.packed = open_located(location)
        self.scheme = self.packed.scheme if self.packed else None
        self.checkpoint = self.packed.checkpoint if self.packed else location.open_checkpoint()
        self.dtype = stored_dtype(self.config, self.checkpoint)
        self.trust_remote_code = trust_remote_code
        has_usual_name = any(any(self.folder.glob(pattern)) for pattern in _USUAL_WEIGHTS)
        self.is_gguf = location.gguf is not None
        is_renamed = self.is_gguf or isinstance(self.checkpoint, ModelOptWeights | MlxWeights)
        self._is_found_by_transformers = has_usual_name and location.file is None and not is_renamed

    @property
    def stored_bytes(self) -> int:
        if self.packed is not None:
            return int(self.packed.size()["bytes"])
        return sum(info.bytes for info in self.checkpoint.tensors.values())

    @property
    def vocabulary_size(self) -> int:
        return self.config.get_text_config().vocab_size

    def require_tokens(self, ids: Sequence[int]) -> None:
        if max(ids) >= self.vocabulary_size:
            raise ModelError(
                f"The tokenizer gives the token {max(ids)}, but {self.name} has only "
                f"{self.vocabulary_size:,} tokens. They do not belong together."
            )

    def require_language_model(self) -> None:
        if auto_class(self.config) not in (AutoModelForCausalLM, AutoModelForImageTextToText):
            architecture = ", ".join(self.config.architectures or ())
            raise ModelError(f"{self.name} is a {architecture}, which does not predict text.")

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return read_tokenizer(self.folder, self.trust_remote_code)

    def load(self, dtype: torch.dtype | None, place: torch.device | Placement) -> PreTrainedModel:
        model = self.load_folder(dtype, place)
        if self.vila is None:
            return model
        from saliq.runtime.int8_tower import use_kernels
        from saliq.vision.vila.model import with_vision  # Image processors are slow to import.

        with explain_out_of_memory(f"loading {self.name}"):
            whole = with_vision(model, self.vila, self.trust_remote_code)
            if model.device.type in KERNEL_DEVICES:
                use_kernels(whole, model.dtype)
        return whole

    def load_folder(
        self, dtype: torch.dtype | None, place: torch.device | Placement, **options: Any
    ) -> PreTrainedModel:
        """As `load`, but without a VILA checkpoint's tower. `options` go to `from_pretrained`."""
        device = place if isinstance(place, torch.device) else None
        main = place.main_device() if isinstance(place, Placement) else place
        arguments: AbstractContextManager[dict[str, Any]]
        arguments = place.arguments() if isinstance(place, Placement) else nullcontext({})
        with arguments as given, explain_out_of_memory(f"loading {self.name}"):
            model = load_pretrained(
                self.folder,
                self.config,
                dtype or default_dtype(self.dtype, main, self.root),
                self.trust_remote_code,
                Packing(self.packed, device) if self.packed else None,
                self._float_tensors(),
                **given | options,
            )
            if self.packed is None:
                Offload(model).materialize()
            else:
                model.config.quantization_config = entry_for_saving(model, self.packed)
            if device is not None:
                # One tensor that still mapped its file would keep the stored layout in memory too.
                for parameter in model.parameters():
                    parameter.data = parameter.data.to(device, copy=self.packed is not None)
                torch.nn.Module.to(model, device)
        speed_up(model)
        return model

    def _float_tensors(self) -> dict[str, torch.Tensor] | None:
        if self._is_found_by_transformers:
            return None
        return self.checkpoint.read(
            self.packed.float_keys if self.packed else self.checkpoint.tensors
        )
