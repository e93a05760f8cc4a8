"""The inner loops in plain PyTorch, for any scheme. All float tensors are float32.

`refit` and `sweep` also take stacks, with one more axis in front of every tensor.
"""

import torch
from torch import Tensor

from saliq.schemes.base import Scheme
from saliq.solver import stacks

NAME = "pytorch"
SWEEP_WIDTH = 32


def can_refine(width: int, inputs: int) -> bool:
    """Whether the module's `refine` takes such groups. That fuses `refit` and `sweep`."""
    return False


def extremes(weight: Tensor, scales: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each group's minimum and maximum `[candidates, groups, out]`, widened to include zero.

    A candidate is a row of `scales` `[candidates, in]`, by which the inputs are multiplied.
    """
    lows, highs = [], []
    for scale in scales:
        grouped = (weight * scale[:, None]).unflatten(0, (-1, width))
        lows.append(grouped.amin(1))
        highs.append(grouped.amax(1))
    return torch.stack(lows).clamp_(max=0), torch.stack(highs).clamp_(min=0)


def residual(weight: Tensor, steps: Tensor, zeros: Tensor, scheme: Scheme) -> Tensor:
    """`weight` less its nearest value on the grid `[groups, out]`."""
    grouped = weight.unflatten(0, (len(steps), -1))
    steps, zeros = steps[:, None], zeros[:, None]
    levels = scheme.levels(scheme.nearest(grouped / steps, zeros), zeros)
    return (grouped - levels.mul_(steps)).flatten(0, 1)


def weighted_errors(
    weight: Tensor, importance: Tensor, steps: Tensor, zeros: Tensor, scheme: Scheme
) -> Tensor:
    """Each group's sum of `importance` `[in]` times squared residual.

    The grids and the result are `[candidates, groups, out]`.
    """
    errors = torch.empty_like(steps)
    for error, step, zero in zip(errors, steps, zeros, strict=True):
        squares = residual(weight, step, zero, scheme).square_().mul_(importance[:, None])
        torch.sum(squares.unflatten(0, (len(step), -1)), 1, out=error)
    return errors


def refit(
    pulls: Tensor,
    levels: Tensor,
    responses: Tensor,
    diagonal: Tensor,
    step: Tensor,
    errors: Tensor,
    scheme: Scheme,
) -> None:
    """Fit one group's `step` `[out]` by least squares, and ready the group for a `sweep`.

    `pulls` are the moments times all errors, and `responses` the group's own moments times its
    `levels`. Updates `step` and `errors`; turns `pulls` into targets and `levels` into anchors.
    """
    best = (levels * pulls).sum(-2) / (levels * responses).sum(-2).clamp_(min=1e-30)
    refitted = scheme.storable(step + best) if scheme.refits_steps else step
    change = (refitted - step)[..., None, :]
    step.copy_(refitted)
    errors.addcmul_(levels, change, value=-1)
    pulls.addcmul_(responses, change, value=-1).div_(diagonal[..., None])
    pulls.add_(levels.mul_(step[..., None, :]))


def sweep(
    targets: Tensor,
    anchors: Tensor,
    coupling: Tensor,
    steps: Tensor,
    zeros: Tensor,
    groups: Tensor,
    codes: Tensor,
    scheme: Scheme,
) -> None:
    """Round up to `SWEEP_WIDTH` inputs in order, each moved by the misses of those before it.

    Input `k` rounds `targets[k] + coupling[k, :k] @ misses[:k]` on the grid of `groups[k]`, and
    its miss is `anchors[k]` less the result. Fills `codes`, and leaves the misses in `targets`.
    """
    grid = (stacks.take_rows(part, groups).unbind(-2) for part in (steps, zeros))
    for k, (step, zero) in enumerate(zip(*grid, strict=True)):
        moved = (coupling[..., k, None, :k] @ targets[..., :k, :])[..., 0, :]
        codes[..., k, :] = scheme.nearest((targets[..., k, :] + moved) / step, zero)
        levels = scheme.levels(codes[..., k, :], zero)
        targets[..., k, :] = torch.addcmul(anchors[..., k, :], levels, step, value=-1)
