"""What transformers finds under the quantization method `awq`, and for other widths."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel

from saliq.checkpoint.hub.resolving import known_folder
from saliq.conversion.destination import RECORD_FILE
from saliq.conversion.locating import locate
from saliq.conversion.packed import open_located
from saliq.core.errors import ModelError
from saliq.core.names import REPORT_FILE, STOP_KEY
from saliq.engine.generation import speed_up
from saliq.formats import awq_gemm
from saliq.formats.quant_config import LEGACY_FILES, parse_entry
from saliq.hf import internals
from saliq.hf.pretrained import Edit, Editor, stored_quantization
from saliq.runtime.saved_config import entry_for_saving
from saliq.runtime.stored import Packing, dequantize

_METHOD = "awq"
# Stands for compressed-tensors while loading, so that its library keeps the files that we leave.
_OTHER_WIDTHS = "saliq-other-widths"


# transformers compares the name of this class with that of a caller's own configuration.
class AwqConfig(transformers.AwqConfig):
    """Also takes AutoAWQ's oldest key names, and every layout."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        declared = parse_entry({"quant_method": _METHOD} | config_dict, "The configuration")
        entry = {
            "group_size": declared.group_size or 128,
            "zero_point": not declared.symmetric,
            "modules_to_not_convert": list(declared.skipped) or None,
        }
        return super().from_dict(entry, *args, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        """Without GPTQ's settings, which transformers' class inherits."""
        return {
            "quant_method": _METHOD,
            "bits": awq_gemm.BITS,
            "group_size": self.group_size,
            "zero_point": self.zero_point,
            "version": "gemm",
            "modules_to_not_convert": self.modules_to_not_convert,
        }


class _Entry(internals.QuantizationConfigMixin):
    def __init__(self, **entry: Any) -> None:
        vars(self).update(entry)


class AwqQuantizer(Editor):
    requires_calibration = True

    def make_edit(self, model: PreTrainedModel, files: list[str] | None) -> Edit:
        source = open_located(locate(Path(files[0]).parent)) if files else None
        if source is None:
            raise ModelError(f"No packed tensors were found in {model.name_or_path!r}.")
        self._source = source
        return Packing(source)

    def finish(self, model: PreTrainedModel) -> None:
        super().finish(model)
        entry = entry_for_saving(model, self._source)
        is_awq = entry["quant_method"] == _METHOD
        self.quantization_config = AwqConfig.from_dict(entry) if is_awq else _Entry(**entry)
        model.config.quantization_config = self.quantization_config
        del self._source
        speed_up(model)

    @property
    def is_compileable(self) -> bool:
        return True

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> Any:
        dequantize(model)
        return model if dtype in (None, model.dtype) else torch.nn.Module.to(model, dtype)

    def remove_quantization_config(self, model: PreTrainedModel) -> None:
        with internals.keeping_weight_conversions(model):
            super().remove_quantization_config(model)


def _reading_legacy_files(find_quantizer: Callable[..., Any]) -> Callable[..., Any]:
    """transformers looks only in `config.json`, and would fill such a model at random."""

    @functools.wraps(find_quantizer)
    def find(config: PretrainedConfig, *args: Any, **kwargs: Any) -> Any:
        name = config.name_or_path
        folder = known_folder(name) if name and stored_quantization(config) is None else None
        legacy = (file for file, method in LEGACY_FILES.items() if method == _METHOD)
        if folder and any((folder / file).is_file() for file in legacy):
            source = open_located(locate(folder))
            if source is not None:
                config.quantization_config = awq_gemm.quantization_config(source.scheme, ())
        return find_quantizer(config, *args, **kwargs)

    return find


def _is_ours_to_load(config: PretrainedConfig) -> bool:
    """What saliq wrote in place of AWQ; or, without the format's own library, all that it reads."""
    entry = stored_quantization(config)
    if not isinstance(entry, dict) or entry.get("quant_method") != "compressed-tensors":
        return False
    try:
        parse_entry(entry, "The configuration")
    except ModelError:
        return False
    if importlib.util.find_spec("compressed_tensors") is None:
        return True
    folder = known_folder(config.name_or_path) if config.name_or_path else None
    return folder is not None and any((folder / f).is_file() for f in (REPORT_FILE, RECORD_FILE))


def _taking_other_widths(find_quantizer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(find_quantizer)
    def find(config: PretrainedConfig, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
        if quantization_config is None and _is_ours_to_load(config):
            config.quantization_config = {"quant_method": _OTHER_WIDTHS}
        found = find_quantizer(config, quantization_config, *args, **kwargs)
        if isinstance(found[0], AwqQuantizer):
            vars(found[1]).pop(STOP_KEY, None)
        return found

    return find


def register() -> None:
    internals.replace_quantizer(_METHOD, AwqQuantizer, AwqConfig)
    internals.replace_quantizer(_OTHER_WIDTHS, AwqQuantizer, _Entry)
    internals.wrap_quantizer_lookup(lambda find: _reading_legacy_files(_taking_other_widths(find)))
