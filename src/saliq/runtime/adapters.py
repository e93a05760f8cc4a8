"""Carrying a LoRA adapter that was trained on the original over to the quantized model.

Quantizing folds channel scales into the weights: `W' = W * input_scale / output_scale`. The same
scales, put on the adapter's two factors, make it mean for `W'` what it meant for `W`. peft is never
imported here: its layers are known by their attributes.
"""

import logging
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from saliq.checkpoint.config import read_stored_config
from saliq.checkpoint.hub.resolving import known_folder
from saliq.core.errors import ModelError, SettingsError
from saliq.core.names import SCALES_FILE
from saliq.core.stored_scales import LayerScales, read_rotation_seed, read_scales
from saliq.formats.quant_config import ENTRY_KEY, LEGACY_FILES

Base = Literal["original", "quantized"]
_FOLDER, _STATED = "_saliq_folder", "_saliq_trained_on"
_logger = logging.getLogger("saliq")


def watch_for_adapters(model: PreTrainedModel, folder: Path) -> None:
    """Look at every adapter that peft or transformers loads onto `model` from now on."""
    vars(model)[_FOLDER] = folder
    model.register_load_state_dict_post_hook(_carry_over_new)
    # transformers' own method fills an adapter without `load_state_dict`.
    vars(model)["load_adapter"] = _LoadAdapter(model)


def moved_to(model: PreTrainedModel, folder: Path) -> None:
    """Record that the checkpoint which `model` was loaded from is now in `folder`."""
    vars(model)[_FOLDER], model.name_or_path = folder, str(folder)


def load_adapter(model: PreTrainedModel, adapter: Any, *, trained_on: Base, **options: Any) -> Any:
    """`PeftModel.from_pretrained`, for an adapter whose own record of its base would mislead."""
    if trained_on not in ("original", "quantized"):
        raise SettingsError(f"trained_on is 'original' or 'quantized', not {trained_on!r}.")
    if _FOLDER not in vars(model):
        raise ModelError("This model was not loaded from a quantized checkpoint by saliq.")
    try:
        from peft import PeftModel
    except ImportError:
        raise SettingsError("For adapters, run in saliq's clone: pip install '.[peft]'.") from None
    vars(model)[_STATED] = trained_on
    try:
        return PeftModel.from_pretrained(model, adapter, **options)
    finally:
        del vars(model)[_STATED]


