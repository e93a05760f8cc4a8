"""Falcon's first checkpoints name model types that only their own, outdated code knew."""

from typing import Any

from transformers import AutoConfig, FalconConfig, PretrainedConfig

from saliq.checkpoint.legacy_falcon import native_falcon


class _Legacy40B(PretrainedConfig):
    model_type = "RefinedWeb"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return FalconConfig.from_dict(native_falcon(config_dict), **kwargs)


class _Legacy7B(_Legacy40B):
    model_type = "RefinedWebModel"


def register_legacy_falcon() -> None:
    for kind in (_Legacy40B, _Legacy7B):
        AutoConfig.register(kind.model_type, kind, exist_ok=True)
