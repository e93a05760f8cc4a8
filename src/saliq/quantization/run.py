"""One run of `quantize`: what was asked for, and what each step of the job has found."""

import copy
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from saliq.calibration import Calibration, CalibrationData
from saliq.core.divergence import Comparison
from saliq.core.names import UNFINISHED_FOLDER
from saliq.core.watch import Watch
from saliq.core.world import SINGLE_PROCESS, World
from saliq.quantization.memory.budget import MaxMemory
from saliq.quantization.memory.chunking import Chunking
from saliq.quantization.plan.layers import Plan
from saliq.quantization.progress import Progress
from saliq.quantization.scan import Scan
from saliq.quantization.vila import VilaRoot
from saliq.recipe.efforts import Effort
from saliq.recipe.fit import Fit
from saliq.recipe.settings import Recipe
from saliq.source.model import Source


class StoppedByCaller(BaseException):
    """Carries what `on_block` raised past the handlers that would retry it or explain it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(kw_only=True, eq=False, repr=False)
class Run:
    """Every rank has its own. A field without `init` is set by the step that is named above it."""

    model: str | os.PathLike[str] | PreTrainedModel
    out: Path
    recipe: Recipe
    device: torch.device
    revision: str | None = None
    adapter: str | os.PathLike[str] | None = None
    calib: CalibrationData | None = None
    calib_column: str | None = None
    template_options: Mapping[str, Any] | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    max_memory: MaxMemory = None
    stream_source: bool = False
    overwrite: bool = False
    trust_remote_code: bool = False
    shows_progress: bool = False
    on_block: Callable[[int, int], object] | None = None
    fit: Fit | None = None  # It settles the recipe's widths, once the model is known.
    shared: Path | None = None  # where the runs of a series keep their Fisher passes
    world: World = SINGLE_PROCESS

    # Opening
    open_source: Callable[..., tuple[Source, Plan]] = field(init=False)  # as any rank can
    source: Source = field(init=False)
    plan: Plan = field(init=False)
    vila: VilaRoot | None = field(init=False)
    watch: Watch = field(init=False)  # to be checked before any work is stored
    left_behind: list[str] = field(init=False)  # notes for the terminal alone
    calibration: Calibration = field(init=False)
    # Checking
    scan: Scan = field(init=False)
    identity: dict[str, Any] = field(init=False)
    # Starting or resuming
    is_resuming: bool = field(init=False, default=False)
    chunking: Chunking = field(init=False)
    # Solving. Only the leader's `records`, one for each block, are whole.
    records: list[dict[str, Any]] = field(init=False)
    scores: dict[str, Comparison] = field(init=False)  # of the held-out rows, by kind
    hidden_rms: float = field(init=False)  # before the head, if a draft is to be rotated
    trial: dict[str, Any] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.progress = Progress(self.device, self.shows_progress)
        # Finished blocks are kept here, with whatever memory cannot hold.
        self.work = self.out / UNFINISHED_FOLDER
        self.survey = self.work / "survey"  # the Fisher pass's
        # The linears before the attention, for each kind of block that has been met.
        self.attended: dict[Hashable, list[str]] = {}

    def for_followers(self) -> "Run":
        """Only what the leader has settled for every rank, since it is pickled."""
        shared = Run(
            model=self.source.folder,
            out=self.out.absolute(),
            recipe=self.recipe,
            device=self.device,
            max_memory=self.max_memory,
        )
        shared.survey = self.survey.absolute()
        shared.scan, shared.calibration = self.scan, self.calibration
        shared.chunking, shared.is_resuming = self.chunking, self.is_resuming
        return shared

    def for_pass(self, effort: Effort, calibration: Calibration, work: Path) -> "Run":
        """A copy for one pass through the blocks. An effort with a baseline makes two."""
        other = copy.copy(self)
        other.plan = replace(self.plan, effort=effort)
        other.calibration, other.work = calibration, work
        return other
