"""Finding a scheme's grid for a weight, and rounding to its nearest point."""

from torch import Tensor

from saliq.schemes.base import Grid, Scheme
from saliq.schemes.weight import QuantizedWeight
from saliq.solver.loops import loops_for


def group_extremes(
    weight: Tensor, scheme: Scheme, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's minimum and maximum; under each of `scales` `[candidates, in]`, if given."""
    *stack, inputs, outputs = weight.shape
    # Groups are independent of each other, so to the loops a stack is one tall matrix.
    tall = weight.flatten(0, -2)
    tried = tall.new_ones(1, len(tall)) if scales is None else scales.flatten(1)
    low, high = loops_for(weight.device).extremes(tall, tried, scheme.group_width(inputs))
    shape = (*(() if scales is None else (len(scales),)), *stack, -1, outputs)
    return low.view(shape), high.view(shape)


def full_range(weight: Tensor, scheme: Scheme) -> Grid:
    """Plain rounding's grid."""
    return scheme.settled(scheme.spanning(*group_extremes(weight, scheme)))


def candidates(weight: Tensor, scheme: Scheme) -> Grid:
    return scheme.candidates(*group_extremes(weight, scheme))


def residual(weight: Tensor, grid: Grid, scheme: Scheme) -> Tensor:
    loops = loops_for(weight.device, scheme.has_fused_loops)
    tall, steps, zeros = (tensor.flatten(0, -2) for tensor in (weight, *grid))
    return loops.residual(tall, steps, zeros, scheme).view(weight.shape)


def _best(weight: Tensor, importance: Tensor, tried: Grid, scheme: Scheme) -> Grid:
    steps, zeros = (tensor.flatten(1, -2) for tensor in tried)
    errors = loops_for(weight.device, scheme.has_fused_loops).weighted_errors(
        weight.flatten(0, -2), importance.flatten(), steps, zeros, scheme
    )
    return tried.best(errors.view(tried.steps.shape))


def least_weighted_error(weight: Tensor, importance: Tensor, scheme: Scheme) -> Grid:
    """Each group's best candidate, where an input's squared error costs its `importance`."""
    grid = scheme.settled(_best(weight, importance, candidates(weight, scheme), scheme))
    nearby = scheme.nearby(grid)
    return grid if nearby is None else _best(weight, importance, nearby, scheme)


def round_to_nearest(weight: Tensor, grid: Grid, scheme: Scheme) -> QuantizedWeight:
    grouped = weight.unflatten(-2, (grid.steps.shape[-2], -1))
    codes = scheme.nearest(grouped / grid.steps[..., None, :], grid.zeros[..., None, :])
    return scheme.as_weight(codes.flatten(-3, -2), grid)
