"""Cholesky factoring and solving, in place and in panels.

Nearly all the work is then plain matrix products, which run twice as fast as LAPACK's routines on
a CPU, and on a GPU's matrix units.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from saliq.core.errors import ModelError
from saliq.core.products import add_product
from saliq.solver.replay import Job, finished

_ATTEMPTS = 8


def _panels(matrix: Tensor) -> list[slice]:
    width = 1024 if matrix.is_cuda and matrix.ndim == 2 else 192
    return [slice(start, start + width) for start in range(0, matrix.shape[-1], width)]


def _inverse(lower: Tensor) -> Tensor:
    identity = torch.eye(lower.shape[-1], device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def _factor_in_place(matrix: Tensor, keeps_inverses: bool = False) -> Tensor:
    """Returns whether it failed. A GPU can leave the diagonal's corners as their inverses."""
    failures = []
    for panel in _panels(matrix):
        done, below = slice(panel.start), slice(panel.stop, None)
        rest = matrix[..., panel.start :, :]
        add_product(rest[..., panel], rest[..., done], matrix[..., panel, done].mT, -1)
        corner, failure = torch.linalg.cholesky_ex(matrix[..., panel, panel])
        matrix[..., panel, panel] = corner
        under = matrix[..., below, panel]
        if not matrix.is_cuda:
            under.copy_(torch.linalg.solve_triangular(corner.mT, under, upper=True, left=False))
        elif under.numel() or keeps_inverses:
            under.copy_(under @ (inverse := _inverse(corner)).mT)
            if keeps_inverses:
                matrix[..., panel, panel] = inverse
        failures.append(failure)
    return torch.stack(failures).any()


def _eliminate_in_place(panels: Sequence[slice], matrices: Tensor) -> Tensor:
    """Above the diagonal wait the rows of later panels, as they were before their division."""
    failures = []
    for panel in reversed(panels):
        later, rows = slice(panel.stop, None), matrices[:, panel, : panel.stop]
        add_product(rows, matrices[:, panel, later], matrices[:, later, : panel.stop], -1)
        corner, failure = torch.linalg.cholesky_ex(rows[..., panel])
        failures.append(failure)
        if panel.start:
            earlier, inverse = rows[..., : panel.start], _inverse(corner)
            matrices[:, : panel.start, panel] = earlier.mT
            earlier.copy_(inverse.mT @ inverse @ earlier)
    return torch.stack(failures).any()


def _first_definite(
    make: Callable[[float], Tensor], in_place: Callable[[Tensor], Tensor]
) -> Job[Tensor]:
    for attempt in range(_ATTEMPTS):
        has_failed = in_place(matrix := make(1.25**attempt))
        yield
        if not has_failed:
            return matrix
        del matrix
    raise ModelError("A layer's inputs are too large or too uneven to solve for in float32.")


def factoring(make: Callable[[float], Tensor]) -> Job[Tensor]:
    """The lower factor of `make(1)`. Entries far above the diagonal are left as they were.

    Should rounding have left that indefinite, `make` is asked for a diagonal so many times larger.
    """
    return _first_definite(make, _factor_in_place)


def block_factor(make: Callable[[float], Tensor], panels: Sequence[slice]) -> Tensor:
    """`L` of a stack `Lᵀ D L`, where `D` has a block for each of `panels`. `make` is as above.

    Only entries to the left of those blocks are meant: `L` has identities in their place.
    """
    filled = [panel for panel in panels if panel.start < panel.stop]
    return finished(_first_definite(make, functools.partial(_eliminate_in_place, filled)))


def solving_in_place(make: Callable[[float], Tensor], values: Tensor) -> Job[Tensor]:
    """Replace `values` by `make(1)⁻¹ values`. `make` is as above."""
    # A GPU multiplies many times as fast as it substitutes.
    in_place = functools.partial(_factor_in_place, keeps_inverses=True)
    lower = yield from _first_definite(make, in_place)
    solve, panels = torch.linalg.solve_triangular, _panels(lower)
    corners = [lower[..., panel, panel] for panel in panels]
    for panel, corner in zip(panels, corners, strict=True):
        done, part = slice(panel.start), values[..., panel, :]
        add_product(part, lower[..., panel, done], values[..., done, :], -1)
        part.copy_(corner @ part if lower.is_cuda else solve(corner, part, upper=False))
    for panel, corner in zip(panels[::-1], corners[::-1], strict=True):
        done, part = slice(panel.stop, None), values[..., panel, :]
        add_product(part, lower[..., done, panel].mT, values[..., done, :], -1)
        part.copy_(corner.mT @ part if lower.is_cuda else solve(corner.mT, part, upper=True))
    return values
