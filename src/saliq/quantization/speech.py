"""Calibrating a model that writes down speech: on recordings, and on its own transcripts."""

import copy
import gc
from dataclasses import replace
from typing import Any, Self

import torch
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from saliq.calibration import Calibration, audio
from saliq.calibration.media_rows import MediaRow
from saliq.calibration.notes import Notes
from saliq.core.errors import CalibrationError, ModelError, SaliqError, first_line
from saliq.core.files import read_json
from saliq.core.text import counted
from saliq.hf.speech import Listener
from saliq.quantization import own_text
from saliq.quantization.memory import budget
from saliq.quantization.plan.layers import Plan
from saliq.quantization.run import Run
from saliq.source import whole
from saliq.source.model import Source
from saliq.source.walk import release_heap

KIND = "speech"
_HELD_OUT_CLIPS = 4
_FEW_CLIPS = 16
_LONGEST_TRANSCRIPT = 192  # tokens; half a minute of quick speech has fewer


class SpokenRow(MediaRow):
    """The ids are the decoder's. The encoder has `positions` for the sound."""

    def __init__(self, clip: audio.Clip, positions: int) -> None:
        super().__init__([0] * _LONGEST_TRANSCRIPT, clip.digest)
        self.sound, self._positions = clip.sound, positions

    @property
    def positions(self) -> int:
        return max(self._positions, len(self))

    def with_ids(self, ids: list[int]) -> Self:
        row = copy.copy(self)
        row[:] = ids
        return row


def clip_positions(source: Source, plan: Plan) -> int:
    return Listener(source.config).clip_positions(plan.structure.entries[0].hidden.shape[-2])


def untranscribed(run: Run) -> Calibration:
    """The transcripts are blank, so that a run can be planned and known before it has them."""
    name = type(run.source.model).__name__
    if run.calib is None:
        raise CalibrationError(f"{name} is calibrated and scored on speech. {audio.WANTED}")
    for option in ("stream_source", "calib_column"):
        if getattr(run, option):
            raise CalibrationError(f"--{option.replace('_', '-')} is not for a model that listens.")
    listener, notes, wanted = Listener(run.source.config), Notes(), run.recipe.rows_used
    sizes = wanted + _HELD_OUT_CLIPS, listener.rate, listener.clip_length
    clips = audio.read_clips(run.calib, *sizes, run.recipe.seed, notes)
    held = min(_HELD_OUT_CLIPS, max(1, len(clips) // 4, len(clips) - wanted))
    positions = clip_positions(run.source, run.plan)
    rows: list[list[int]] = [SpokenRow(clip, positions) for clip in clips]
    if (found := len(rows) - held) < wanted:
        few = " That is very few; more speech would give a better model." * (found < _FEW_CLIPS)
        notes.add(f"The audio gives {counted(found, 'clip')}, of the {wanted:,} asked for.{few}")
    seconds = sum(len(clip.sound) for clip in clips[held:]) / listener.rate
    origin = f"the model's transcripts of {seconds:,.0f} s of local audio"
    return Calibration(rows[held:], {KIND: rows[:held]}, origin, notes.lines)


def _transcript(model: Any, features: dict[str, torch.Tensor], room: int) -> list[int]:
    """With the tokens that begin it, such as its language's, and without the one that ends it."""
    options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    try:
        return (
            model.generate(**features, max_length=room, **options).sequences[0, :-1].tolist()[:room]
        )
    except (SaliqError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Model classes raise whatever they like.
        raise ModelError(
            f"{type(model).__name__} fails to transcribe the calibration audio: {first_line(error)}"
        ) from error


def transcribed(run: Run) -> Calibration:
    """The whole model is in memory for this, and gone when it returns."""
    source, device, blank = run.source, run.device, run.calibration
    memory = budget.Budget.of(budget.read_limits(run.max_memory, device), device)
    dtype = own_text.choose_dtype(source, memory, device, "Transcribing", "Allow it more.")
    listener, file = Listener(source.config), source.side_files.get(GENERATION_CONFIG_NAME)
    room = min(_LONGEST_TRANSCRIPT, getattr(source.config, "max_target_positions", 1 << 30))
    run.progress.note(f"Transcribing {counted(len(blank.media_rows), 'clip')} on {device}.")
    with budget.capped(device, memory.limits.device), whole.whole_model(source, device, dtype) as m:
        stored = GenerationConfig.from_dict(read_json(file)) if file else None
        m.generation_config = stored or GenerationConfig.from_model_config(source.config)

        def heard(row: Any) -> list[int]:
            return row.with_ids(_transcript(m, listener.features(row.sound, device), room))

        rows, held_out = (list(map(heard, part)) for part in (blank.rows, blank.held_out[KIND]))
    gc.collect()
    release_heap()
    torch.cuda.empty_cache()
    return replace(blank, rows=rows, held_out={KIND: held_out})
