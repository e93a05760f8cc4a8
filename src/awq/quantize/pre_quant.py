"""AWQ's search, and applying what it finds."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from awq import _work
from awq._arguments import calibration_of, scheme_of_config
from awq._search_cache import SearchCache, apply_clips, apply_scales
from saliq.core.errors import ModelError
from saliq.hf.linears import is_linear

_VILA_PREFIX = "llm."


def get_named_linears(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_modules() if is_linear(child)}


def get_blocks(model: nn.Module) -> nn.ModuleList:
    """The language model's layers."""
    language: Any = getattr(model, "llm", model)
    decoder = language.get_decoder() if hasattr(language, "get_decoder") else language
    for root in (decoder, language):
        if stacks := [stack for stack in root.modules() if isinstance(stack, nn.ModuleList)]:
            return max(stacks, key=_size)
    raise ModelError(f"{type(model).__name__} has no stack of blocks.")


def _size(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in (*module.parameters(), *module.buffers()))


@contextmanager
def search_in_cache(
    model: Any, device: Any = None, max_memory: Any = None, **settings: Any
) -> Iterator[dict[str, Any]]:
    """The results for a model or its folder. The work is kept until the block has used them."""
    from awq._search import search

    folder = _work.work_folder("search", model, settings)
    yield _work.resume(partial(search, model, folder, device=device, **settings), max_memory)
    _work.discard(folder)


def run_awq(
    model: nn.Module,
    enc: Any,
    w_bit: int,
    q_config: dict[str, Any],
    n_samples: int = 512,
    seqlen: int = 512,
    auto_scale: bool = True,
    mse_range: bool = True,
    calib_data: Any = "pileval",
) -> dict[str, Any]:
    """Search for scales and clips, apply them to `model`, and return them."""
    scheme = scheme_of_config(w_bit, q_config)
    if not auto_scale and not mse_range:
        return {"scale": [], "clip": []}
    with search_in_cache(
        getattr(model, "llm", model),
        bits=scheme.bits,
        group_size=scheme.group_size,
        symmetric=scheme.symmetric,
        scale=auto_scale,
        calib=_work.replayable(calibration_of(calib_data)),
        samples=n_samples,
        seq_len=seqlen,
        tokenizer=enc,
        trust_remote_code=type(model).__module__.startswith("transformers_modules."),
    ) as found:
        results = found if mse_range else found | {"clip": []}
        apply_awq(model, results)
    return results


def of_language_model(cache: SearchCache) -> SearchCache:
    """A VILA model's results apply whether they were made on its root or on its `llm`."""

    def local(name: str) -> str:
        return name.removeprefix(_VILA_PREFIX)

    return SearchCache(
        [(local(by), tuple(map(local, to)), scale) for by, to, scale in cache.scales],
        [(local(name), limits) for name, limits in cache.clips],
    )


def apply_awq(model: nn.Module, awq_results: dict[str, Any]) -> None:
    cache = of_language_model(SearchCache.parse(awq_results))
    language = getattr(model, "llm", model)
    apply_scales(language, cache.scales)
    apply_clips(language, cache.clips)
