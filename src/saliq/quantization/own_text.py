"""`--calib self`: calibration rows that the model writes itself.

The idea is LLM-QAT's (Liu and others, 2023).
"""

import gc
import os
import time
from collections.abc import Callable
from dataclasses import replace
from random import Random

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from saliq.calibration import Calibration
from saliq.calibration.encoder import Encoder
from saliq.calibration.notes import Notes
from saliq.calibration.openings import Draft, openings_by_row
from saliq.core.devices import has_fast_bfloat16
from saliq.core.errors import CalibrationError, ModelError, ResourceError
from saliq.core.files import format_bytes
from saliq.quantization.memory import budget
from saliq.quantization.memory.budget import Budget, Memory
from saliq.quantization.progress import Progress, format_duration
from saliq.quantization.run import Run
from saliq.source import whole
from saliq.source.model import Source
from saliq.source.walk import release_heap

NAME = "self"
ORIGIN = "the model's own samples"
_INSTEAD = "Leave out --calib to use the embedded corpus."
_MOST_ROWS_AT_ONCE = {"cpu": 32, "cuda": 1024}
_WORKING_ROOM = 192 << 20
# A cache is copied as it grows, and the allocator keeps some of what that frees.
_CACHE_COPIES = 2
_BYTES_PER_LOGIT = 40
_SECONDS_BETWEEN_NOTES = 10


def is_asked(run: Run) -> bool:
    return isinstance(run.calib, str) and run.calib == NAME


def notes() -> list[str]:
    if not os.access(NAME, os.F_OK):
        return []
    return [f"--calib {NAME} samples from the model. The file here is --calib ./{NAME}."]


def check_possible(run: Run) -> None:
    if run.calib_column is not None:
        raise CalibrationError("--calib self has no columns; leave out --calib-column.")
    if run.stream_source:
        raise CalibrationError(
            f"--calib self needs the whole model, which --stream-source never holds. {_INSTEAD}"
        )
    if not whole.can_write(run.source):
        raise CalibrationError(
            f"--calib self needs a model that writes text, and {type(run.source.model).__name__} "
            f"has no head for that. {_INSTEAD}"
        )


def _room(limit: Memory, device: torch.device) -> int:
    used = budget.in_use(device)
    return limit.host - used.host if device.type == "cpu" else limit.device - used.device


def choose_dtype(
    source: Source,
    memory: Budget,
    device: torch.device,
    why: str = "--calib self",
    cure: str = _INSTEAD,
) -> torch.dtype:
    """The fastest in which the whole model fits. float16 overflows in many models."""
    dtypes = [torch.float32, torch.bfloat16]
    sizes = [parameter.numel() for parameter in source.model.parameters()]
    # The largest tensor stands in memory twice while it is being cast.
    values = sum(sizes) + max(sizes)
    for dtype in dtypes[has_fast_bfloat16(device) :]:
        if (needed := values * dtype.itemsize + _WORKING_ROOM) <= _room(memory.allowed, device):
            return dtype
    limit = memory.limits.host if device.type == "cpu" else memory.limits.device
    raise ResourceError(
        f"{why} holds the whole model on {device}, which takes {format_bytes(needed)}, but "
        f"{format_bytes(max(_room(memory.allowed, device), 0))} is "
        f"{'free' if limit is None else 'left of --max-memory'}. {cure}"
    )


