"""vLLM's own AWQ configuration and loaders, with saliq's kernels for the linear layers."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.auto_awq import (
    AutoAWQConfig,
    AutoAWQLinearMethod,
    AutoAWQMarlinLinearMethod,
)

from saliq import kernels
from saliq.formats.registry import AWQ
from saliq.schemes.integer import IntegerScheme
from saliq.vllm import NAME

_STORED = ("qweight", "qzeros", "scales")


class SaliqLinearMethod(AutoAWQLinearMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        stored = {name: getattr(layer, name).data for name in _STORED}
        weight = AWQ.layout.decode(stored, IntegerScheme(group_size=self.quant_config.group_size))
        packed = kernels.prepare(weight, weight.codes.device)
        for name in _STORED:
            delattr(layer, name)
        # As parameters, so that vLLM can offload them, and its compiler takes them as inputs.
        self._parts = [f"packed_{index}" for index in range(len(packed.tensors))]
        for name, tensor in zip(self._parts, packed.tensors, strict=True):
            layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self._description = packed.description

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        tensors = [getattr(layer, name) for name in self._parts]
        return torch.ops.saliq.linear.default(x, bias, tensors, *self._description, False)


class SaliqConfig(AutoAWQConfig):
    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, *_: Any, **__: Any
    ) -> str | None:
        if user_quant != NAME:
            return None
        found = str(hf_quant_cfg.get("quant_method")), str(hf_quant_cfg.get("version", "gemm"))
        if tuple(map(str.lower, found)) != ("awq", "gemm"):
            raise ValueError(
                f"`--quantization {NAME}` takes checkpoints in the awq format. Leave the flag "
                "out, or run `saliq convert MODEL OUT --format awq`."
            )
        return NAME

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        """Experts keep vLLM's kernels."""
        method = super().get_quant_method(layer, prefix)
        is_linear = isinstance(method, AutoAWQLinearMethod | AutoAWQMarlinLinearMethod)
        return SaliqLinearMethod(self) if is_linear else method
