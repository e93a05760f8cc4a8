"""What takes over a fused model's modules: the same sums in fewer kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from saliq import kernels
from saliq.engine.runners.fused.attention import attend, current_pass
from saliq.engine.runners.fused.checks import is_close
from saliq.kernels.cpu import huge_pages
from saliq.kernels.fused_ops import AttentionSpec, DeltaSpec, DeltaWeights, FusedOps, Norm, Rotation
from saliq.kernels.operation import check_input, fused_product
from saliq.kernels.spec import Fusion, is_exact
from saliq.layers.linear import PackedLinear
from saliq.schemes.weight import QuantizedWeight

# A smaller head takes no time worth saving.
INT8_HEAD_WEIGHTS = 1 << 24
# Up to these rows, a head's time is that of reading it.
_HEAD_ROWS, _ROWS_AT_ONCE = {"cpu": 8, "cuda": 64}, {"cpu": 512, "cuda": 8192}
_WIDEST_GROUP, _ZERO_POINT = 128, 128
# A GPU must have room for so many copies, since its KV cache needs memory more.
_FREE_COPIES = 16


@dataclass
class FloatLinear:
    ops: FusedOps
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.multiply(x, self.weight, self.bias)

    def narrow(self) -> None:
        """A CPU without 16-bit arithmetic has widened the weight, and would read twice the bytes.

        If nothing is lost by it, read a 16-bit copy.
        """
        weight = self.weight
        if not weight.is_cpu or weight.dtype != torch.float32 or weight.shape[1] % 16:
            return
        for dtype in (torch.bfloat16, torch.float16):
            if all(torch.equal(part.to(dtype).float(), part) for part in weight.split(1024)):
                self.weight = huge_pages.concatenate([weight.to(dtype)])
                return


class MergedLinear:
    """Linear layers that read one input, as one. Packed ones become views of one weight."""

    def __init__(self, layers: Sequence[nn.Linear], originals: Sequence[nn.Module]) -> None:
        self._forwards = [layer.forward for layer in layers]
        self._weight, self._bias = None, None
        packed = [layer for layer in layers if isinstance(layer, PackedLinear)]
        biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
        if not 1 < len(packed) == len(layers) or len(biases) not in (0, len(layers)):
            return
        self._weight = kernels.join([layer.packed for layer in packed])
        if self._weight is None:
            return
        self._bias = torch.cat(biases) if biases else None
        stops = accumulate(layer.out_features for layer in packed)
        for layer, original, stop in zip(packed, originals, stops, strict=True):
            assert isinstance(original, PackedLinear)
            original.adopt(self._weight.outputs(stop - layer.out_features, stop))
            layer.packed = original.packed

    def __call__(self, x: Tensor) -> Tensor:
        if self._weight is not None:
            return kernels.linear(x, self._weight, self._bias)
        outputs = [forward(x) for forward in self._forwards]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)

    def gated(self, x: Tensor, activation: int) -> Tensor | None:
        """What `FusedOps.gate` makes of the outputs, if the product's own kernel can do that."""
        if (weight := self._weight) is None or not x.is_cuda:
            return None
        check_input(x, weight)
        rows = x.numel() // weight.in_features
        multiply = fused_product(weight, rows, x.dtype, Fusion(activation))
        return multiply and multiply(x, weight, self._bias)


