"""What an error costs in the two tables that have a row for each token: embeddings and head.

In both, a row's error `e` adds `eᵀ M e / 2` to the KL, times its token's share of the text. For
the head, `M` has the inputs weighted by the gradient at the logits, and for the embeddings it has
the gradient itself. A table that is both has their sum.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from saliq.core.products import add_product
from saliq.hf.skeleton import vocabulary_tables
from saliq.quantization.blocks.batching import gradient_rows
from saliq.quantization.plan.layers import Head
from saliq.quantization.run import Run
from saliq.solver.solve import solve
from saliq.solver.statistics import Statistics

AT_HEAD, AT_EMBEDDINGS = "head", "embeddings"
_SAMPLED_TOKENS = 256


class TableMoments:
    """Sums over this rank's tokens."""

    def __init__(self, run: Run) -> None:
        self._run = run
        width = run.source.config.get_text_config().hidden_size
        self._sums = torch.zeros(width, width, device=run.device)
        self._tokens = torch.zeros((), device=run.device)

    def _add(self, rows: Tensor) -> None:
        rows = rows.detach().flatten(0, -2).float().nan_to_num(0, 0, 0)
        add_product(self._sums, rows.T, rows)
        self._tokens += len(rows)

    @contextlib.contextmanager
    def watching_head(self) -> Iterator[None]:
        def tap(_: Any, inputs: tuple[Tensor], outputs: Tensor) -> None:
            if outputs.requires_grad:
                outputs.register_hook(lambda g: self._add(inputs[0] * g.norm(dim=-1, keepdim=True)))

        head = vocabulary_tables(self._run.source.model)[1]
        with head.register_forward_hook(tap) if head else contextlib.nullcontext():
            yield

    def add_gradient(self, gradient: Tensor, hidden: Tensor) -> None:
        """At the first block's input, and as if that had a mean square of 1."""
        self._add(gradient * hidden.square().mean((-2, -1), keepdim=True).sqrt())

    def finish(self) -> Tensor:
        """The mean over all ranks' tokens."""
        self._run.world.sum_each([self._sums, self._tokens])
        return self._sums / self._tokens.clamp(min=1)


def _typical_rows(run: Run, table: Head) -> Tensor:
    """Those of some of the calibration's tokens, `[width, tokens]`."""
    tokens = [token for row in gradient_rows(run, run.plan.fisher_rows) for token in row]
    name = run.plan.parameter(table.name)
    rows = run.source.read([name])[name][tokens[:: len(tokens) // _SAMPLED_TOKENS + 1]]
    return rows.to(run.device).float().T.contiguous()


def table_statistics(run: Run, table: Head, found: Mapping[str, Tensor]) -> Statistics:
    """From what the Fisher pass `found`. With nothing, every error costs the same."""
    moments = torch.zeros(table.shape[1], table.shape[1], device=run.device)
    is_read, is_head = table == run.plan.embeddings, table == run.plan.head or table.is_tied
    if is_head and AT_HEAD in found:
        moments += found[AT_HEAD].to(moments)
    if is_read and AT_EMBEDDINGS in found:
        power = _typical_rows(run, table).square().mean().clamp_(min=1e-30)
        moments += found[AT_EMBEDDINGS].to(moments) / power
    if not (moments.isfinite().all() and moments.any()):
        moments = torch.eye(len(moments), device=run.device)
    return Statistics(moments.new_ones(()), moments, moments.diagonal().sqrt(), None)


def table_sensitivity(run: Run, table: Head, found: Mapping[str, Tensor]) -> float:
    """The KL that it adds for each token, in the plan's `measured_scheme`."""
    rows, statistics = _typical_rows(run, table), table_statistics(run, table, found)
    effort = run.plan.effort.for_measuring()
    solution = solve(rows, statistics, run.plan.measured_scheme, effort, None)
    miss = rows - solution.quantized.dequantize().T
    return float((statistics.moments @ miss).mul_(miss).sum(0).mean() / 2)
