"""Grouping calibration rows into batches, and giving each its call of the model."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from saliq.calibration.media_rows import MediaRow
from saliq.hf.speech import Listener
from saliq.hf.text_inputs import text_inputs
from saliq.quantization.blocks.streams import Batch
from saliq.quantization.run import Run
from saliq.quantization.speech import SpokenRow
from saliq.vision.features import SharedRuns
from saliq.vision.rows import ShownRow
from saliq.vision.vila.encoder import MediaEncoder, embed
from saliq.vision.vila.viewer import VilaViewer

Rows = Sequence[Sequence[int]]

# Attention scores grow with tokens times row length; longer rows go in smaller batches.
_USUAL_ROW_LENGTH = 512
# Gradients are taken of rows of at most so many tokens.
GRADIENT_ROW_LENGTH = 512
BLOCK_GRADIENT_ROWS = 4
TUNING_ROWS = 16  # for each update
# The most outputs whose gradients are related to each other: within a block, and through the model.
BLOCK_BAND, MODEL_BAND = 512, 2048


def _batched(rows: Rows, batch_tokens: int, may_pad: bool) -> Iterator[Rows]:
    """Longest first, and with at most a quarter of any row as padding."""
    remaining = sorted(rows, key=lambda row: (-len(row), list(row)))
    start = 0
    while start < len(remaining):
        longest = len(remaining[start])
        budget = batch_tokens * _USUAL_ROW_LENGTH // max(longest, _USUAL_ROW_LENGTH)
        window = remaining[start : start + max(1, budget // longest)]
        batch = [row for row in window if len(row) >= (0.75 * longest if may_pad else longest)]
        yield batch
        start += len(batch)


def _text_batch(
    model: Any, rows: Rows, kind: str | None, paired: bool, device: torch.device
) -> Batch:
    if isinstance(row := rows[0], SpokenRow):  # Such a row goes alone, and so has no padding.
        inputs = Listener(model.config).inputs(row.sound, row, device)
        mask = torch.ones(1, row.positions, dtype=torch.bool, device=device)
        return Batch(functools.partial(model, **inputs), mask, kind, paired)
    inputs = text_inputs(model.config, rows, device)
    return Batch(functools.partial(model, **inputs), inputs["attention_mask"].bool(), kind, paired)


def _owners(parts: Sequence[tuple[str | None, Rows]], ranks: int) -> list[int]:
    """The largest first, each to the rank with the least so far.

    Calibration rows go before held-out ones, as the ranks also wait for each other's statistics.
    """
    sizes = [len(rows) * max(map(len, rows)) for _, rows in parts]
    loads, owners = [0] * ranks, [0] * len(parts)
    for index in sorted(range(len(parts)), key=lambda i: (parts[i][0] is not None, -sizes[i])):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners


def gradient_rows(run: Run, count: int) -> Rows:
    """So many of the calibration's, as text."""
    calibration = run.calibration
    plain = [row[:GRADIENT_ROW_LENGTH] for row in calibration.rows if not isinstance(row, MediaRow)]
    plain += [row for row in calibration.rows if isinstance(row, SpokenRow)]
    shown = [
        row[-max(1, row.text_tokens) :] for row in calibration.rows if isinstance(row, ShownRow)
    ]
    return [*plain, *(row[:GRADIENT_ROW_LENGTH] for row in shown)][:count]


