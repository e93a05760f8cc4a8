"""Every format, by its name or by the tensors of a layer."""

from collections.abc import Collection, Iterable, Mapping
from typing import get_args

import torch

from saliq.core.errors import SettingsError
from saliq.formats.awq_gemm import AutoAwq, Awq
from saliq.formats.awq_gemv import AwqGemv, AwqGemvFast
from saliq.formats.awq_marlin import AwqMarlin
from saliq.formats.compressed_tensors import CompressedTensors
from saliq.formats.dense import Dense
from saliq.formats.format import Format
from saliq.formats.fp4 import GLOBAL_PART, INPUT_GLOBAL_PART
from saliq.formats.gguf import BLOCKS_PART, Gguf
from saliq.formats.gptq import Gptq
from saliq.formats.layout import Layout, Slot
from saliq.formats.llm_awq import LlmAwq
from saliq.formats.mlx import MINIMA_PART, Mlx
from saliq.formats.names import Target
from saliq.schemes.base import Scheme
from saliq.schemes.ggml import GgmlScheme

AWQ, COMPRESSED_TENSORS, GPTQ, GGUF, DENSE = Awq(), CompressedTensors(), Gptq(), Gguf(), Dense()
MLX = Mlx()
_AWQ_VARIANTS = (AwqGemv(), AwqGemvFast(), AwqMarlin(), LlmAwq())
# In the order of `names.FormatName`, which the command line reads.
FORMATS: dict[str, Format] = {
    format.name: format
    for format in (AWQ, *_AWQ_VARIANTS, COMPRESSED_TENSORS, GPTQ, GGUF, MLX, DENSE)
}
LAYOUTS = {name: format.layout for name, format in FORMATS.items() if format.layout}
# AutoAWQ's `version` for each of its layouts.
AWQ_VERSIONS = {
    name: format.version
    for name, format in FORMATS.items()
    if isinstance(format, AutoAwq) and format.has_entry
}
# Any of these marks a packed layer. `scales` and `weight_scale` are used by other things too.
TELLING_PARTS = ("qweight", "qzeros", "scaled_zeros", "weight_packed", BLOCKS_PART)
PARTS = (
    *TELLING_PARTS,
    *("scales", "g_idx", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"),
    *(GLOBAL_PART, INPUT_GLOBAL_PART, MINIMA_PART),
)


def usual_format(schemes: Collection[Scheme]) -> Format:
    """The one that most engines load these in."""
    if any(isinstance(scheme, GgmlScheme) for scheme in schemes):
        return DENSE  # No other packed format has these types.
    if any(map(MLX.holds, schemes)):
        return MLX
    if any(scheme.is_reordered for scheme in schemes):
        return GPTQ
    is_awq = all(scheme.is_plain and scheme.bits in AWQ.widths for scheme in schemes)
    has_one_size = len({scheme.group_size for scheme in schemes}) == 1
    return AWQ if is_awq and has_one_size else COMPRESSED_TENSORS


def check_widths(format: Format, widths: Iterable[int]) -> None:
    if not format.is_float and (others := sorted(set(widths).difference(format.widths))):
        able = [name for name, each in FORMATS.items() if set(others) <= set(each.widths)]
        raise SettingsError(
            f"The format {format.name} holds only {' or '.join(map(str, format.widths))} bits, "
            f"not {' or '.join(map(str, others))}. These hold every width: {', '.join(able)}."
        )


def check_names(format: str | None, target: str | None) -> None:
    """`None` leaves the choice to saliq."""
    for flag, value, choices in (("format", format, FORMATS), ("target", target, get_args(Target))):
        if value not in (*choices, None):
            raise SettingsError(f"--{flag} must be one of {', '.join(choices)}, not {value!r}.")
    if target == "vllm" and format and not FORMATS[format].vllm.loads:
        able = [name for name, each in FORMATS.items() if each.vllm.loads]
        raise SettingsError(
            f"--target vllm goes with the formats {', '.join(able)}, not with {format}."
        )


def recognise(parts: Mapping[str, Slot]) -> Layout | None:
    """The layout whose proportions the tensors have. Its `slots` then say if they fit in full."""
    if "weight_packed" in parts:
        return LAYOUTS["compressed-tensors"]
    codes, steps = parts.get("qweight"), parts.get("scales")
    if codes is None or steps is None or len(codes.shape) != 2 or len(steps.shape) != 2:
        return None
    if codes.dtype == torch.int16:
        return LAYOUTS["llm-awq" if "scaled_zeros" in parts else "awq-gemv-fast"]
    if "qzeros" not in parts:
        return LAYOUTS["awq-marlin"] if codes.shape[1] == 2 * steps.shape[1] else None
    if codes.shape[0] == steps.shape[0] and "g_idx" not in parts:
        return LAYOUTS["awq-gemv"]
    if codes.shape[1] == steps.shape[1]:
        return LAYOUTS["gptq"]
    return LAYOUTS["awq"] if 8 * codes.shape[1] == steps.shape[1] else None
