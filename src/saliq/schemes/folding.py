"""Dividing a producer's output by a scale, in the weights that will be stored."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from saliq.core.scale_groups import Producer, Reader
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight

_HALF = torch.finfo(torch.float16)
_HEADROOM = _HALF.max / 2


def row_scales(rows: Tensor, scale: Tensor, row_count: int) -> Tensor:
    """`scale` by the producer's rows. Rows that feed something else get 1."""
    ones = scale.new_ones(*scale.shape[:-1], row_count)
    return ones.index_copy_(-1, rows.to(scale.device), scale)


def _offset(producer: Producer) -> float:
    return 1.0 if producer.kind == "offset gain" else 0.0


def fold_bias(
    producer: Producer, tensors: Mapping[str, Tensor], scale: Tensor
) -> dict[str, Tensor]:
    name = f"{producer.name}.bias"
    if name not in tensors:
        return {}
    bias = tensors[name]
    return {name: (bias.float() / row_scales(producer.rows, scale, len(bias))).to(bias.dtype)}


def fold_gain(
    producer: Producer, tensors: Mapping[str, Tensor], scale: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """A norm's new tensors, and the scale that they realize once rounded to their own type.

    Giving the consumers that scale, rather than the one asked for, makes the fold exact.
    """
    name, offset = f"{producer.name}.weight", _offset(producer)
    gain = tensors[name].float() + offset
    wanted = row_scales(producer.rows, scale, len(gain))
    stored = (gain / wanted - offset).to(tensors[name].dtype)
    realized = gain / (stored.float() + offset)
    usable = realized.isfinite() & (realized > 0)  # Not so where a gain is, or rounds to, zero.
    realized = torch.where(usable, realized, 1.0)[producer.rows]
    folded = {name: torch.where(usable, stored, tensors[name])}
    return folded | fold_bias(producer, tensors, realized), realized


def fold_readers(
    readers: Iterable[Reader], tensors: Mapping[str, Tensor], scale: Tensor
) -> dict[str, Tensor]:
    folded = {}
    for reader in readers:
        weight = tensors[reader.parameter]
        along_inputs = scale if reader.input_axis else scale[:, None]
        folded[reader.parameter] = (weight.float() * along_inputs).to(weight.dtype)
    return folded


def fold_steps(
    producer: Producer, weight: QuantizedWeight, scale: Tensor, scheme: Scheme
) -> QuantizedWeight:
    return scheme.fold(weight, row_scales(producer.rows, scale, weight.out_features))


def exact_scale(
    producer: Producer, weight: QuantizedWeight, scale: Tensor, scheme: Scheme
) -> Tensor:
    """The nearby scale that a quantized producer takes up without rounding."""
    divisors = row_scales(producer.rows, scale, weight.out_features)
    return scheme.exact_divisors(weight, divisors)[..., producer.rows]


def smallest_scale(
    producer: Producer, tensors: Mapping[str, Tensor], peaks: Tensor | None
) -> Tensor:
    """For each input, the least scale under which the producer still fits float16. At most 1.

    `peaks` are those of a producer that is quantized.
    """
    if peaks is None:
        peaks = (tensors[f"{producer.name}.weight"].float() + _offset(producer)).abs()
    if (bias := tensors.get(f"{producer.name}.bias")) is not None:
        peaks = torch.maximum(peaks, bias.float().abs())
    return (peaks / _HEADROOM).clamp_(max=1)[..., producer.rows]


def largest_scale(consumers: Tensor, scheme: Scheme | None = None) -> Tensor:
    """For each input of a weight `[in, out]`, the most that keeps it in range. At least 1."""
    room = min(_HEADROOM, scheme.largest_level * scheme.step_type.most) if scheme else _HEADROOM
    peaks = torch.linalg.vector_norm(consumers, torch.inf, dim=-1).float()
    return (room / peaks).clamp_(min=1)
