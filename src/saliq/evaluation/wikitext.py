"""Perplexity on WikiText-2 (Merity et al., 2016), taken as quantization papers take it."""

import itertools
import logging
import math
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import pyarrow.parquet
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from saliq import kernels
from saliq.calibration import read_text
from saliq.core.errors import CalibrationError, ModelError, first_line
from saliq.evaluation.long_texts import pieces_of, token_runs
from saliq.hf.config import context_length
from saliq.hf.logits import logits_in_parts, positions_at_once

REPOSITORY = "Salesforce/wikitext"
TEST_FILE = "wikitext-2-raw-v1/test-00000-of-00001.parquet"
WINDOW = 2048
_logger = logging.getLogger("saliq")


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    windows: int
    length: int


def wikitext_test(file: Path | None = None) -> str:
    """The test rows joined by blank lines. `file` is a text that stands in for them."""
    if file is not None:
        return read_text(file)
    try:
        path = huggingface_hub.hf_hub_download(REPOSITORY, TEST_FILE, repo_type="dataset")
        return "\n\n".join(pyarrow.parquet.read_table(path)["text"].to_pylist())
    except Exception as error:  # The Hub client passes on its HTTP library's errors too.
        raise CalibrationError(
            f"WikiText-2 could not be fetched from the Hugging Face Hub ({first_line(error)}). "
            "`saliq eval MODEL --tasks wikitext --text FILE` scores a copy on this machine."
        ) from error


def _tokens(tokenizer: PreTrainedTokenizerBase, text: str) -> torch.Tensor:
    """With the special tokens that the tokenizer puts around any text."""
    framed = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = framed["input_ids"], framed["special_tokens_mask"]
    opening, closing = ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]
    runs = itertools.chain([opening], token_runs(tokenizer, pieces_of(text)), [closing])
    return torch.cat([torch.tensor(run, dtype=torch.long) for run in runs])


@torch.inference_mode()
@kernels.exact()
def perplexity(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str) -> Perplexity:
    """Over whole, separate windows of `text`, which has one start token, at its start."""
    length = min(WINDOW, context_length(model.config) or WINDOW)
    if length < WINDOW:
        _logger.warning("Windows hold %d tokens, the model's context, and not %d.", length, WINDOW)
    ids = _tokens(tokenizer, text)
    if (count := len(ids) // length) == 0:
        raise CalibrationError(f"The text has {len(ids)} tokens, too few for a window of {length}.")
    vocabulary = model.config.get_text_config().vocab_size
    if ids.max() >= vocabulary:
        raise ModelError(f"The tokenizer gives tokens past the model's {vocabulary:,}.")
    positions = positions_at_once(vocabulary)
    loss = torch.zeros((), dtype=torch.float64)
    for window in ids[: count * length].view(count, length).to(model.device):
        parts = logits_in_parts(model, window[:-1], positions)
        for logits, targets in zip(parts, window[1:].split(positions), strict=True):
            loss += torch.nn.functional.cross_entropy(
                logits.float(), targets, reduction="sum"
            ).cpu()
    result = float((loss / (count * (length - 1))).exp())
    if not math.isfinite(result):
        raise ModelError(
            "The perplexity is not finite: the model has damaged weights, or overflows this dtype."
        )
    return Perplexity(result, count, length)
