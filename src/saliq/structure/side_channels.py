"""What passes between blocks other than as their outputs, such as keys and values that are shared.

An experiment on one block cannot see it, so these are on the whole fake model.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from saliq.core.scale_groups import ScaleGroup
from saliq.hf.paused_forward import Entering, Finished, Leaving, PausedForward, first_tensor
from saliq.structure.fake_weights import FakeModel
from saliq.structure.probe import Probe, agree, copied, randomly_folded

Groups = Sequence[Sequence[ScaleGroup]]
Place = tuple[int, ScaleGroup]  # with its block's index


@dataclass(frozen=True)
class Recording:
    """Copies of each block's arguments and output, and the model's own output."""

    entries: list[Entering]
    outputs: list[Any]
    result: Tensor


def record(fake: FakeModel, answers: Sequence[Any] = (), text: int = 0) -> Recording:
    """The first blocks are not run, but give the `answers`. The model must stop at its blocks."""
    paused = PausedForward(lambda: fake.forward(text))
    entries, outputs = [], []
    stop = paused.resume()
    while not isinstance(stop, Finished):
        answer = None
        if isinstance(stop, Entering):
            entries.append(Entering(stop.block, *copied((stop.args, stop.kwargs))))
            if stop.block.index < len(answers):
                answer = copied(answers[stop.block.index])
        elif isinstance(stop, Leaving):
            outputs.append(copied(stop.output))
        stop = paused.resume(answer)
    result = first_tensor(stop.output)
    # The logits of tokens that a model rules out would drown every difference.
    return Recording(entries, outputs, result.masked_fill(result < -1e30, 0))


def _needs_only_last_output(fake: FakeModel, recording: Recording) -> bool:
    blocks = len(recording.outputs)
    return all(
        agree(recording.result, record(fake, [recording.outputs[count - 1]] * count).result)
        for count in {blocks // 2, blocks - 1, blocks} - {0}
    )


def _blocks_leave_nothing_behind(fake: FakeModel, recording: Recording) -> bool:
    """Run last to first, no block can profit from what an earlier one does on the side."""
    entries = record(fake, recording.outputs).entries
    record(fake, text=1)  # Overwrites whatever the modules themselves have kept.
    return all(
        agree(output, entry.block.call(*entry.args, **entry.kwargs))
        for entry, output in reversed(list(zip(entries, recording.outputs, strict=True)))
    )


def is_chain(fake: FakeModel, recording: Recording) -> bool:
    """Whether a block's output is all that the rest of the model needs of the past."""
    try:
        return _needs_only_last_output(fake, recording) and _blocks_leave_nothing_behind(
            fake, recording
        )
    except Exception:  # The model's code misses something that a skipped block would have left.
        return False


def _faulty(places: Sequence[Place], holds: Callable[[Sequence[Place]], bool]) -> list[Place]:
    if not places or holds(places):
        return []
    if len(places) == 1:
        return list(places)
    half = len(places) // 2
    return _faulty(places[:half], holds) + _faulty(places[half:], holds)


def proved_on_model(
    fake: FakeModel, recording: Recording, probes: Sequence[Probe], groups: Groups
) -> list[list[ScaleGroup]]:
    """Each block's `groups`, less any producer whose fold changes the model's output."""

    def holds(places: Sequence[Place]) -> bool:
        with ExitStack() as stack:
            for index, probe in enumerate(probes):
                folded = [group for block, group in places if block == index]
                stack.enter_context(randomly_folded(probe, folded))
            return agree(recording.result, record(fake).result)

    places = [(i, group) for i, found in enumerate(groups) for group in found if group.producer]
    faulty = _faulty(places, holds)
    return [
        [replace(group, producer=None) if (index, group) in faulty else group for group in found]
        for index, found in enumerate(groups)
    ]