def _alike(rows: Rows, tokens: int) -> Iterator[list[int]]:
    """The indices of rows that can go together: equally long, and in one half of the moments."""
    kinds: dict[tuple[int, int], list[int]] = {}
    for index, row in enumerate(rows):
        goes_alone = isinstance(row, SpokenRow)
        kinds.setdefault((index if goes_alone else -len(row), index % 2), []).append(index)
    for indices in kinds.values():
        at_once = max(1, tokens // len(rows[indices[0]]))
        yield from (indices[start : start + at_once] for start in range(0, len(indices), at_once))


def gradient_parts(run: Run, count: int, tokens: int) -> list[list[int]]:
    """The `gradient_rows`, by their indices, in batches of so many `tokens` or of one row."""
    return sorted(_alike(gradient_rows(run, count), tokens))


def gradient_batches(run: Run, parts: Sequence[Sequence[int]]) -> list[Batch]:
    """This rank's share, in the original's stream alone. Each has its first row's index."""
    model, rows = run.source.model, gradient_rows(run, sum(map(len, parts)))
    world, batches = run.world, []
    # From the last rank down, as the first ones tend to have more of the other batches.
    for part in parts[world.size - 1 - world.rank :: world.size]:
        batches.append(_text_batch(model, [rows[i] for i in part], None, False, run.device))
        batches[-1].index = batches[-1].gradient_row = part[0]
    return batches


def paired_batches(run: Run, rows: Rows) -> list[Batch]:
    """This rank's share of `rows`, for both streams and then backwards. None is padded."""
    world, batches = run.world, []
    tokens = min(run.chunking.gradient_tokens, sum(map(len, rows)) // world.size)
    for index, part in enumerate(_batched(rows, tokens, may_pad=False)):
        if index % world.size == world.rank:
            batches.append(_text_batch(run.source.model, part, None, True, run.device))
            batches[-1].index = index
    return batches


def make_batches(run: Run) -> list[Batch]:
    """This rank's. Held-out rows always run in both streams; others do for input feedback."""
    model, calibration, effort = run.source.model, run.calibration, run.plan.effort
    # Padding cannot be told from text once it has been shared out among listed experts.
    may_pad = not run.plan.has_listed_experts
    parts: list[tuple[str | None, Rows]] = []
    for kind, rows in [(None, calibration.rows), *sorted(calibration.held_out.items())]:
        plain = [row for row in rows if not isinstance(row, MediaRow)]
        parts += [(kind, p) for p in _batched(plain, run.chunking.batch_tokens, may_pad)]
        parts += [(kind, [row]) for row in rows if isinstance(row, MediaRow)]

    media, batches = MediaBatcher(model, run.device, shares_features=not run.plan.tower), []
    for index, owner in enumerate(_owners(parts, run.world.size)):
        if owner != run.world.rank:
            continue
        kind, part = parts[index]
        both = effort.input_feedback or kind is not None
        if isinstance(part[0], ShownRow):
            batches.append(media.batch(part[0], kind, both))
        else:
            batches.append(_text_batch(model, part, kind, both, run.device))
        batches[-1].index = index
    if effort.block_gradients:
        count = min(BLOCK_GRADIENT_ROWS, len(calibration.rows) // 2)
        for batch in gradient_batches(run, gradient_parts(run, count, tokens=1)):
            batch.index += len(parts)
            batches.append(batch)
    return batches


class MediaBatcher:
    """A VILA tower is no part of the model, and is in memory only as long as this object."""

    def __init__(self, model: nn.Module, device: torch.device, shares_features: bool) -> None:
        self._model = model
        self._shares_features = shares_features
        self._device = device
        self._encoder: MediaEncoder | None = None

    def batch(self, row: ShownRow, kind: str | None, paired: bool) -> Batch:
        options: dict[str, Any] = {"use_cache": False}
        # Only what is predicted after the media is worth scoring.
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            options["logits_to_keep"] = max(1, row.text_tokens)
        run: Callable[[], Any]
        if isinstance(viewer := row.showing.viewer, VilaViewer):
            run = self._vila_run(row, viewer, options)
        else:
            read = functools.partial(_inputs, row, self._device, options)
            run = SharedRuns(self._model, read, 1 + paired, self._shares_features)
        mask = torch.ones(1, len(row), dtype=torch.bool, device=self._device)
        return Batch(run, mask, kind, paired)

    @torch.no_grad()
    def _vila_run(
        self, row: ShownRow, viewer: VilaViewer, options: dict[str, Any]
    ) -> Callable[[], Any]:
        if self._encoder is None:
            encoder = MediaEncoder(viewer.layout, viewer.settings)
            self._encoder = encoder.load(torch.float32, self._device)
        inputs = _inputs(row, self._device, options)
        features = self._encoder(inputs.pop("pixel_values"), inputs.pop("media_layout")).cpu()
        ids, mask = inputs.pop("input_ids"), inputs.pop("mm_token_type_ids")
        return functools.partial(_run_embedded, self._model, ids, mask, features, inputs)


def _inputs(row: ShownRow, device: torch.device, options: dict[str, Any]) -> dict[str, Any]:
    return row.prompt().inputs_on(device, torch.float32) | options


def _run_embedded(
    model: nn.Module, ids: Tensor, mask: Tensor, features: Tensor, options: dict[str, Any]
) -> Any:
    return model(inputs_embeds=embed(model, ids, mask, features.to(ids.device)), **options)
