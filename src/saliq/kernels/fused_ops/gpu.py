"""The fused ops in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from saliq.kernels.fused_ops import gpu_delta, gpu_head, gpu_latent
from saliq.kernels.fused_ops.gpu_attention import Chip, attend, await_inputs
from saliq.kernels.fused_ops.gpu_experts import TritonMixtureOps
from saliq.kernels.fused_ops.settings import (
    AttentionSpec,
    DeltaSpec,
    DeltaWeights,
    MixtureOps,
    Norm,
    Rotation,
    Rows,
)

_GATE_BLOCK = 1024


@triton.jit
def _normalize(  # type: ignore[no-untyped-def]
    x, addend, weight, sums, out, width, epsilon, offset,
    block: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    channels = tl.arange(0, block)
    inside = channels < width
    places = tl.program_id(0).to(tl.int64) * width + channels
    factors = tl.load(weight + channels, inside, 0.0).to(tl.float32) + offset
    await_inputs(overlaps)
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + places, inside, 0.0).to(tl.float32)
        rounded = values.to(sums.dtype.element_ty)
        tl.store(sums + places, rounded, inside)
        values = rounded.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + epsilon)
    tl.store(out + places, values * factors, inside)


@triton.jit
def _gate(  # type: ignore[no-untyped-def]
    both, out, width, activation: tl.constexpr, block: tl.constexpr, overlaps: tl.constexpr
):
    await_inputs(overlaps)
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * block + tl.arange(0, block)
    inside = channels < width
    x = tl.load(both + 2 * row * width + channels, inside, 0.0).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * width + channels, inside, 0.0).to(tl.float32)
    inner = x if activation == 0 else 1.5957691216 * (x + 0.044715 * x * x * x)
    tl.store(out + row * width + channels, x * tl.sigmoid(inner) * up, inside)


class TritonOps:
    """`device` must be the current one. A CPU works in Triton's interpreter."""

    name = "triton"

    def __init__(self, device: torch.device) -> None:
        # AMD's chips have numbers from 9 up, but the shared memory of NVIDIA's older ones.
        is_nvidia = device.type == "cuda" and not torch.version.hip
        capability = torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)
        self._chip = Chip(
            overlaps=capability >= (9, 0),
            is_roomy=capability[0] in (9, 10),
            has_fp8=capability >= (8, 9),
        )
        self._options = self._chip.options
        self.mixture: MixtureOps | None = TritonMixtureOps(self._options)

    def normalize(self, x: Tensor, norm: Norm, addend: Tensor | None) -> tuple[Tensor, Tensor]:
        x, width = x.contiguous(), x.shape[-1]
        addend = None if addend is None else addend.contiguous()
        sums, out = x if addend is None else torch.empty_like(x), torch.empty_like(x)
        block = triton.next_power_of_2(width)
        _normalize[(x.numel() // width,)](
            x, addend, norm.weight, sums, out, width, norm.epsilon, norm.offset, block,
            num_warps=min(max(block // 256, 1), 16), **self._options,
        )  # fmt: skip
        return sums, out

    def gate(self, both: Tensor, activation: int) -> Tensor:
        width = both.shape[-1] // 2
        out = both.new_empty((*both.shape[:-1], width))
        grid = (out.numel() // width, triton.cdiv(width, _GATE_BLOCK))
        _gate[grid](both.contiguous(), out, width, activation, _GATE_BLOCK, **self._options)
        return out

    def attend(
        self, qkv: Tensor, rotation: Rotation | None, heads: AttentionSpec, rows: Rows
    ) -> Tensor:
        if heads.latent_dim:
            return gpu_latent.attend(qkv, heads, rows, self._chip)
        return attend(qkv, rotation, heads, rows, self._chip)

    def recur(
        self, wide: Tensor, narrow: Tensor, spec: DeltaSpec, weights: DeltaWeights, rows: Rows
    ) -> Tensor:
        return gpu_delta.recur(wide, narrow, spec, weights, rows, self._chip)

    def rescore(self, logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return gpu_head.rescore(logits, x, weight, bias, self._options)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)
