"""Scoring one saved model on public benchmarks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from saliq.core.devices import explain_out_of_memory, resolve_device
from saliq.core.errors import ModelError, SettingsError
from saliq.evaluation.harness import Harness
from saliq.evaluation.memory import place_for
from saliq.evaluation.wikitext import Perplexity, perplexity, wikitext_test
from saliq.runtime.dtypes import default_dtype, parse_dtype
from saliq.runtime.loading import SavedModel

WIKITEXT = "wikitext"


@dataclass(frozen=True)
class TaskScores:
    """Each is `None` unless it was asked for. `harness` is lm-eval's own result."""

    wikitext: Perplexity | None
    harness: dict[str, Any] | None


def task_names(tasks: str | Sequence[str]) -> list[str]:
    given = tasks.split(",") if isinstance(tasks, str) else tasks
    if not (names := list(dict.fromkeys(filter(None, map(str.strip, given))))):
        raise SettingsError("--tasks names no task.")
    return names


def scoring_tokenizer(saved: SavedModel) -> PreTrainedTokenizerBase:
    saved.require_language_model()
    if (tokenizer := saved.tokenizer()) is None:
        raise ModelError(f"{saved.name} has no tokenizer, so it cannot be scored on text.")
    return tokenizer


def run_tasks(
    path: str | os.PathLike[str],
    tasks: str | Sequence[str],
    *,
    text: str | os.PathLike[str] | None = None,
    batch_size: int = 1,
    num_fewshot: int | None = None,
    limit: int | None = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    trust_remote_code: bool = False,
) -> TaskScores:
    """Score the model at `path`, quantized or not, on `wikitext` and on lm-eval's tasks.

    `text` is a file to use instead of downloading WikiText-2.
    """
    names = task_names(tasks)
    dtype, device = parse_dtype(dtype), resolve_device(device)
    saved = SavedModel(path, trust_remote_code)
    tokenizer = scoring_tokenizer(saved)
    others = [name for name in names if name != WIKITEXT]
    harness = Harness(others, batch_size, num_fewshot, limit) if others else None
    corpus = wikitext_test(Path(text) if text else None) if WIKITEXT in names else None
    dtype = dtype or default_dtype(saved.dtype, device, saved.root)
    model = saved.load_folder(dtype, place_for(saved, dtype, device))
    with explain_out_of_memory("scoring"):
        return TaskScores(
            None if corpus is None else perplexity(model, tokenizer, corpus),
            None if harness is None else harness.run(model, tokenizer),
        )
