"""Indexing that is the same for one matrix and for a stack of them."""

import torch
from torch import Tensor

# Moving a large matrix piece by piece needs only this fraction of it as scratch.
_PIECES = 16
_LEAST_PIECE = 1 << 20


def dense_floats(matrices: Tensor) -> Tensor:
    return matrices.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def joined(weights: list[Tensor]) -> Tensor:
    """With the outputs of all. One alone is not copied."""
    return weights[0] if len(weights) == 1 else torch.cat(weights, -1)


def diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)


def mean_or_one(values: Tensor) -> Tensor:
    """A typical size, even for a layer whose inputs are all dead."""
    mean = values.mean(-1, keepdim=True)
    return torch.where(mean > 1e-30, mean, 1.0)


def _each(order: Tensor) -> tuple[Tensor, ...]:
    return (torch.arange(len(order), device=order.device)[:, None],) if order.ndim == 2 else ()


def take_rows(matrices: Tensor, order: Tensor) -> Tensor:
    return matrices[*_each(order), order]


def _pieces(length: int, values: int) -> list[slice]:
    """Of an axis of this `length`, in a tensor of so many `values`."""
    step = max(1, -(-length // min(_PIECES, max(1, values // _LEAST_PIECE))))
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def take_rows_and_columns(matrices: Tensor, order: Tensor) -> Tensor:
    # Indexing both axes at once would, on a GPU, spell out two int64 indexes of the full size.
    result = torch.empty_like(matrices)
    for piece in _pieces(order.shape[-1], matrices.numel()):
        rows = take_rows(matrices, order[..., piece])
        result[..., piece, :] = rows.gather(-1, order[..., None, :].expand_as(rows))
    return result


def reverse_in_place(matrices: Tensor) -> Tensor:
    """Both the rows and the columns."""
    flat = matrices.view(*matrices.shape[:-2], -1)
    count = flat.shape[-1]
    for piece in _pieces(count // 2, matrices.numel()):
        front, back = flat[..., piece], flat[..., count - piece.stop : count - piece.start]
        front[...], back[...] = back.flip(-1), front.flip(-1)
    return matrices


def least(candidates: Tensor, costs: Tensor) -> Tensor:
    """Of the vectors `candidates` `[count, in]`, the one whose entry in `costs` is least."""
    return candidates.take_along_dim(costs.argmin(0, keepdim=True)[..., None], 0)[0]


def layer_stride(matrices: Tensor) -> int:
    """How far apart a stack's matrices are in memory. Each must be dense and row by row."""
    assert matrices.stride(-1) == 1 and matrices.stride(-2) == matrices.shape[-1]
    return matrices.stride(0) if matrices.ndim == 3 else 0
