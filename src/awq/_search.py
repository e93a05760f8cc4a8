"""AWQ's search alone: scales and clipping bounds, for others to apply to the float model."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from saliq.calibration import CalibrationData
from saliq.core.devices import resolve_device
from saliq.core.errors import OutputError, SettingsError
from saliq.core.scale_groups import ScaleGroup
from saliq.core.stored_scales import read_scales
from saliq.formats import awq_gemm
from saliq.hf.experts import is_experts
from saliq.hf.linears import is_linear, linear_shape
from saliq.quantization import job
from saliq.quantization.memory.budget import MaxMemory
from saliq.quantization.run import Run
from saliq.recipe.efforts import Effort
from saliq.recipe.settings import Recipe
from saliq.schemes.base import Scheme
from saliq.solver.grid import group_extremes
from saliq.solver.rounding import group_errors


@dataclass(frozen=True, kw_only=True)
class _Search(Effort):
    """It finds only what llm-awq's cache can hold, and its codes are thrown away."""

    bits: int = Recipe.bits  # that the user will round to

    def can_fold(self, block: nn.Module, group: ScaleGroup) -> bool:
        """A cache can only divide a plain norm, or the last rows of a linear."""
        if not self.scales_groups or (producer := group.producer) is None:
            return False
        module = block.get_submodule(producer.name)
        rows = linear_shape(module)[0] if is_linear(module) else len(producer.rows)
        return (
            producer.kind != "offset gain"
            and not group.readers
            and producer.rows.tolist() == list(range(rows - len(producer.rows), rows))
            and not any(is_experts(block.get_submodule(name)) for name in group.consumers)
        )

    def scheme_for_scales(self, scheme: Scheme) -> Scheme:
        return replace(scheme, bits=self.bits)

    def clipping_bounds(
        self, weight: Tensor, moments: Tensor, scale: Tensor, scheme: Scheme
    ) -> Tensor:
        """A cache can only clamp a group to ± one bound."""
        scheme = self.scheme_for_scales(scheme)
        low, high = group_extremes(weight, scheme)
        bounds = torch.stack([torch.maximum(-low, high) * (1 - n / 20) for n in range(10)])
        grids = scheme.spanning(torch.maximum(low, -bounds), torch.minimum(high, bounds))
        errors = group_errors(weight, moments, scale, grids, scheme)
        return bounds.gather(0, errors.min(0, keepdim=True).indices)[0]


_SCALES_AND_CLIPS = _Search(name="search", scales_groups=True, is_for_engines=False)
_CLIPS_ALONE = _Search(name="clip", is_for_engines=False)


class _SearchRecipe(Recipe):
    known_efforts: ClassVar = {effort.name: effort for effort in (_SCALES_AND_CLIPS, _CLIPS_ALONE)}

    @property
    def chosen_effort(self) -> Effort:
        return replace(self.known_efforts[self.effort], bits=self.bits)

    @property
    def stored_bits(self) -> int:
        return awq_gemm.BITS

    def _check_widths(self) -> None:
        if not 2 <= self.bits <= 8:
            raise SettingsError(f"A search is for 2 to 8 bits, not {self.bits}.")


def search(
    model_or_path: str | os.PathLike[str] | PreTrainedModel,
    work: Path,
    *,
    bits: int = Recipe.bits,
    group_size: int | None = None,
    symmetric: bool = False,
    scale: bool = True,
    calib: CalibrationData | None = None,
    calib_column: str | None = None,
    samples: int = Recipe.samples,
    seq_len: int = Recipe.seq_len,
    tokenizer: PreTrainedTokenizerBase | None = None,
    device: str | int | torch.device | None = None,
    max_memory: MaxMemory = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> dict[str, list[Any]]:
    """The contents of an llm-awq search cache.

    The run streams and resumes in the folder `work`, which the caller removes when it likes.
    """
    recipe = _SearchRecipe(
        bits=bits,
        group_size=group_size,
        symmetric=symmetric,
        effort=_SCALES_AND_CLIPS.name if scale else _CLIPS_ALONE.name,
        samples=samples,
        seq_len=seq_len,
    )
    run = Run(
        model=model_or_path,
        out=work,
        recipe=recipe,
        device=resolve_device(device),
        calib=calib,
        calib_column=calib_column,
        tokenizer=tokenizer,
        max_memory=max_memory,
        overwrite=overwrite,
        trust_remote_code=trust_remote_code,
        shows_progress=progress,
    )
    report = job.lead(run)
    if (stored := read_scales(work)) is None:
        raise OutputError(f"The search in {work} has lost its scales. Remove that folder.")

    consumers: dict[str, list[str]] = {}
    for layer in report["layers"]:
        if layer["scaled_through"]:
            consumers.setdefault(layer["scaled_through"], []).append(layer["name"])
    clips = []
    for name, found in stored.items():
        if (bounds := found.bounds) is not None:
            # They are applied after every scale, that of the next layer included.
            bounds = bounds if found.output_scale is None else bounds / found.output_scale
            clips.append((name, bounds.T[..., None].contiguous()))
    scales = [(by, tuple(names), stored[names[0]].input_scale) for by, names in consumers.items()]
    return {"scale": scales, "clip": clips}
