"""Activations whose output is divided by channel scales, as in AutoAWQ's Falcon and GPT-NeoX."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from saliq.core.errors import ModelError
from saliq.hf.linears import is_linear, linear_shape, oriented


class ScaledActivation(nn.Module):
    scales: Tensor

    def __init__(self, module: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = module
        self.register_buffer("scales", scales.detach())

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales.to(x)


def _with_readers(model: nn.Module) -> Iterator[tuple[str, ScaledActivation, str]]:
    """Each scaled activation, between its name and that of the linear which reads it."""
    for name, module in list(model.named_modules()):
        if isinstance(module, ScaledActivation):
            parent = name.rpartition(".")[0]
            readers = [
                reader
                for reader, found in model.get_submodule(parent).named_modules(prefix=parent)
                if is_linear(found) and linear_shape(found)[1] == len(module.scales)
            ]
            if not readers:
                raise ModelError(f"No linear layer reads the channels of {name}.")
            yield name, module, readers[-1]


@torch.no_grad()
def fold_activation_scales(model: nn.Module) -> None:
    """Move each divisor into the float linear that follows: a float checkpoint cannot hold one."""
    for name, activation, reader in _with_readers(model):
        weight = model.get_parameter(f"{reader}.weight")
        oriented(model.get_submodule(reader), weight).div_(activation.scales.to(weight))
        model.set_submodule(name, activation.act)


def fold_when_saved_as_float(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A state dict hook that does as much for a model whose last packed layer has turned float."""
    if hasattr(model.config, "quantization_config") or hasattr(model, "peft_config"):
        return
    for name, activation, reader in _with_readers(model):
        key = f"{prefix}{reader}.weight"
        state[key] = state[key] / activation.scales.to(state[key])
        del state[f"{prefix}{name}.scales"]
