"""What a block's attention makes of errors in the linears that feed it.

An error in a key matters only along the queries that meet it, and the other way round. That is
measured on a few rows, by sending noise back from the linear that follows the attention.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from saliq.hf.paused_forward import Entering
from saliq.quantization.blocks.batching import BLOCK_BAND
from saliq.quantization.blocks.forward import BlockForward
from saliq.quantization.blocks.streams import Batch
from saliq.quantization.sensitivity.gradients import (
    GradientMoments,
    GradientTape,
    NoGradientError,
    Tap,
)
from saliq.recipe.efforts import Effort
from saliq.structure.probe import Probe, copied

_ATTENDING = (
    functional.scaled_dot_product_attention,
    functional.softmax,
    torch.softmax,
    Tensor.softmax,
)


@dataclass(frozen=True)
class OutputMoments:
    attended: Sequence[str] = ()  # the linears that run before the block's attention
    moments: Mapping[str, Tensor] = field(default_factory=dict)  # as `Bands` has them, by linear


class _ReachedError(Exception):
    """Leaves a block early."""


class _AttentionWatch(TorchFunctionMode):
    has_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen |= func in _ATTENDING
        return func(*args, **kwargs or {})


def attended_linears(forward: BlockForward) -> list[str]:
    """Those that run before the block's attention. None, if a mixture or the stream comes first."""
    known, kind = forward.run.attended, (type(forward.entry.block.module), *forward.consumers)
    if kind not in known:
        known[kind] = _probed_for_attention(forward)
    return known[kind]


def _probed_for_attention(forward: BlockForward) -> list[str]:
    watch, before = _AttentionWatch(), []
    groups = {name: group for group in forward.groups for name in group.consumers}

    def multiply(name: str, inputs: Tensor, *_: Tensor) -> Tensor:
        group = groups[name]
        if name in forward.experts or group.is_routed:
            watch.has_seen = False  # A router has a softmax too.
            raise _ReachedError
        if watch.has_seen or group.stream_gains[group.consumers.index(name)]:
            raise _ReachedError
        before.append(name)
        return inputs.new_zeros(*inputs.shape[:-1], forward.weights[name].shape[1])

    probe = Probe(forward.entry, forward.consumers, multiply, forward.floats).on(forward.device)
    try:
        with watch:
            probe.run()
    except _ReachedError:
        return list(dict.fromkeys(before)) if watch.has_seen else []
    return []


def _send_noise_back(
    forward: BlockForward, batch: Batch, attended: Sequence[str], tap: Tap
) -> None:
    tape = GradientTape(forward, tap)

    def multiply(name: str, inputs: Tensor, *routing: Tensor) -> Tensor:
        outputs = tape.multiply(name, inputs, *routing)
        if name in attended:
            return outputs
        random = torch.Generator(forward.device).manual_seed(batch.gradient_row or 0)
        tape.rewind(outputs, torch.randn(outputs.shape, generator=random, device=forward.device))
        raise _ReachedError

    entry = cast(Entering, batch.forwards[0].stop)
    with forward.pager.reading():
        args, kwargs = copied((entry.args, entry.kwargs))
    forward.pager.settle(batch, batch.arguments())
    with contextlib.suppress(_ReachedError, NoGradientError), tape.recording(multiply):
        entry.block.call(*args, **kwargs)


def measure(forward: BlockForward, effort: Effort) -> OutputMoments:
    """While the batches stand before the block."""
    attended = attended_linears(forward)
    moments = GradientMoments(forward, attended, BLOCK_BAND)

    def tap(batch: Batch, name: str, _inputs: Tensor, gradient: Tensor) -> None:
        moments.add(name, gradient, batch)

    for batch in forward.batches if attended else ():
        if batch.gradient_row is not None:
            _send_noise_back(forward, batch, attended, functools.partial(tap, batch))
    return OutputMoments(attended, moments.finish(effort))
