"""The Hessian: what a rounding error costs, given the inputs' moments."""

from typing import Self

import torch
from torch import Tensor

from saliq.solver import cholesky, stacks
from saliq.solver.replay import Job, finished
from saliq.solver.statistics import Statistics

# Of each input's own diagonal, which shrinks the correlations. With less, feedback overfits.
_DAMPING = 0.2
# Of the mean diagonal, for inputs that the calibration text leaves quiet.
_MEAN_DAMPING = 0.03


def damped_diagonal(statistics: Statistics) -> Tensor:
    """The `pivots` of inputs that are uncorrelated."""
    diagonal = stacks.diagonal(statistics.moments)
    return diagonal + (_MEAN_DAMPING * stacks.mean_or_one(diagonal) + _DAMPING * diagonal)


class Hessian:
    """The damped moments, and their factorization for rounding the loudest input first.

    Rounding input `order[j]` pays `pivots[order[j]]` for each unit of squared miss, provided that
    it first takes up `coupling[j, :j]` times the errors of those before it.

    The moments can be the largest tensor of a run, so they are changed in place. Leaving the
    `with` block puts them back.
    """

    def __init__(self, statistics: Statistics) -> None:
        finished(self._factor(statistics))

    @classmethod
    def factoring(cls, statistics: Statistics) -> Job[Self]:
        hessian = cls.__new__(cls)
        yield from hessian._factor(statistics)
        return hessian

    def _factor(self, statistics: Statistics) -> Job[None]:
        self.moments = statistics.moments
        diagonal = stacks.diagonal(self.moments)
        self._undamped = diagonal.clone()
        self._scale: Tensor | None = None
        diagonal.copy_(damped_diagonal(statistics))
        # Factoring in the opposite order gives the feedback directly, with no inverse.
        rising = diagonal.argsort(stable=True)

        def reordered(boost: float) -> Tensor:
            matrix = stacks.take_rows_and_columns(self.moments, rising)
            stacks.diagonal(matrix).mul_(boost)
            return matrix

        coupling = stacks.reverse_in_place((yield from cholesky.factoring(reordered))).mT
        roots = stacks.diagonal(coupling).clone()
        self.order = rising.flip(-1)
        self.pivots = torch.empty_like(roots).scatter_(-1, self.order, roots.square())
        self.coupling = coupling.div_(roots[..., None])

    def rescale(self, scale: Tensor) -> None:
        """Describe the inputs divided by `scale` instead. The one factorization still serves."""
        self._scale = scale
        ordered = scale.gather(-1, self.order)
        self.moments.div_(scale[..., None, :]).div_(scale[..., None])
        self.coupling.div_(ordered[..., None, :]).mul_(ordered[..., None])
        self.pivots.div_(scale.square())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._scale is not None:
            self.moments.mul_(self._scale[..., None, :]).mul_(self._scale[..., None])
        stacks.diagonal(self.moments).copy_(self._undamped)