class _Writer:
    def __init__(
        self, model: PreTrainedModel, banned: Tensor, tokens: int, progress: Progress
    ) -> None:
        self._model = model
        self._banned = banned
        self._progress = progress
        self._total, self._done = tokens, 0
        self._started = self._last_note = time.perf_counter()

    def fill(self, drafts: list[Draft], randoms: list[Random], length: int) -> None:
        """Openings differ in length, so their ends are dictated a token at a time, not padded."""
        common = min(length, *(len(draft.dictated) for draft in drafts))
        rows = [[draft.add(0) for _ in range(common)] for draft in drafts]
        self._done += common * len(drafts)

        def choose(logits: Tensor) -> Tensor:
            drawn = self._draw(logits, [random.random() for random in randoms])
            self._count(len(drafts))
            return torch.tensor(list(map(Draft.add, drafts, drawn)), device=logits.device)

        if common < length:
            whole.continue_rows(self._model, torch.tensor(rows).to(self._banned), length, choose)

    def _draw(self, logits: Tensor, uniforms: list[float]) -> list[int]:
        """At temperature 1. Each row has its own random numbers, whatever batch it is in."""
        banned = self._banned[self._banned < logits.shape[1]]
        totals = (
            logits.index_fill(1, banned, -torch.inf).softmax(-1).cumsum(-1, dtype=torch.float64)
        )
        if not totals[:, -1].isfinite().all():
            raise ModelError(
                f"The model's logits are not finite, so it cannot be sampled. {_INSTEAD}"
            )
        marks = totals.new_tensor(uniforms)[:, None] * totals[:, -1:]
        return torch.searchsorted(totals, marks, right=True)[:, 0].tolist()

    def _count(self, tokens: int) -> None:
        self._done += tokens
        if (now := time.perf_counter()) - self._last_note > _SECONDS_BETWEEN_NOTES:
            self._last_note = now
            left = format_duration((now - self._started) * (self._total / self._done - 1))
            self._progress.note(f"sampled {self._done}/{self._total} tokens  {left} left")


def sampled(run: Run, tokenizer: PreTrainedTokenizerBase | None) -> Calibration:
    """The run's calibration, with its blank rows written."""
    blank, rows = run.calibration, list[list[int]]()
    notes = write(run, tokenizer, range(len(blank.rows)), len(blank.rows[0]), rows.extend)
    return replace(blank, rows=rows, notes=blank.notes + notes)


def write(
    run: Run,
    tokenizer: PreTrainedTokenizerBase | None,
    numbers: range,
    length: int,
    take: Callable[[list[list[int]]], None],
    why: str = "--calib self",
    cure: str = _INSTEAD,
) -> list[str]:
    """The rows of these `numbers`, a batch at a time. Returns notes, once the model is gone."""
    source, device, progress, notes = run.source, run.device, run.progress, Notes()
    vocabulary = source.config.get_text_config().vocab_size
    encoder = Encoder(tokenizer, vocabulary, run.template_options or {}, notes)
    openings = openings_by_row(encoder, numbers.stop, length, run.recipe.seed, notes)
    tokenizer = encoder.require_tokenizer()
    memory = Budget.of(budget.read_limits(run.max_memory, device), device)
    dtype = choose_dtype(source, memory, device, why, cure)
    stops = whole.stop_tokens(source) | {tokenizer.eos_token_id} - {None}
    banned = {tokenizer.pad_token_id, tokenizer.unk_token_id} - {None} | whole.media_tokens(source)
    banned = banned - stops | set(range(max(tokenizer.get_vocab().values()) + 1, vocabulary))

    progress.note(f"Sampling {len(numbers)} x {length} tokens from the model on {device}.")
    with (
        budget.capped(device, memory.limits.device),
        whole.whole_model(source, device, dtype) as model,
    ):
        release_heap()
        per_row = _CACHE_COPIES * whole.cache_bytes(model, tokenizer.eos_token_id or 0, length)
        fitting = (_room(memory.planned, device) - _WORKING_ROOM) // (
            per_row + _BYTES_PER_LOGIT * vocabulary
        )
        # A power of two, so that a little more or less free memory seldom changes the last bits.
        at_once = min(1 << max(fitting, 1).bit_length() - 1, _MOST_ROWS_AT_ONCE[device.type])
        forbidden = torch.tensor(sorted(banned), dtype=torch.long, device=device)
        writer = _Writer(model, forbidden, len(numbers) * length, progress)
        for start in range(0, len(numbers), at_once):
            batch = numbers[start : start + at_once]
            drafts = [Draft(openings[row], stops, encoder.separator) for row in batch]
            writer.fill(
                drafts, [Random(f"samples {run.recipe.seed} {row}") for row in batch], length
            )
            take([draft.tokens for draft in drafts])
    del model, writer
    gc.collect()
    release_heap()
    torch.cuda.empty_cache()
    return notes.lines
