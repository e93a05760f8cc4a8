"""Weights with a rotation of the residual stream folded in, as each is read.

With `Q` orthogonal, a norm without a gain gives `norm(x) Q` for `x Q`. So once the gains are in the
layers that read them, writers can give `y Q` and readers undo it (SliceGPT: Ashkboos et al., 2024).
A flat `Q` spreads outliers over all channels (QuaRot: Ashkboos et al., 2024).
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from saliq.checkpoint.weights import View, Weights
from saliq.core.errors import ModelError
from saliq.core.rotation import Rotation

Fetch = Callable[[str], Tensor]

# Beside normalized values of size 1, more would cost them a tenth of their precision in bfloat16.
_LARGEST_BIAS = 32.0


@dataclass(frozen=True)
class Gain:
    weight: str
    offset: float

    def values(self, fetch: Fetch) -> Tensor:
        return fetch(self.weight).float() + self.offset


@dataclass(frozen=True)
class TensorRotation:
    """What becomes of one tensor. A "layer" is rotated along `axis`, after taking up any `gain`.

    A norm's "gain" becomes neutral. Its "bias" stays in it, as `g x + b` is `g (x + b / g)`.
    """

    kind: Literal["layer", "gain", "bias"]
    axis: int = -1
    gain: Gain | None = None

    def apply(self, name: str, fetch: Fetch, rotation: Rotation, dtype: torch.dtype) -> Tensor:
        tensor, gain = fetch(name), self.gain.values(fetch) if self.gain else None
        if self.kind == "layer":
            return rotation.turned(tensor, self.axis, gain, dtype)
        assert self.gain is not None and gain is not None
        if self.kind == "gain":
            return torch.full(tensor.shape, 1 - self.gain.offset, dtype=dtype)
        bias = torch.where(tensor == 0, 0.0, tensor.float() / gain)
        if bias.square().mean().sqrt() > _LARGEST_BIAS:
            raise ModelError(
                f"--rotate cannot work: {name} is too large beside the gains of its norm, some of "
                "which are next to zero. Leave --rotate out."
            )
        return rotation.turned(bias, dtype=dtype)


class Rotated(View):
    def __init__(
        self,
        base: Weights,
        rotation: Rotation,
        turns: Mapping[str, TensorRotation],
        exact: Collection[str],
    ) -> None:
        """The `exact` keys come as float32 if they are turned, to be rounded only when packed."""
        super().__init__(base)
        self.rotation = rotation
        self.turns = turns
        for key in turns.keys() & exact:
            self.tensors[key] = replace(base.tensors[key], dtype=torch.float32)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        names = list(names)
        tensors = self.base.read([key for key in names if key not in self.turns])
        # One by one, so that each original is let go before the next is read.
        return tensors | {key: self._turned(key) for key in names if key in self.turns}

    def unrotated(self, key: str) -> Tensor:
        return self.base.read([key])[key]

    def _turned(self, key: str) -> Tensor:
        dtype = self.tensors[key].dtype
        tensor = self.turns[key].apply(key, self.unrotated, self.rotation, dtype)
        if dtype == torch.float16 and torch.stack(tensor.aminmax()).isinf().any():
            raise ModelError(f"--rotate takes {key} past float16's range. Leave --rotate out.")
        return tensor