class _LoadAdapter:
    """One model's method. A strong reference would keep a deleted model in memory."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        result = type(model).load_adapter(model, *args, **kwargs)
        _carry_over_new(model)
        return result


def _carry_over_new(model: Any, *_: Any) -> None:
    for name, config in getattr(model, "peft_config", {}).items():
        if (vars(model).get(_STATED) or _base_of(config, model)) == "original":
            _carry_over(model, name, config)
        elif _STATED not in vars(model):
            _check_same_rotation(model, name, config)
        # It fits this model now, and says so if it is saved again.
        config.base_model_name_or_path = model.name_or_path


def _base_of(config: Any, model: PreTrainedModel) -> Base:
    base = str(config.base_model_name_or_path or "")
    if base == model.name_or_path or not (base or config.inference_mode):
        return "quantized"  # The second kind was made on this model a moment ago.
    if base and (folder := known_folder(base)) is not None:
        return "quantized" if _has_folded_scales(folder) else "original"
    is_alike = "awq" in base.lower() or Path(base).name == Path(str(model.name_or_path)).name
    guess: Base = "quantized" if is_alike else "original"
    _logger.warning(
        "The adapter's base model %r is not on this machine, and is taken to be the %s one. "
        "saliq.transformers.load_adapter(model, adapter, trained_on=...) says otherwise.",
        base,
        guess,
    )
    return guess


def _has_folded_scales(folder: Path) -> bool:
    entry = read_stored_config(folder).get(ENTRY_KEY)
    is_awq = isinstance(entry, dict) and str(entry.get("quant_method")).lower() == "awq"
    legacy = [name for name, method in LEGACY_FILES.items() if method == "awq"]
    return is_awq or any((folder / name).is_file() for name in (SCALES_FILE, *legacy))


def _check_same_rotation(model: PreTrainedModel, adapter: str, config: Any) -> None:
    base = str(config.base_model_name_or_path or "")
    if base in ("", model.name_or_path) or (folder := known_folder(base)) is None:
        return
    # A copy in the Hub cache may lack the file, and then nothing is known.
    is_known = (folder / SCALES_FILE).is_file() or folder.parent.name != "snapshots"
    if is_known and read_rotation_seed(folder) != read_rotation_seed(_folder_with_scales(model)):
        raise ModelError(
            f"The adapter {adapter!r} was trained on {base}, and does not fit this checkpoint: "
            "the two were not made with the same --rotate and --seed."
        )


def _folder_with_scales(model: PreTrainedModel) -> Path:
    folder, name = vars(model)[_FOLDER], str(model.name_or_path)
    if folder.parent.name == "snapshots" and not Path(name).is_dir():
        # From the Hub, transformers fetches only the files that it knows.
        cached_file(
            name,
            SCALES_FILE,
            revision=folder.name,
            cache_dir=folder.parents[2],
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
    return Path(folder)


def _carry_over(model: PreTrainedModel, adapter: str, config: Any) -> None:
    folder = _folder_with_scales(model)
    if read_rotation_seed(folder) is not None:
        raise ModelError(
            f"The adapter {adapter!r} was trained on the original, and does not fit a checkpoint "
            "made with --rotate. Quantize the original again with --adapter, which merges it."
        )
    if (scales := read_scales(folder)) is None:
        _logger.warning(
            "The adapter %r was trained on an unquantized model, and this checkpoint does not "
            "record the channel scales folded into it. If it has any, the adapter is distorted. "
            "`saliq quantize ORIGINAL OUT --adapter ADAPTER` merges it exactly.",
            adapter,
        )
        return
    layers = {
        name: module
        for name, module in model.named_modules()
        if name in scales and adapter in getattr(module, "lora_A", ())
    }
    if scales and (obstacle := _obstacle(model, adapter, config, scales, layers)):
        raise ModelError(
            f"The adapter {adapter!r} was trained on the original, and cannot be carried over to "
            f"the quantized model: {obstacle}. Merge it into the original, and quantize that."
        )
    for name, layer in layers.items():
        _rescale(layer, adapter, scales[name])


def _obstacle(
    model: nn.Module,
    adapter: str,
    config: Any,
    scales: Mapping[str, LayerScales],
    layers: Mapping[str, Any],
) -> str | None:
    if config.is_prompt_learning:
        return None
    if config.peft_type != "LORA":
        return "it is not LoRA"
    if config.bias != "none":
        return "it replaces biases"
    for name, module in model.named_modules():
        is_replaced = adapter in getattr(module, "modules_to_save", ())
        if is_replaced and any(f"{scaled}.".startswith(f"{name}.") for scaled in scales):
            return f"it replaces {name}"
    for name, layer in layers.items():
        outputs, inputs = layer.out_features, layer.in_features
        for scale, size in (
            (scales[name].input_scale, inputs),
            (scales[name].output_scale, outputs),
        ):
            if scale is not None and scale.shape != (size,):
                return f"the stored scales do not fit {name}"
    return None


@torch.no_grad()
def _rescale(layer: Any, adapter: str, scales: LayerScales) -> None:
    first, second = layer.lora_A[adapter], layer.lora_B[adapter]

    def or_ones(scale: Tensor | None, size: int) -> Tensor:
        return (torch.ones(size) if scale is None else scale).to(first.weight.device, torch.float32)

    inputs = or_ones(scales.input_scale, layer.in_features)
    outputs = or_ones(scales.output_scale, layer.out_features)
    first.weight.mul_(inputs)
    second.weight.div_(outputs[:, None])
    if second.bias is not None:
        second.bias.div_(outputs)
    if adapter in layer.lora_magnitude_vector:
        # DoRA (Liu et al., 2024) divides each row by its norm, which the scales have changed.
        rows = (layer.get_base_layer().weight + layer.get_delta_weight(adapter)).float()
        change = rows.norm(dim=1) / (rows / inputs * outputs[:, None]).norm(dim=1)
        layer.lora_magnitude_vector[adapter].weight.mul_(change)
