"""Aiming at the original model's outputs, rather than at its weights.

Earlier layers are quantized already, so a layer's inputs have drifted. A ridge regression moves
the weight to make up what it can, in the spirit of GPTAQ (Li et al., 2025).
"""

from torch import Tensor

from saliq.solver import cholesky, stacks
from saliq.solver.replay import Job
from saliq.solver.statistics import Statistics

# The ridge follows the regression's sampling noise. Inputs explain their own drift far better
# than they do that of the residual stream.
_RIDGE, _RIDGE_OF_INPUTS = 1.6, 0.5
_LEAST_RIDGE = 0.05
_MOST_DRIFT = 3


def without_outliers(drift: Tensor) -> Tensor:
    """`[tokens, width]`, with no token's longer than a few times the median.

    T5 makes a few tokens of each row a hundred times as large as the rest, and rounding changes
    which. Their drift would outweigh that of all the others.
    """
    lengths = drift.norm(dim=1, keepdim=True)
    longest = _MOST_DRIFT * lengths.median()
    return drift * (longest / lengths).where(lengths > longest, 1.0)


def correcting(weight: Tensor, statistics: Statistics) -> Job[Tensor]:
    """The result takes the place of the statistics' drift.

    Once this returns, the moments' diagonal may change: the job does not read it.
    """
    drift = statistics.drift
    assert drift is not None
    inputs = weight.shape[-2]
    scarcity = inputs / statistics.tokens[..., None]
    factor = _RIDGE_OF_INPUTS if statistics.is_drift_of_inputs else _RIDGE
    ridge = (factor * scarcity.sqrt() + _RIDGE * scarcity).clamp_(min=_LEAST_RIDGE)
    diagonal = stacks.diagonal(statistics.moments)
    # Without a floor, a nearly dead input would explain noise with an enormous weight.
    floor = diagonal.sort().values[..., inputs // 2, None] + 1e-6 * stacks.mean_or_one(diagonal)

    raised = diagonal + ridge * (diagonal + floor)

    def system(boost: float) -> Tensor:
        matrix = statistics.moments.clone()
        stacks.diagonal(matrix).copy_(raised * boost)
        return matrix

    def job() -> Job[Tensor]:
        return (yield from cholesky.solving_in_place(system, drift)).add_(weight)

    return job()