@dataclass
class FusedNorm:
    """`ready` is an input that was normalized as it was made, and the result."""

    ops: FusedOps
    norm: Norm
    ready: tuple[Tensor, Tensor] | None = None

    def __call__(self, hidden_states: Tensor) -> Tensor:
        ready, self.ready = self.ready, None
        if ready is not None and ready[0] is hidden_states:
            return ready[1]
        return self.of_sum(hidden_states, None)[1]

    def of_sum(self, x: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = self.norm.weight
        if x.dtype != weight.dtype or x.shape[-1] != weight.shape[0]:
            raise ValueError(f"This norm cannot take {x.dtype} {list(x.shape)}.")
        return self.ops.normalize(x, self.norm, addend)


@dataclass
class FusedMlp:
    ops: FusedOps
    gate_and_up: MergedLinear
    activation: int
    down: Any

    def __call__(self, x: Tensor) -> Tensor:
        if (gated := self.gate_and_up.gated(x, self.activation)) is None:
            gated = self.ops.gate(self.gate_and_up(x), self.activation)
        return self.down(gated)


@dataclass
class FusedAttention:
    """If it `is_gated`, each query is followed by a gate for its head's output, as in Qwen3.5."""

    qkv: MergedLinear
    heads: AttentionSpec
    rotates: bool
    out: Any
    is_gated: bool = False

    def __call__(
        self, hidden_states: Tensor, position_embeddings: Any = None, **_: Any
    ) -> tuple[Tensor, None]:
        return self.mix(hidden_states, position_embeddings), None

    def mix(self, hidden_states: Tensor, position_embeddings: Any) -> Tensor:
        rotation = for_text(position_embeddings) if self.rotates else None
        qkv, heads = self.qkv(hidden_states), self.heads
        if not self.is_gated:
            return self.out(attend(qkv, rotation, heads))
        by_head, count = qkv.unflatten(-1, (-1, heads.head_dim)), 2 * heads.num_heads
        qkv = torch.cat([by_head[..., :count:2, :], by_head[..., count:, :]], -2).flatten(-2)
        gates = by_head[..., 1:count:2, :].sigmoid().flatten(-2)
        return self.out(attend(qkv, rotation, heads) * gates)


@dataclass
class FusedDeltaRule:
    wide: MergedLinear
    narrow: MergedLinear
    spec: DeltaSpec
    weights: DeltaWeights
    out: Any

    def __call__(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.mix(hidden_states, None)

    def mix(self, hidden_states: Tensor, _: Any) -> Tensor:
        current, inputs = current_pass(), (self.wide(hidden_states), self.narrow(hidden_states))
        return self.out(current.ops.recur(*inputs, self.spec, self.weights, current.rows))


def for_text(rotation: Rotation) -> Rotation:
    """Vision models have angles for time, height and width, which are equal for text."""
    cosines, sines = rotation
    return (cosines[0], sines[0]) if cosines.ndim == 4 else rotation


@dataclass
class FusedBlock:
    """Each addition to the residual stream is done by the norm that reads it next."""

    first: FusedNorm
    mixer: FusedAttention | FusedDeltaRule
    second: FusedNorm
    mlp: Any
    following: FusedNorm | None = None

    def __call__(
        self, hidden_states: Tensor, *_: Any, position_embeddings: Any = None, **__: Any
    ) -> Tensor:
        mixed = self.mixer.mix(self.first(hidden_states), position_embeddings)
        hidden_states, normalized = self.second.of_sum(hidden_states, mixed)
        if self.following is None:
            return hidden_states + self.mlp(normalized)
        self.following.ready = self.following.of_sum(hidden_states, self.mlp(normalized))
        return self.following.ready[0]


@dataclass
class Int8Head:
    """A head read from an 8-bit copy. In 16 bits, it is a fifth of all that a small model reads.

    The copy picks each row's likeliest tokens, whose logits then come from the head itself.
    """

    head: FloatLinear
    copy: kernels.KernelWeight

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.head.weight, self.head.bias
        if x.numel() > _HEAD_ROWS[x.device.type] * weight.shape[1] or is_exact():
            return self.head(x)
        wide = x.float() if x.is_cpu else x
        logits = kernels.linear(wide, self.copy, bias)
        return self.head.ops.rescore(logits, wide, weight, bias).to(x.dtype)


def int8_head(head: FloatLinear) -> Int8Head | None:
    """`None` if the copy would be wrong, or slower than the head."""
    weight = head.weight
    if weight.numel() < INT8_HEAD_WEIGHTS or weight.shape[1] % 32:
        return None
    if weight.is_cuda and torch.cuda.mem_get_info(weight.device)[0] < _FREE_COPIES * weight.numel():
        return None
    parts = weight.detach().split(_ROWS_AT_ONCE[weight.device.type])
    if (copy := kernels.join([*map(_in_eight_bits, parts)])) is None:
        return None
    kernel = kernels.kernel_name(copy, 1, torch.float32 if weight.is_cpu else weight.dtype)
    if not kernel.startswith(("cpu", "cuda")):
        return None
    x = weight.detach()[len(weight) // 2, None]
    return Int8Head(head, copy) if is_close(kernels.linear(x, copy, head.bias), head(x)) else None


def _in_eight_bits(weight: Tensor) -> kernels.KernelWeight:
    groups = weight.float().unflatten(1, (-1, math.gcd(weight.shape[1], _WIDEST_GROUP)))
    scales = (groups.abs().amax(2) / (_ZERO_POINT - 1)).clamp(min=1e-30).bfloat16()
    codes = (groups / scales[..., None]).round_().add_(_ZERO_POINT).clamp_(0, 255).flatten(1)
    zeros = torch.full_like(scales, _ZERO_POINT, dtype=torch.uint8)
    return kernels.prepare(QuantizedWeight(codes.byte(), scales, zeros, 8), weight.device)
