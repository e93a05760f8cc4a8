"""How fast a model generates, measured through the engine."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import torch
from transformers import PretrainedConfig

from saliq import kernels
from saliq.core.devices import explain_out_of_memory
from saliq.core.errors import SettingsError
from saliq.engine.cache.manager import CacheSettings
from saliq.engine.core import Engine
from saliq.engine.request import Request
from saliq.engine.runners.fused import fast_path, obstacle_to_speed
from saliq.engine.sampling import SamplingParams
from saliq.hf.config import context_length
from saliq.layers.linear import PackedLinear
from saliq.runtime.dtypes import dtype_name

_MOST_TOKENS = 1 << 20
# A GPU captures a pass with prompts when it has met it a few times.
_WARM_UPS = {"cpu": 1, "cuda": 3}


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    new_tokens: int
    batches: Sequence[int]
    repeats: int
    sampling: SamplingParams = field(default_factory=lambda: SamplingParams(temperature=0))

    def check(self, config: PretrainedConfig) -> None:
        context, length = context_length(config), self.prompt_tokens + self.new_tokens
        if context is not None and length > context:
            raise SettingsError(
                f"--prompt-tokens and --new-tokens add up to {length:,}, "
                f"and the model's context is {context:,}."
            )
        if max(self.batches) * length > _MOST_TOKENS:
            raise SettingsError(f"A batch may have at most {_MOST_TOKENS:,} tokens in all.")


@dataclass(frozen=True)
class Rates:
    """Tokens a second, for all of a batch together. `overall` counts the prompt's time too."""

    batch: int
    prefill: float
    decode: float
    overall: float
    prefill_kernels: list[str]
    decode_kernels: list[str]


@dataclass(frozen=True)
class Speed:
    """`memory_bytes` is the GPU's peak, or on a CPU what the whole process holds at the end."""

    dtype: str
    first_token_seconds: float
    weight_bytes: int
    memory_bytes: int
    path: str
    rates: list[Rates]


def measure(model: Any, workload: Workload) -> Speed:
    """For `first_token_seconds` to mean much, `model` must be freshly loaded."""
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(model.device)
    with explain_out_of_memory("generating"):
        start = time.perf_counter()
        _seconds(_engine(model, workload, workload.batches[0]), workload, workload.batches[0], 1)
        first = time.perf_counter() - start
        rates = [_rates(model, workload, batch) for batch in workload.batches]
    weights = model.get_memory_footprint()
    return Speed(
        dtype_name(model.dtype), first, weights, _memory(model.device), _path(model), rates
    )


def _rates(model: Any, workload: Workload, batch: int) -> Rates:
    read, written = workload.prompt_tokens, workload.new_tokens
    engine = _engine(model, workload, batch)
    for _ in range(_WARM_UPS[model.device.type]):
        _seconds(engine, workload, batch, 3)
    runs = [_seconds(engine, workload, batch, written) for _ in range(workload.repeats)]
    prefills, totals = zip(*runs, strict=True)
    decodes = [total - prefill for prefill, total in runs]
    return Rates(
        batch,
        batch * read / statistics.median(prefills),
        batch * (written - 1) / statistics.median(decodes),
        batch * written / statistics.median(totals),
        _kernels(model, batch * read),
        _kernels(model, batch),
    )


def _engine(model: Any, workload: Workload, batch: int) -> Engine:
    """It neither reuses prompts nor guesses tokens, which repeats of random ones would flatter.

    All of a batch's prompts are one pass, so that prefill and decoding can be timed apart.
    """
    engine = Engine(model, None, batch, CacheSettings(reuses=False))
    engine.scheduler.max_tokens = batch * workload.prompt_tokens
    return engine


def _seconds(engine: Engine, workload: Workload, batch: int, written: int) -> tuple[float, float]:
    """Until the first token, and until the last."""
    # Tokens that stand for pictures come at either end of a vocabulary.
    vocabulary, read = (
        engine.runner.model.config.get_text_config().vocab_size,
        workload.prompt_tokens,
    )
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary // 4, vocabulary // 2, (batch, read), generator=random)
    sampling = replace(workload.sampling, max_new_tokens=written, ignore_eos=True)
    start, first = time.perf_counter(), 0.0
    for prompt in ids.tolist():
        engine.add(Request(prompt, sampling, read + written))
    while not engine.is_idle:
        for _, outcome in engine.step():
            if isinstance(outcome, Exception):
                raise outcome
            first = first or time.perf_counter() - start
    return first, time.perf_counter() - start


def _kernels(model: Any, rows: int) -> list[str]:
    packed = (one.packed for one in model.modules() if isinstance(one, PackedLinear))
    kinds = {weight.description: weight for weight in packed if not weight.tensors[0].is_meta}
    names = {kernels.kernel_name(weight, rows, model.dtype) for weight in kinds.values()}
    return sorted(names) or ["PyTorch"]


def _path(model: Any) -> str:
    if (path := fast_path(model)) is None:
        return f"ordinary: {obstacle_to_speed(model)}"
    kinds = {"Block": "blocks", "Attention": "attention", "Mlp": "MLPs", "Norm": "norms"}
    kinds |= {"Router": "routers", "Experts": "experts"}
    fused = [name for kind, name in kinds.items() if path.fused[f"Fused{kind}"]]
    parts = ["paged cache", "CUDA graphs"] if path.has_graphs else ["paged cache"]
    parts.append(f"{path.ops_name} ops")
    if path.fused["Int8Head"]:
        parts.append("8-bit head")
    return f"fast: {', '.join(parts)}" + (f"; fused {', '.join(fused)}" if fused else "")


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return psutil.Process().memory_info().rss
