"""AutoAWQ's `quant_config`."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral
from typing import Any

import transformers

from awq._arguments import refuse_unknown
from saliq.conversion.packed import PackedCheckpoint, open_packed
from saliq.core.errors import SettingsError
from saliq.formats.names import default_format
from saliq.formats.registry import AWQ_VERSIONS

_OLD_NAMES = {"bits": "w_bit", "group_size": "q_group_size", "format": "version"}
# What transformers 4 wrote, about how to run a model.
_FUSING = ("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config")


@dataclass
class AwqConfig:
    quant_method: str = "awq"
    zero_point: bool = True
    q_group_size: int = 128
    w_bit: int = 4
    version: str = "gemm"
    modules_to_not_convert: list[str] | None = None

    def __post_init__(self) -> None:
        for name, kind in (("zero_point", bool), ("q_group_size", int), ("w_bit", int)):
            if not isinstance(value := getattr(self, name), Integral):
                raise SettingsError(f"{name} must be of the type {kind.__name__}, not {value!r}.")
            setattr(self, name, kind(value))
        self.version = str(getattr(self.version, "value", self.version)).lower()
        if self.version not in AWQ_VERSIONS.values():
            known = ", ".join(AWQ_VERSIONS.values())
            raise SettingsError(f"version must be one of {known}, not {self.version!r}.")

    @classmethod
    def from_dict(cls, quant_config: Any = None) -> "AwqConfig":
        """From a dict in AutoAWQ's or transformers' spelling, or either one's `AwqConfig`."""
        given = quant_config.to_dict() if hasattr(quant_config, "to_dict") else quant_config or {}
        if not isinstance(given, Mapping):
            raise SettingsError(f"quant_config is a dict or an AwqConfig, not {quant_config!r}.")
        own = [field.name for field in fields(cls)]
        refuse_unknown("quant_config", given, {*own, *_FUSING, *vars(transformers.AwqConfig())})
        values = {_OLD_NAMES[name]: given[name] for name in _OLD_NAMES if name in given}
        return cls(**values | {name: given[name] for name in own if name in given})

    @classmethod
    def from_pretrained(cls, save_dir: str | os.PathLike[str]) -> "AwqConfig":
        return cls.of_checkpoint(open_packed(save_dir))

    @classmethod
    def of_checkpoint(cls, packed: PackedCheckpoint | None) -> "AwqConfig":
        if packed is None:
            return cls()
        return cls(
            zero_point=not packed.scheme.symmetric,
            q_group_size=packed.scheme.group_size,
            w_bit=packed.scheme.bits,
            version=dict(AWQ_VERSIONS).get(packed.format.name, cls.version),
            modules_to_not_convert=list(packed.declared.skipped if packed.declared else ()) or None,
        )

    @property
    def format(self) -> Any:
        """saliq's name for `version`. AutoAWQ's layouts hold 4 bits, so others get the default."""
        if self.w_bit != AwqConfig.w_bit and self.version == AwqConfig.version:
            return default_format(is_plain_awq=False)
        return next(name for name, version in AWQ_VERSIONS.items() if version == self.version)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "quant_method"}

    def to_transformers_dict(self) -> dict[str, Any]:
        new_names = {"w_bit": "bits", "q_group_size": "group_size"}
        return {new_names.get(name, name): value for name, value in asdict(self).items()}
