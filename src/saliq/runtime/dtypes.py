"""Choosing the dtype of activations and of the weights that are not packed."""

import logging
from pathlib import Path

import torch
from transformers import PretrainedConfig

from saliq.checkpoint.weights import Weights
from saliq.core.devices import has_fast_bfloat16, warn_of_slow_bfloat16
from saliq.core.errors import SaliqError, SettingsError
from saliq.core.files import read_json
from saliq.core.names import REPORT_FILE
from saliq.core.torch_compat import cpu_has_float16

_DTYPES = {
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
# In each of a report's warnings of weights or activations past that range.
_OVERFLOW_WARNING = "float16 will overflow"

_logger = logging.getLogger("saliq")


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """`None` and "auto" leave the choice open."""
    name = dtype_name(dtype)
    if dtype is not None and name != "auto" and name not in _DTYPES:
        raise SettingsError(f"Unknown dtype {name!r}. Use auto, float16, bfloat16 or float32.")
    return _DTYPES.get(name)


def stored_dtype(config: PretrainedConfig, checkpoint: Weights) -> torch.dtype:
    """What the configuration declares, or else the first float tensor's."""
    found = [config.dtype, *(info.dtype for info in checkpoint.tensors.values())]
    return next((_DTYPES[dtype_name(d)] for d in found if dtype_name(d) in _DTYPES), torch.float32)


def default_dtype(stored: torch.dtype, device: torch.device, folder: Path) -> torch.dtype:
    """What the model in `folder` runs in, unless the user chooses."""
    if device.type != "cuda" or stored != torch.bfloat16 or has_fast_bfloat16(device):
        return native_dtype(stored, device)
    if _is_known_to_fit_float16(folder):
        _logger.info("%s has no bfloat16 arithmetic, so this model runs in float16.", device)
        return torch.float16
    warn_of_slow_bfloat16(device)
    return stored


def _is_known_to_fit_float16(folder: Path) -> bool:
    try:
        warnings = read_json(folder / REPORT_FILE).get("warnings")
    except SaliqError:  # A model runs without its report.
        return False
    return isinstance(warnings, list) and not any(_OVERFLOW_WARNING in str(w) for w in warnings)


def native_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """`dtype`, unless a CPU would emulate it, which is slower than float32."""
    if device.type != "cpu":
        return dtype
    is_native = has_fast_bfloat16(device) if dtype == torch.bfloat16 else cpu_has_float16()
    return dtype if is_native else torch.float32


def dtype_name(dtype: object) -> str:
    return str(dtype).lower().removeprefix("torch.")
