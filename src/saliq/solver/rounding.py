"""Choosing codes and steps for a weight whose channel scales are settled."""

from collections.abc import Iterator

import torch
from torch import Tensor

from saliq.core.products import add_product, product
from saliq.schemes.base import Grid, Scheme
from saliq.schemes.weight import QuantizedWeight
from saliq.solver import grid as grids
from saliq.solver import stacks
from saliq.solver.hessian import Hessian
from saliq.solver.loops import loops_for

_PANEL = 128


def _group_blocks(moments: Tensor, width: int) -> Tensor:
    """The moments within each group, `[groups, width, width]`."""
    by_group = moments.unflatten(-1, (-1, width)).unflatten(-3, (-1, width))
    return by_group.diagonal(0, -4, -2).movedim(-1, -3)


def group_errors(
    weight: Tensor, moments: Tensor, scale: Tensor, candidates: Grid, scheme: Scheme
) -> Tensor:
    """Each group's own squared output error on each of `candidates`, `[candidates, groups, out]`.

    `weight` has been multiplied by `scale`; `moments` are those of the unscaled inputs.
    """
    width = scheme.group_width(scale.shape[-1])
    by_group = scale.unflatten(-1, (-1, width))
    blocks = _group_blocks(moments, width) / by_group[..., None, :] / by_group[..., None]
    blocks = blocks.contiguous()

    def errors(grid: Grid) -> Tensor:
        miss = grids.residual(weight, grid, scheme).unflatten(-2, (-1, width))
        return (blocks @ miss).mul_(miss).sum(-2)

    return torch.stack([errors(Grid(*grid)) for grid in zip(*candidates, strict=True)])


def round_clipped(
    weight: Tensor, moments: Tensor, scale: Tensor, scheme: Scheme
) -> QuantizedWeight:
    """AWQ's clipping: nearest rounding, on the range that is best for each group's own output."""
    candidates = grids.candidates(weight, scheme)
    best = candidates.best(group_errors(weight, moments, scale, candidates, scheme))
    return grids.round_to_nearest(weight, scheme.settled(best), scheme)


def _sweep(
    targets: Tensor,
    anchors: Tensor,
    coupling: Tensor,
    grid: Grid,
    groups: Tensor,
    codes: Tensor,
    scheme: Scheme,
) -> None:
    """`loops.sweep` for any number of inputs. Halving turns most of it into matrix products."""
    loops, inputs = loops_for(targets.device, scheme.has_fused_loops), groups.shape[-1]
    if inputs <= loops.SWEEP_WIDTH:
        loops.sweep(targets, anchors, coupling, *grid, groups, codes, scheme)
        return
    half = max(1, inputs // (2 * loops.SWEEP_WIDTH)) * loops.SWEEP_WIDTH
    for part in (slice(None, half), slice(half, None)):
        rows = targets[..., part, :]
        if part.start:
            add_product(rows, coupling[..., part, :half], targets[..., :half, :])
        own_anchors, own_codes = anchors[..., part, :], codes[..., part, :]
        within = coupling[..., part, part]
        _sweep(rows, own_anchors, within, grid, groups[..., part], own_codes, scheme)


def _pulls(moments: Tensor, errors: Tensor, width: int, scheme: Scheme) -> Iterator[Tensor]:
    """For each group in turn, its rows of `moments` times the `errors` as they then are."""
    if scheme.is_plain or width >= _PANEL or _PANEL % width:
        yield from (product(rows, errors) for rows in moments.split(width, -2))
        return
    # Narrow groups share one reading of all the errors, which takes longer than their products.
    for start in range(0, errors.shape[-2], _PANEL):
        panel = slice(start, start + _PANEL)
        within, own = moments[..., panel, panel], errors[..., panel, :]
        outside = product(moments[..., panel, :], errors) - within @ own
        for rows, rest in zip(within.split(width, -2), outside.split(width, -2), strict=True):
            yield (rows @ own).add_(rest)


def _refine(moments: Tensor, errors: Tensor, codes: Tensor, grid: Grid, scheme: Scheme) -> None:
    """Group by group, in place: refit the steps by least squares, then move codes one at a time.

    Neither can raise the error. `errors` is the weight less its rounded value, and is kept so.
    """
    loops = loops_for(errors.device, scheme.has_fused_loops)
    width = scheme.group_width(errors.shape[-2])
    if loops.can_refine(width, errors.shape[-2]):
        loops.refine(moments, errors, codes, grid, scheme)
        return
    blocks = _group_blocks(moments, width).contiguous()
    diagonals = stacks.diagonal(blocks).contiguous()
    levels = scheme.levels(codes.unflatten(-2, (-1, width)), grid.zeros[..., None, :])
    group_of = torch.arange(errors.shape[-2], device=errors.device) // width
    for moves, error, code, groups, step, diagonal, level, response, coupling in zip(
        _pulls(moments, errors, width, scheme),
        *(tensor.split(width, -2) for tensor in (errors, codes)),
        group_of.expand(errors.shape[:-1]).split(width, -1),
        *(tensor.unbind(-2) for tensor in (grid.steps, diagonals)),
        *(t.unbind(-3) for t in (levels, blocks @ levels, blocks / diagonals[..., None])),
        strict=True,
    ):
        loops.refit(moves, level, response, diagonal, step, error, scheme)
        _sweep(moves, level, coupling, grid, groups, code, scheme)
        error += moves


def round_with_feedback(
    weight: Tensor, hessian: Hessian, scheme: Scheme, sweeps: int = 2
) -> QuantizedWeight:
    """Each input makes up for the errors of those before it (GPTQ: Frantar et al., 2023).

    This is that method's LDL form (QuIP: Chee et al., 2023). The grid is fixed beforehand, so the
    order of rounding leaves no trace in the file.
    """
    grid = grids.least_weighted_error(weight, hessian.pivots, scheme)
    order = hessian.order
    anchors = stacks.take_rows(weight, order)
    errors = anchors.clone()
    codes = torch.empty_like(anchors, dtype=torch.uint8)
    groups = order // scheme.group_width(weight.shape[-2])
    _sweep(errors, anchors, hessian.coupling, grid, groups, codes, scheme)
    del anchors
    natural = order.argsort()
    errors, codes = stacks.take_rows(errors, natural), stacks.take_rows(codes, natural)

    for _ in range(sweeps):
        _refine(hessian.moments, errors, codes, grid, scheme)
    return scheme.as_weight(codes, grid)
