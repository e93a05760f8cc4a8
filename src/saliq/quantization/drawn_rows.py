"""Drawn pictures beside the embedded corpus, for a model that sees.

A picture's tokens are so unlike text's that any picture shows the solver much of what it lacks.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch

from saliq.calibration import Calibration
from saliq.core.errors import ModelError, OutputError, ResourceError, SaliqError
from saliq.core.text import counted
from saliq.hf.auto_classes import is_encoder_decoder
from saliq.hf.config import context_length
from saliq.quantization.memory import budget, fitting
from saliq.quantization.memory.footprint import Footprint, Tokens
from saliq.quantization.run import Run
from saliq.structure.fake_weights import FakeModel
from saliq.vision.rows import DrawnRow, Showing
from saliq.vision.viewers import can_see

_MOST_PICTURES = 8
_ROWS_FOR_EACH = 16
_ENOUGH_TOKENS = 1024


def _rows(run: Run) -> Iterator[DrawnRow]:
    source, options = run.source, run.template_options or {}
    context = context_length(source.config)
    showing = Showing(source.folder, run.trust_remote_code, run.recipe.seq_len, context, options)
    return (DrawnRow(showing, number) for number in range(_MOST_PICTURES))


def _check_room(run: Run, calibration: Calibration) -> None:
    memory = budget.Budget.of(budget.read_limits(run.max_memory, run.device), run.device)
    footprint = Footprint(run.source, run.plan, Tokens.of(calibration), run.device)
    if not fitting.can_fit(footprint, memory.planned):
        raise ResourceError("Memory is too tight for the tower.")


def _check_passage(run: Run, row: DrawnRow) -> None:
    """A trial on made-up weights, since a model that text can calibrate must not fail on this."""
    source, fake = run.source, FakeModel(run.source.model)
    inputs = row.prompt().inputs_on(torch.device("cpu"), torch.float32)
    with fake.active():
        try:
            source.model(**inputs, use_cache=False)
        except Exception as error:  # From the model's own code.
            raise ModelError("The model fails on what its processor makes of one.") from error
    for block, groups in zip(source.blocks, run.plan.structure.groups, strict=True):
        for name in (name for group in groups if not group.is_routed for name in group.consumers):
            if [*map(len, fake.calls[block.module.get_submodule(name)])] != [len(row)]:
                raise ModelError(f"They do not pass through {block.path(name)} as text does.")


def with_pictures(run: Run) -> Calibration:
    """The run's, with pictures in place of a few of the corpus's rows, wherever that can work."""
    source, text = run.source, run.calibration
    most = len(text.rows) // _ROWS_FOR_EACH
    if not most or run.calib is not None or run.vila:
        return text
    if not run.plan.effort.input_feedback:  # Scales and clipping alone do worse with pictures.
        return text
    if is_encoder_decoder(source.config) or not can_see(source.folder, run.trust_remote_code):
        return text
    pictures: list[DrawnRow] = []
    try:
        for row in islice(_rows(run), most):
            pictures.append(row)
            if sum(map(len, pictures)) >= _ENOUGH_TOKENS:
                break
        origin = f"{text.origin} and {counted(len(pictures), 'drawn picture')}"
        # First, where an effort's baseline takes its fewer rows.
        shown = replace(text, rows=[*pictures, *text.rows[: -len(pictures)]], origin=origin)
        _check_room(run, shown)
        _check_passage(run, pictures[0])
    except SaliqError as error:
        return replace(text, notes=[*text.notes, f"No pictures are calibrated on. {error}"])
    return shown


def resumed(run: Run, stored: Calibration) -> Calibration:
    """A journal keeps the ids of rows with pictures, and these are drawn again."""
    count = len(stored.media_rows)
    pictures = list(islice(_rows(run), count))
    if pictures != stored.rows[:count]:
        raise OutputError(
            f"{run.out} holds a run that began when pictures became other tokens. Go on with the "
            "versions of saliq and transformers that it began with, or pass --overwrite."
        )
    return replace(stored, rows=[*pictures, *stored.rows[count:]])
