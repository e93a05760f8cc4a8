"""Checked reading of the fields that every `quantization_config` has. `origin` names its file."""

from collections.abc import Mapping
from typing import Any, get_args

from saliq.core.errors import ModelError
from saliq.schemes import PER_CHANNEL, WIDTHS, SchemeName


class UnknownFormatError(ModelError):
    """The checkpoint may be sound, but is quantized in a way that saliq does not read."""


def unknown(origin: str, what: str) -> UnknownFormatError:
    return UnknownFormatError(
        f"{origin} declares {what}. saliq reads integer weights: of 4 bits in the AWQ formats, "
        "and of 2, 3, 4 or 8 in GPTQ and compressed-tensors. In compressed-tensors it also reads "
        f"{', '.join(get_args(SchemeName))}."
    )


def read_bits(bits: Any, origin: str, widths: tuple[int, ...] = WIDTHS) -> int:
    if bits not in widths:
        raise unknown(origin, f"the bit width {bits!r}")
    return int(bits)


def read_group_size(size: Any, origin: str) -> int | None:
    if size is not None and (type(size) is not int or (size <= 0 and size != PER_CHANNEL)):
        raise ModelError(f"{origin} gives the impossible group size {size!r}.")
    return size


def read_names(entry: Mapping[str, Any], key: str, origin: str) -> tuple[str, ...]:
    names = entry.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ModelError(f"`{key}` in {origin} is not a list of names.")
    return tuple(names)
