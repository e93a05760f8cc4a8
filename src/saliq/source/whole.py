"""A source with all its weights in memory, writing text."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from saliq.core.errors import ModelError, SaliqError, first_line
from saliq.core.files import read_json
from saliq.hf.skeleton import dtype_plan, language_part, lent
from saliq.hf.tiled_attention import stacked_decoding
from saliq.source.model import Source

_MEDIA_TOKEN = re.compile(r"(image|video|audio|vision)\w*_token_(id|index)")
_PROBE_TOKENS = (4, 12)


def can_write(source: Source) -> bool:
    return language_part(source.model).can_generate()


def stop_tokens(source: Source) -> set[int]:
    declared = [getattr(source.config.get_text_config(), "eos_token_id", None)]
    if file := source.side_files.get(GENERATION_CONFIG_NAME):
        declared.append(read_json(file).get("eos_token_id"))
    listed = (value if isinstance(value, list) else [value] for value in declared)
    return {token for tokens in listed for token in tokens if isinstance(token, int)}


def media_tokens(source: Source) -> set[int]:
    """Those that stand for a picture or a sound, which a text has none of."""
    settings = vars(language_part(source.model).config).items()
    return {v for name, v in settings if _MEDIA_TOKEN.fullmatch(name) and isinstance(v, int)}


@contextlib.contextmanager
def whole_model(
    source: Source, device: torch.device, dtype: torch.dtype
) -> Iterator[PreTrainedModel]:
    """Read a block at a time, so that the host never holds a model that is bound for a GPU."""
    model = source.build(source.stored_config)
    planned = dtype_plan(model, dtype)
    tensors = {name: b.to(device) for name, b in model.named_buffers(remove_duplicate=False)}

    def placed(name: str, tensor: Tensor) -> Tensor:
        # A CPU's LayerNorm takes inputs of any type with float32 gains, and only with those.
        is_norm = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.LayerNorm)
        own = torch.float32 if is_norm else planned(name) or dtype
        return tensor.to(device, own if tensor.is_floating_point() else None)

    for names in (source.outer_names(), *(source.block_names(b).values() for b in source.blocks)):
        read = source.read(list(names))
        distinct = {id(tensor): (name, tensor) for name, tensor in read.items()}
        moved = {key: placed(*entry) for key, entry in distinct.items()}
        tensors |= {name: moved[id(tensor)] for name, tensor in read.items()}
    del read, distinct, moved
    part = language_part(model)
    part.generation_config = GenerationConfig()  # The model's own would stop, penalise and cut off.
    if (head := part.get_output_embeddings()) is not None:
        # For a prompt's last tokens as a view, a CPU would copy the head once for every row.
        head.register_forward_pre_hook(lambda _, given: (given[0].contiguous(), *given[1:]))
    # Tables that the skeleton computed are float32, whatever they meet.
    mixing = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    with lent(model, tensors), mixing, stacked_decoding(), torch.inference_mode():
        yield part


def continue_rows(model: Any, rows: Tensor, length: int, choose: Callable[[Tensor], Tensor]) -> Any:
    """Lengthen `rows` by what `choose` makes of the logits. Returns the cache."""

    def dictate(_: Tensor, scores: Tensor) -> Tensor:
        chosen = choose(scores)
        return torch.zeros_like(scores).scatter_(1, chosen[:, None], 1.0)

    settings = GenerationConfig(
        max_new_tokens=length - rows.shape[1], use_cache=True, return_dict_in_generate=True
    )
    try:
        output = model.generate(
            input_ids=rows,
            attention_mask=torch.ones_like(rows),
            generation_config=settings,
            logits_processor=LogitsProcessorList([dictate]),
        )
    except (SaliqError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Model classes raise whatever they like.
        raise ModelError(
            f"--calib self needs {type(model).__name__} to generate text, which fails: "
            f"{first_line(error)}"
        ) from error
    return [value for name, value in output.items() if name != "sequences"]  # Its name varies.


def _bytes_in(value: Any, depth: int = 6) -> int:
    if isinstance(value, Tensor):
        return value.nbytes
    parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    found = parts.values() if isinstance(parts, dict) else parts
    return sum(_bytes_in(part, depth - 1) for part in found) if depth else 0


def cache_bytes(model: PreTrainedModel, token: int, length: int) -> int:
    """Of one row, from how a short one's grows: caches hold keys, states, latents or all three."""
    start, (few, more) = torch.tensor([[token]], device=model.device), _PROBE_TOKENS
    small, large = (
        _bytes_in(continue_rows(model, start.repeat(1, n), n + 1, lambda _: start[0]))
        for n in _PROBE_TOKENS
    )
    return small + (large - small) * max(length - few, 0) // (more - few)
