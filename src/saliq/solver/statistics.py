"""All that the solver needs to know about a group's inputs, summed batch by batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from saliq.core.products import add_product, product
from saliq.core.world import SINGLE_PROCESS, World
from saliq.solver.stacks import mean_or_one

# Only the panels on and below the diagonal of XᵀX are computed.
_PANELS = 6
_NARROWEST_PANEL = 192
_INPUTS_PER_IMAGINED_TOKEN = 16
_SAMPLE, _SAMPLE_OF_A_BATCH = 256, 64


@dataclass(frozen=True)
class Statistics:
    """Means over the tokens of the inputs X `[tokens, in]`."""

    tokens: Tensor  # a scalar
    moments: Tensor  # H = XᵀX / tokens
    magnitudes: Tensor  # mean |X|
    drift: Tensor | None  # XᵀE / tokens `[in, out]`; E is what the outputs lack of the original's
    is_drift_of_inputs: bool = False  # whether E is only the inputs' own drift, through the weight
    emphasis: Tensor | float = 0.0  # what the moments' diagonal owes to weights on tokens
    sample: Tensor | None = None  # some rows of X, of this rank's
    is_diagonal: bool = False  # whether the rest of the moments was left at zero
    inputs: Sequence[Tensor] = ()  # all of X, batch by batch, if it is kept in place of that rest

    @property
    def input_rms(self) -> Tensor:
        """Each input's root mean square."""
        return (self.moments.diagonal(0, -2, -1) - self.emphasis).clamp_(min=0).sqrt_()

    def with_shrinkage(self) -> "Statistics":
        """For a linear that gets few tokens or none. Changes the tensors, and drops the drift.

        A few imagined tokens are added, whose channels are alike and independent. They hardly
        matter to a busy linear. An idle one is rounded so that its weights change the least.
        """
        imagined = -(-len(self.moments) // _INPUTS_PER_IMAGINED_TOKEN)
        tokens = self.tokens + imagined
        share = imagined / tokens
        power = mean_or_one(self.moments.diagonal())
        self.moments.mul_(1 - share).diagonal().add_(share * power)
        self.magnitudes.mul_(1 - share).add_(share * (2 / math.pi * power).sqrt())
        return replace(self, tokens=tokens, drift=None, is_drift_of_inputs=False, emphasis=0.0)

    @classmethod
    def stacked(cls, parts: Sequence["Statistics"]) -> "Statistics":
        drifts = [part.drift for part in parts if part.drift is not None]
        samples = [part.sample for part in parts if part.sample is not None]
        return cls(
            torch.stack([part.tokens for part in parts]),
            torch.stack([part.moments for part in parts]),
            torch.stack([part.magnitudes for part in parts]),
            torch.stack(drifts) if drifts else None,
            parts[0].is_drift_of_inputs,
            sample=torch.stack(samples) if samples else None,
            is_diagonal=parts[0].is_diagonal,
        )


def column_energies(rows: Tensor) -> Tensor:
    """Each in the way that its device is fastest at."""
    return rows.norm(dim=0).square() if rows.is_cuda else rows.square().sum(0)


def sums_input_drift(inputs: int, outputs: int, joins_stream: bool) -> bool:
    """Whether it is cheaper to multiply the drift by the weight once, at the end."""
    return not joins_stream and inputs <= 2 * outputs


class Accumulator:
    def __init__(
        self,
        weight: Tensor,
        dtype: torch.dtype,
        *,
        with_drift: bool = False,
        joins_stream: bool = False,
        with_sample: bool = False,
        is_diagonal: bool = False,
        keeps_inputs: bool = False,
        panels: int = _PANELS,
    ) -> None:
        """`weight` is `[in, out]`. Products are taken in `dtype` and summed in float32.

        One that `keeps_inputs` is diagonal, and for a single process. Few tokens show errors
        sooner than their moments do, but nothing can be solved on them.
        """
        width, outputs = weight.shape
        self._dtype = dtype
        self._tokens = 0
        self._sample: list[Tensor] | None = [] if with_sample else None
        self._inputs: list[Tensor] | None = [] if keeps_inputs else None
        self._moments = weight.new_zeros(width, width, dtype=torch.float32)
        self._magnitudes, self._emphasis = self._moments.new_zeros(2, width)
        self._of_inputs = sums_input_drift(width, outputs, joins_stream)
        self._weight = weight.to(dtype) if with_drift and not self._of_inputs else weight
        columns = width if self._of_inputs else outputs
        self._drift = self._moments.new_zeros(width, columns) if with_drift else None
        panel = max(_NARROWEST_PANEL, -(-width // (panels * 64)) * 64)
        starts = () if is_diagonal or keeps_inputs else range(0, width, panel)
        self._panels = [(start, min(start + panel, width)) for start in starts]

    def emphasize(self, inputs: Tensor, original: Tensor | None, weight: float) -> None:
        """Count tokens that have been added so many more times, though they are no new samples."""
        root, before = weight**0.5, (self._tokens, self._sample)
        self._sample = None
        squares = self._moments.diagonal().clone()
        self.add(inputs * root, None if original is None else original * root, None)
        self._emphasis += self._moments.diagonal() - squares
        self._tokens, self._sample = before

    def add(
        self,
        inputs: Tensor,
        original: Tensor | None,
        stream_drift: Tensor | None,
        weights: Tensor | None = None,
    ) -> None:
        """Count `inputs`, beside those that the `original` model gives the same linears.

        `stream_drift` `[tokens, out]` is a further lack for outputs that join the stream. The
        moments and the drift take each token times its one of `weights` `[tokens, 1]`.
        """
        self._tokens += len(inputs)
        self._magnitudes += inputs.norm(1, dim=0) if inputs.is_cuda else inputs.abs().sum(0)
        if self._sample is not None and len(inputs):
            stride = len(inputs) // _SAMPLE_OF_A_BATCH | 1
            self._sample.append(inputs[stride // 2 :: stride].to(torch.float32, copy=True))
        if self._inputs is not None:
            self._inputs.append(inputs.to(self._dtype, copy=True))
        if not self._panels:
            self._moments.diagonal().add_(column_energies(inputs))
            return
        if weights is None:
            cast = inputs.to(self._dtype)
        else:
            cast = torch.mul(inputs, weights, out=torch.empty_like(inputs, dtype=self._dtype))
            self._emphasis -= self._moments.diagonal() + column_energies(inputs)
        for start, stop in self._panels:
            add_product(self._moments[start:stop, :stop], cast[:, start:stop].T, cast[:, :stop])
        if weights is not None:
            self._emphasis += self._moments.diagonal()
        if self._drift is None or original is None:
            return
        lack = torch.sub(original, inputs, out=torch.empty_like(inputs, dtype=self._dtype))
        if not self._of_inputs:
            lack = product(lack, self._weight)
            if stream_drift is not None:
                lack += stream_drift
        if weights is not None:
            lack *= weights
        add_product(self._drift, cast.T, lack.to(self._dtype))

    def finish(self, world: World = SINGLE_PROCESS, outputs: slice = slice(None)) -> Statistics:
        """Over the tokens of the whole `world`, with the drift of these `outputs` alone."""
        moments, magnitudes, drift = self._moments, self._magnitudes, self._drift
        tokens = moments.new_full((), self._tokens)
        lower = [moments[start:stop, :stop] for start, stop in self._panels]
        sums = [tokens, magnitudes, self._emphasis, *lower]
        world.sum_each(sums if drift is None else [*sums, drift])
        if not lower:
            moments.diagonal().copy_(world.sum(moments.diagonal().clone()))
        count = tokens.clamp(min=1)
        for start, stop in self._panels[1:]:
            moments[:start, start:stop] = moments[start:stop, :start].T
        if drift is not None:
            drift.div_(count)
            if self._of_inputs:
                drift = _times(drift, self._weight[:, outputs])
            else:
                drift = drift[:, outputs].contiguous()
        (moments if lower else moments.diagonal()).div_(count)
        magnitudes.div_(count)
        emphasis, sample, kept = self._emphasis / count, self._even_sample(), self._inputs or ()
        return Statistics(
            tokens, moments, magnitudes, drift, self._of_inputs, emphasis, sample, not lower, kept
        )

    def _even_sample(self) -> Tensor | None:
        """Always so many rows, so that those of experts can be stacked."""
        if self._sample is None:
            return None
        rows = torch.cat(self._sample or [torch.zeros_like(self._moments[:1])])
        return rows[torch.arange(_SAMPLE, device=rows.device) * len(rows) // _SAMPLE]


def _times(square: Tensor, weight: Tensor) -> Tensor:
    """In float32, without a float32 copy of the whole `weight`."""
    result = square.new_empty(weight.shape)
    for columns, part in zip(*(t.split(len(square), 1) for t in (result, weight)), strict=True):
        if columns.is_cuda:
            torch.mm(square, part.float(), out=columns)
        else:
            columns.copy_(product(square, part.float()))
    return result
