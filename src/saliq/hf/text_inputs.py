"""The arguments with which a model reads rows of text."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig

from saliq.hf.auto_classes import is_encoder_decoder

Rows = Sequence[Sequence[int]]


def _padded(rows: Rows, device: torch.device | None) -> tuple[Tensor, Tensor]:
    longest = max(map(len, rows))
    ids = torch.tensor([[*row, *[row[-1]] * (longest - len(row))] for row in rows], device=device)
    mask = torch.arange(longest) < torch.tensor([[len(row)] for row in rows])
    return ids, mask.long().to(device)


def _first_token(config: PretrainedConfig, *names: str) -> int:
    holders = (config, config.get_text_config(decoder=True))
    for value in (getattr(holder, name, None) for name in names for holder in holders):
        if isinstance(token := value[0] if value and isinstance(value, list) else value, int):
            return token
    return 0


def row_length_for(config: PretrainedConfig, positions: int) -> int:
    """The tokens of a row that gives each block so many `positions`."""
    return 2 * (positions - 1) if is_encoder_decoder(config) else positions


def text_inputs(
    config: PretrainedConfig, rows: Rows, device: torch.device | None = None
) -> dict[str, Any]:
    """An encoder-decoder's encoder reads the first half of a row, and its decoder goes on with it.

    The halves are equally long, so that one mask is true of every tensor in either stack.
    """
    if not is_encoder_decoder(config):
        ids, mask = _padded(rows, device)
        return {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    end = _first_token(config, "eos_token_id", "pad_token_id")
    start = _first_token(config, "decoder_start_token_id", "bos_token_id", "pad_token_id")
    ids, mask = _padded([[*row[: len(row) // 2], end] for row in rows], device)
    rest, _ = _padded([[start, *row[len(row) // 2 : len(row) // 2 * 2]] for row in rows], device)
    return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": rest, "use_cache": False}
