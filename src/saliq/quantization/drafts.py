"""Layers for speculative decoding, packed as the result is written.

transformers does not run them, so they have no calibration: each group takes the range in which
its weights change the least. An error in them costs guesses, and never changes a reply.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from saliq.checkpoint.weights import View, Weights
from saliq.core.errors import ModelError
from saliq.quantization.plan.forecast import draft_layers
from saliq.quantization.run import Run
from saliq.solver.solve import solve
from saliq.solver.statistics import Statistics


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
