"""Running two models on the same tokens, and comparing what they predict."""

import gc
import math
import os
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from saliq import kernels
from saliq.core.devices import explain_out_of_memory, resolve_device
from saliq.core.divergence import Comparison
from saliq.core.errors import ModelError, SettingsError
from saliq.evaluation.memory import fit_together, place_for
from saliq.evaluation.scores import Evaluation, Score
from saliq.evaluation.streaming import streamed_logits
from saliq.evaluation.windows import SHORTEST_WINDOW, held_out_windows, text_windows
from saliq.hf.config import context_length
from saliq.hf.logits import logits_in_parts, positions_at_once
from saliq.runtime.dtypes import dtype_name, parse_dtype
from saliq.runtime.loading import SavedModel
from saliq.runtime.placement import Placement
from saliq.source.model import Source

# For each row, its logits in parts of `positions_at_once`.
Predictions = Generator[Iterable[Tensor], None, None]

_SHARE_BESIDE_A_STREAM = 0.5
_LARGEST_LOSS = math.log(sys.float_info.max)


def evaluate(
    path: str | os.PathLike[str],
    against: str | os.PathLike[str],
    *,
    text: str | os.PathLike[str] | None = None,
    windows: int = 12,
    length: int = 1024,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    stream: bool | None = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Score the model at `path` against its original, on the file `text` or on embedded documents.

    `dtype` defaults to float32 if both models fit in memory that way, and else to the original's.
    With `stream`, the original is read a block at a time, and runs in float32. That is the default
    if the two do not fit at all.
    """
    (evaluation,) = evaluate_each(
        [path],
        against,
        text=text,
        windows=windows,
        length=length,
        device=device,
        dtype=dtype,
        stream=stream,
        trust_remote_code=trust_remote_code,
    )
    return evaluation


def evaluate_each(
    paths: Sequence[str | os.PathLike[str]],
    against: str | os.PathLike[str],
    *,
    text: str | os.PathLike[str] | None = None,
    windows: int = 12,
    length: int = 1024,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    stream: bool | None = None,
    trust_remote_code: bool = False,
) -> list[Evaluation]:
    """As `evaluate`, for each of `paths` in turn, on the same tokens and in the same dtype.

    All are checked before the first is scored, and only one is in memory at a time.
    """
    if isinstance(paths, str | os.PathLike) or not paths:
        raise SettingsError(f"`paths` must be a list of one model or more, not {paths!r}.")
    if windows < 1:
        raise SettingsError(f"--windows must be at least 1, not {windows}.")
    if length < SHORTEST_WINDOW:
        raise SettingsError(f"--length must be at least {SHORTEST_WINDOW}, not {length}.")
    dtype, device = parse_dtype(dtype), resolve_device(device)
    *models, original = (SavedModel(name, trust_remote_code) for name in (*paths, against))
    tokenizer, *_ = (_shared_tokenizer(original, model) for model in models)
    length = min(length, *(context_length(m.config) or length for m in (original, *models)))
    if text is None:
        rows = held_out_windows(tokenizer, windows, length)
    else:
        rows = {"text": text_windows(Path(text), tokenizer, windows, length)}
    every_row = [row for kind in rows for row in rows[kind]]
    original.require_tokens([max(row) for row in every_row])

    def all_fit(dtype: torch.dtype) -> bool:
        return all(fit_together((original, model), dtype, device) for model in models)

    if stream is None:
        stream = original.scheme is None and not all_fit(dtype or original.dtype)
    # 16-bit arithmetic adds noise of its own to the KL.
    dtype = dtype or (torch.float32 if stream or all_fit(torch.float32) else original.dtype)
    in_one_file = original.checkpoint if original.is_gguf else None
    inputs, evaluations = [row[:-1] for row in every_row], []
    for model in models:
        place: torch.device | Placement = device
        if stream:
            source = Source(original.folder, trust_remote_code, checkpoint=in_one_file)
            expected = _streamed_predictions(source, device, inputs)
            place = place_for(model, dtype, device, _SHARE_BESIDE_A_STREAM)
        else:
            expected = _predictions(original, dtype, device, inputs)
        with explain_out_of_memory("scoring"):
            sums = _compare(expected, _predictions(model, dtype, place, inputs), rows)
        evaluation = Evaluation(
            **vars(_score(sum(sums.values(), Comparison()))),
            by_kind={kind: _score(sums[kind]) for kind in sums} if text is None else {},
            windows=len(every_row),
            length=max(map(len, every_row)),
            dtype=dtype_name(dtype),
            device=str(device),
            streamed=stream,
            bytes=model.stored_bytes,
        )
        evaluations.append(evaluation)
        if len(evaluations) < len(models):
            gc.collect()  # A model's hooks refer back to it.
    return evaluations


def _agree(first: dict[str, int], second: dict[str, int], models: Sequence[SavedModel]) -> bool:
    if not any(model.is_gguf for model in models):
        return first == second
    # Such a file has a token for each row of the embeddings, and spells a few in its own way.
    tokens = [{index: token for token, index in own.items()} for own in (first, second)]
    shared = tokens[0].keys() & tokens[1].keys()
    return sum(tokens[0][index] != tokens[1][index] for index in shared) <= len(shared) // 100


def _shared_tokenizer(original: SavedModel, quantized: SavedModel) -> PreTrainedTokenizerBase:
    pair = (original, quantized)
    for model in pair:
        model.require_language_model()
    tokenizers = [tokenizer for model in pair if (tokenizer := model.tokenizer()) is not None]
    names = f"{original.name} and {quantized.name}"
    if not tokenizers:
        raise ModelError(f"{names} have no tokenizer, so they cannot be scored on text.")
    if original.vocabulary_size != quantized.vocabulary_size:
        difference = f"{original.vocabulary_size:,} and {quantized.vocabulary_size:,} tokens"
    elif not _agree(tokenizers[0].get_vocab(), tokenizers[-1].get_vocab(), pair):
        difference = "their tokenizers disagree"
    else:
        return tokenizers[0]
    raise ModelError(
        f"{names} have different vocabularies ({difference}). "
        "--against takes the model that was quantized."
    )


def _predictions(
    saved: SavedModel,
    dtype: torch.dtype,
    place: torch.device | Placement,
    rows: list[list[int]],
) -> Predictions:
    model, positions = saved.load_folder(dtype, place), positions_at_once(saved.vocabulary_size)
    for row in rows:
        yield logits_in_parts(model, torch.tensor(row, device=model.device), positions)


def _streamed_predictions(
    source: Source, device: torch.device, rows: list[list[int]]
) -> Predictions:
    for logits in streamed_logits(source, rows, device):
        yield logits.split(positions_at_once(source.config.get_text_config().vocab_size))


@torch.no_grad()
@kernels.exact()
def _compare(
    original: Predictions, quantized: Predictions, rows: dict[str, list[list[int]]]
) -> dict[str, Comparison]:
    sums = {kind: Comparison() for kind in rows}
    with closing(original), closing(quantized):
        for kind in rows:
            for row in rows[kind]:
                targets = torch.tensor(row[1:])
                for actual, expected in zip(next(quantized), next(original), strict=True):
                    sums[kind].add(expected, actual.to(expected.device), targets[: len(actual)])
                    targets = targets[len(actual) :]
    return sums


def _score(sums: Comparison) -> Score:
    totals = (sums.loss, sums.original_loss, sums.divergence)
    if not all(total / sums.tokens < _LARGEST_LOSS for total in totals):
        raise ModelError(
            "The scores are not finite: a model has damaged weights, or overflows this dtype. "
            "In the second case, --dtype float32 helps."
        )
    return Score(sums.tokens, sums.perplexity, sums.original_perplexity, sums.kl, sums.top1)
