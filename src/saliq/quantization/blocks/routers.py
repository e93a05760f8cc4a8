"""Keeping a mixture's choices of experts, though its router's inputs have drifted.

A router stays float, so all of a linear's drift correction is there to be had. A token that goes to
another expert costs far more than one that is a little off.
"""

from collections.abc import Container, Iterable, Sequence

import torch
from torch import Tensor

from saliq.core.scale_groups import Reader, ScaleGroup
from saliq.core.world import World
from saliq.quantization.blocks.streams import Batch
from saliq.solver import drift
from saliq.solver.statistics import Accumulator


def routers_of(groups: Sequence[ScaleGroup], experts: Container[str]) -> dict[str, Reader]:
    """By module: the float matrices that read the experts' input, each in a module of its own."""
    others = [name for group in groups for name in (*group.consumers, group.producer_name) if name]
    readers = [r for g in groups if any(name in experts for name in g.consumers) for r in g.readers]
    modules = [reader.module for reader in readers]
    return {
        name: reader
        for name, reader in zip(modules, readers, strict=True)
        if name
        and modules.count(name) == 1
        and not any(f"{other}.".startswith(f"{name}.") for other in others)
    }


def corrected(
    router: Reader, stored: Tensor, batches: Iterable[Batch], dtype: torch.dtype, world: World
) -> Tensor:
    """Its weight, like the `stored` one. The `batches` wait at it, unless it is never called."""
    weight = stored.movedim(router.input_axis, 0)
    accumulator = Accumulator(weight, dtype, with_drift=True)
    for batch in batches:
        original, own = batch.waiting_at([router.module])
        if original and own and own.inputs.shape[-1] == len(weight):
            accumulator.add(batch.tokens(own.inputs), batch.tokens(original.inputs), None)
    if not (statistics := accumulator.finish(world)).tokens:
        return stored
    found = world.broadcast_tensor(drift.corrected(weight, statistics))
    return found.movedim(0, router.input_axis).to(stored.dtype).contiguous()
