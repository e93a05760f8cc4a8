"""Layers for speculative decoding, rotated and packed as the result is written.

transformers does not run them, so they have no calibration: each group takes the range in which
its weights change the least. An error in them costs guesses, and never changes a reply.
"""

import contextlib
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from saliq.checkpoint.weights import View, Weights
from saliq.core.errors import ModelError
from saliq.hf.skeleton import vocabulary_tables
from saliq.quantization.plan.forecast import draft_layers
from saliq.quantization.run import Run
from saliq.solver.solve import solve
from saliq.solver.statistics import Statistics
from saliq.source.rotation.drafts import RotatedDraft, rotatable_drafts
from saliq.source.rotation.weights import Rotated


@contextlib.contextmanager
def measuring_hidden_rms(run: Run) -> Iterator[None]:
    """Around the held-out rows' way through the head. Only a draft that is rotated needs it."""
    if (draft := next(rotatable_drafts(run.source), None)) is None:
        yield
        return
    weights, sizes = cast(Rotated, run.source.checkpoint), []
    gains = draft.final_gain.values(weights.unrotated)

    def measure(_: object, given: tuple[Tensor, ...]) -> None:
        unrotated = weights.rotation.turned_back(given[0].float().cpu()) * gains
        sizes.extend(unrotated.square().mean(-1).sqrt().flatten().tolist())

    head: Any = vocabulary_tables(run.source.model)[1]
    with head.register_forward_pre_hook(measure):
        yield
    everyones = [size for own in run.world.gather(sizes) for size in own]
    run.hidden_rms = statistics.median(everyones) if everyones else float(gains.abs().median())


def with_finished_drafts(tensors: Weights, run: Run) -> Weights:
    for draft in rotatable_drafts(run.source):
        tensors = RotatedDraft(tensors, draft, cast(Rotated, run.source.checkpoint), run.hidden_rms)
    return PackedDrafts(tensors, run) if run.plan.drafts else tensors


class PackedDrafts(View):
    def __init__(self, base: Weights, run: Run) -> None:
        super().__init__(base)
        self._run, plan = run, run.plan
        self._effort = replace(plan.effort, input_feedback=False, clips=plan.effort.is_calibrated)
        layers = draft_layers(run.source, plan)
        # As they are solved, which may be on fewer steps than can be stored.
        self._schemes = {
            key: replace(scheme, steps_fit_bfloat16=plan.scheme.steps_fit_bfloat16)
            for key, _, scheme in layers
        }
        for key, shape, scheme in layers:
            info = self.tensors.pop(f"{key}.weight")
            for part, slot in plan.layout.slots(*shape, scheme).items():
                self.tensors[f"{key}.{part}"] = replace(info, shape=slot.shape, dtype=slot.dtype)

    def _packed(self, layer: str) -> dict[str, Tensor]:
        run, key, scheme = self._run, f"{layer}.weight", self._schemes[layer]
        weight = self.base.read([key])[key].to(run.device).T
        inputs, outputs = weight.shape
        moments = torch.eye(inputs, device=run.device)
        alike = Statistics(moments.new_ones(()), moments, moments.diagonal(), None)
        at_once = run.chunking.outputs_at_once(inputs, outputs)
        solved = solve(weight, alike, scheme, self._effort, None, outputs_at_once=at_once).quantized
        if not (weight.isfinite().all() and solved.steps.isfinite().all()):
            raise ModelError(f"The tensor {key} holds values that no step can span.")
        parts = run.plan.layout.encode(solved, scheme)
        return {f"{layer}.{part}": tensor.cpu() for part, tensor in parts.items()}

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        wanted = set(names)
        tensors = self.base.read(wanted & self.base.tensors.keys())
        for layer in {name.rpartition(".")[0] for name in wanted - tensors.keys()}:
            tensors |= self._packed(layer)
        return {name: tensors[name] for name in wanted}
