"""Two streams of hidden states, the original model's and the quantized model's, batch by batch."""

import copy
from collections.abc import Callable, Container, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from saliq.hf.paused_forward import Entering, Leaving, Multiplying, PausedForward, first_tensor
from saliq.solver import loud_tokens

ORIGINAL, QUANTIZED = "original", "quantized"


class Batch:
    """Rows that `run` puts through the model. `kind` is set for held-out rows."""

    def __init__(
        self, run: Callable[[], Any], mask: Tensor, kind: str | None, paired: bool
    ) -> None:
        """`mask` is true for each position that is not padding."""
        self.kind = kind
        self.index = 0  # among the batches of all ranks
        self.gradient_row: int | None = None  # Such a row only shows which errors matter.
        roles = (ORIGINAL, QUANTIZED) if paired else (ORIGINAL,)
        self.forwards = [PausedForward(run, role) for role in roles]
        # The original's residual stream less the quantized one's, kept current within a block.
        self.drift: Tensor | None = None
        # Of the original's stream as it entered the block, whenever there is a drift.
        self.sketch: Tensor | None = None
        self.positions = mask.numel()
        self.row_length = mask.shape[-1]
        self._real = None if mask.all() else mask.flatten().nonzero()[:, 0]

    @property
    def is_calibrated_on(self) -> bool:
        return self.kind is None and self.gradient_row is None

    def clone(self) -> "Batch":
        """A copy that can go into the next block while this batch stays before it."""
        other = copy.copy(self)
        other.forwards = [paused.clone() for paused in self.forwards]
        return other

    def resume(self) -> None:
        for paused in self.forwards:
            paused.resume()

    def close(self) -> None:
        self.drift = self.sketch = None
        for paused in self.forwards:
            paused.close()

    def arguments(self) -> list[Any]:
        """Of the block before which the forwards stand, if they do."""
        stops = (paused.stop for paused in self.forwards)
        return [(stop.args, stop.kwargs) for stop in stops if isinstance(stop, Entering)]

    def outputs(self) -> list[Any]:
        """Of the block that the forwards are leaving."""
        return [cast(Leaving, paused.stop).output for paused in self.forwards]

    def tokens(self, tensor: Tensor) -> Tensor:
        """`tensor` as `[tokens, width]`, without the padding."""
        flat = tensor.reshape(-1, tensor.shape[-1])
        if self._real is None or len(flat) % self.positions:
            return flat
        return flat.view(self.positions, -1)[self._real].view(-1, tensor.shape[-1])

    def first_tokens(self, tensor: Tensor) -> Tensor:
        """Of each row, as `[rows, width]`. None, if `tensor` does not go row by row."""
        flat = tensor.reshape(-1, tensor.shape[-1])
        is_by_row = len(flat) == self.positions and tensor.shape[-2] in (self.row_length, len(flat))
        return flat[:: self.row_length] if is_by_row else flat[:0]

    def token_weights(self, added: Tensor) -> Tensor | None:
        """`[tokens, 1]`, for a linear that adds what has this sketch to the stream."""
        if self.sketch is None or len(self.sketch) != self.positions:
            return None
        sizes = torch.linalg.vector_norm(self.tokens(self.sketch) + added, dim=1)
        if self._real is not None:
            padded = sizes.new_full((self.positions,), torch.nan)
            padded[self._real] = sizes
            sizes = padded
        return self.tokens(loud_tokens.weights(sizes.view(-1, self.row_length))[..., None])

    def enter(self, track_drift: bool) -> None:
        """Go from the door of a block to its first linear."""
        if track_drift and len(self.forwards) > 1:
            original, quantized = (cast(Entering, paused.stop).hidden for paused in self.forwards)
            self.drift, self.sketch = original - quantized, loud_tokens.sketch(original)
        self.resume()

    def advance(
        self,
        original: Mapping[str, Callable[..., Tensor]],
        quantized: Mapping[str, Callable[..., Tensor]],
        stream_gains: Mapping[str, float],
    ) -> None:
        """Go on to the first linear that is not yet `quantized`, or to the end of the block."""
        streams = list(zip(self.forwards, (original, quantized), (1, -1), strict=False))
        # In turns, so that the drift is summed in one order however far the forwards go at once.
        while sum(self._past_next_gain(*stream, stream_gains) for stream in streams):
            pass

    def _past_next_gain(
        self,
        paused: PausedForward,
        linears: Mapping[str, Callable[..., Tensor]],
        sign: int,
        stream_gains: Mapping[str, float],
    ) -> bool:
        """Whether `paused` went through a linear that joins the residual stream."""
        while isinstance(paused.stop, Multiplying) and paused.stop.linear in linears:
            gain = stream_gains.get(paused.stop.linear)
            outputs = linears[paused.stop.linear](paused.stop.inputs, *paused.stop.routing)
            if gain and self.drift is not None:
                self.drift.add_(outputs.view(self.drift.shape), alpha=sign * gain)
            paused.resume(outputs)
            if gain:
                return True
        return False

    def waiting_at(self, linears: Container[str]) -> list[Multiplying | None]:
        """For each forward, its stop if that is one of `linears`. Listed experts set them apart."""
        stops = (paused.stop for paused in self.forwards)
        return [s if isinstance(s, Multiplying) and s.linear in linears else None for s in stops]

    def peak(self) -> Tensor:
        """The largest magnitude that leaves the block, in either stream."""
        hidden = map(first_tensor, self.outputs())
        return torch.stack([end for h in hidden for end in self.tokens(h).aminmax()]).abs().max()
