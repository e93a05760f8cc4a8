"""Layers whose groups are not runs of inputs (act-order): an index gives each input's group."""

from dataclasses import replace

import torch
from torch import Tensor

from saliq.schemes.weight import QuantizedWeight


def in_runs(inputs: int, groups: int, device: torch.device) -> Tensor:
    """The index of a layer that is not reordered."""
    return torch.arange(inputs, dtype=torch.int32, device=device) // (inputs // groups)


def is_in_runs(index: Tensor, groups: int) -> bool:
    return bool((index == in_runs(len(index), groups, index.device)).all())


def sorted_by_group(weight: QuantizedWeight, index: Tensor | None) -> QuantizedWeight:
    """`weight` has its codes in the inputs' own order, as files hold them."""
    if index is None or is_in_runs(index, groups := weight.steps.shape[-1]):
        return weight
    ordered, order = index.sort(stable=True)
    if not is_in_runs(ordered, groups):
        raise ValueError(
            f"its group index does not give {groups} groups equal shares of the inputs"
        )
    return replace(weight, codes=weight.codes[:, order], order=order)


def as_stored(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """The codes in the inputs' own order, and the index."""
    index = in_runs(weight.in_features, weight.steps.shape[-1], weight.codes.device)
    if weight.order is None:
        return weight.codes, index
    places = weight.order.to(index.device).argsort()
    return weight.codes[:, places], index[places]
