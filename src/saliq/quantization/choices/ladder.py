"""The settings that an engine runs a model in, from the least error to the most."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from saliq.core.errors import SettingsError
from saliq.core.files import format_bytes
from saliq.formats.registry import GGUF
from saliq.hf.auto_classes import is_encoder_decoder
from saliq.hf.config import context_length
from saliq.quantization.choices.engine_memory import cache_bytes, needed_bytes
from saliq.quantization.memory.disk import weights_bytes
from saliq.quantization.plan.format import with_format
from saliq.quantization.plan.layers import Plan, make_plan
from saliq.quantization.plan.mix import with_usual_types
from saliq.recipe.fit import USUAL_CONTEXT, Fit
from saliq.recipe.settings import Recipe, flag
from saliq.schemes import STANDARD_GROUP_SIZES, WIDTHS, MixName
from saliq.schemes.base import Scheme
from saliq.schemes.ggml import GgmlScheme
from saliq.source.model import Source

# What the solver leaves of a layer's output error, as in `schemes.ggml`, by bits and by group size.
_BY_BITS = {2: 17.0, 3: 4.0, 4: 1.0, 5: 0.24, 6: 0.058, 8: 0.0046}
_BY_GROUP = {16: 0.72, 32: 0.66, 64: 0.84, 128: 1.0}  # Only NVFP4 has 16.
_WITHOUT_GROUPS = 1.4
_OF_AN_8_BIT_HEAD = 1.01  # a guess, which ranks it just behind the same with a float head
_MARLINS_FIRST = 75
_FORMATS: dict[str, dict[str, Any]] = {
    "vllm": {"target": "vllm"},
    "transformers": {"target": "transformers", "format": "awq"},  # It expands compressed-tensors.
    "mlx": {"format": "mlx"},
}
_HEADER_BYTES_A_TOKEN = 36  # GGUF's vocabulary, with its merges


@dataclass(frozen=True)
class Choice:
    options: Mapping[str, Any]
    error: float  # estimated, where 4 bits in groups of 128 have 1
    file_bytes: int
    needed_bytes: int

    @property
    def flags(self) -> str:
        return " ".join(f"{flag(name)} {value}" for name, value in self.options.items())


def _error(scheme: Scheme) -> float:
    if isinstance(scheme, GgmlScheme):
        return scheme.error * _BY_GROUP[32]
    return _BY_BITS[scheme.bits] * _BY_GROUP.get(scheme.group_size, _WITHOUT_GROUPS)


class Ladder:
    """`beside` are the bytes of a tower that is no part of the `source`."""

    def __init__(self, source: Source, recipe: Recipe, fit: Fit, beside: int = 0) -> None:
        self._source, self._fit, self._beside = source, fit, beside
        self._recipe = replace(recipe, **_FORMATS.get(fit.engine, {}))
        limit = context_length(source.config)
        self.context = fit.context or min(USUAL_CONTEXT, limit or USUAL_CONTEXT)
        is_fp8 = recipe.kv_cache is not None
        self.cache_bytes = cache_bytes(source.config, self.context, fit.engine, is_fp8)
        self._refusals: list[SettingsError] = []
        if fit.engine == "vllm" and (fit.capability or _MARLINS_FIRST) < _MARLINS_FIRST:
            raise SettingsError("vLLM's kernels need Turing or later. Try --engine llama.cpp.")
        found = [choice for options in self._options() if (choice := self._choice(options))]
        if not found:
            raise self._refusals[0]
        self._all = sorted(found, key=lambda choice: (choice.error, choice.needed_bytes))

    def _options(self) -> Iterator[dict[str, Any]]:
        engine = self._fit.engine
        if engine == "llama.cpp":
            yield from ({"scheme": mix} for mix in get_args(MixName))
            return
        has_a_head = engine != "transformers" and not self._source.model.all_tied_weights_keys
        for bits in [4] if engine == "transformers" else WIDTHS:
            for size in STANDARD_GROUP_SIZES if bits < 8 else [None]:
                options = {"bits": bits} | ({"group_size": size} if size else {})
                yield options
                if has_a_head:
                    yield options | {"head_bits": 8}
        if engine == "vllm" and self._fit.capability:
            yield {"scheme": "nvfp4a16"}

    def _plan(self, options: Mapping[str, Any]) -> Plan:
        plan = make_plan(self._source, replace(self._recipe, **options))
        return with_usual_types(self._source, plan) if plan.mix else plan

    def _choice(self, options: Mapping[str, Any], error: float | None = None) -> Choice | None:
        source = self._source
        try:
            plan = self._plan(options)
        except SettingsError as refusal:  # Such as a group size that does not divide the inputs.
            self._refusals.append(refusal)
            return None
        if error is None:
            counts = {name: math.prod(shape) for name, shape in plan.packed.items()}
            error = sum(n * _error(plan.scheme_of(name)) for name, n in counts.items())
            error *= (_OF_AN_8_BIT_HEAD if "head_bits" in options else 1) / sum(counts.values())
        stored = weights_bytes(source, plan) + self._beside
        loaded = stored - sum(
            source.checkpoint.tensors[key].bytes for key in source.unloaded_keys()
        )
        if plan.layout is GGUF.layout:
            stored = loaded + _HEADER_BYTES_A_TOKEN * source.config.get_text_config().vocab_size
        needed = needed_bytes(
            source.config, self.context, self._fit.engine, loaded + self.cache_bytes
        )
        return Choice(options, error, stored, needed)

    @property
    def rungs(self) -> list[Choice]:
        """Each takes less memory than all with less error, or is what no flags would give."""
        usual = next(filter(None, (self._plain(4, size) for size in STANDARD_GROUP_SIZES)), None)
        kept, least = [], math.inf
        for choice in self._all:
            if choice.needed_bytes < least or choice is usual:
                kept.append(choice)
            least = min(least, choice.needed_bytes)
        return kept

    def _plain(self, bits: int, size: int) -> Choice | None:
        return next((c for c in self._all if c.options == {"bits": bits, "group_size": size}), None)

    def _between(self, memory: int, bits: int, size: int) -> Choice | None:
        """Some layers at `bits` and the others wider, in all of `memory`."""
        if (low := self._plain(bits, size)) is None or low.needed_bytes > memory:
            return None
        wider = WIDTHS[WIDTHS.index(bits) + 1]
        plan = self._plan(low.options)
        stored = sum(plan.layout.stored_bytes(*s, plan.scheme) for s in plan.packed.values())
        least = 8 * stored / sum(map(math.prod, plan.packed.values()))
        for twentieths in range(int(20 * (wider - bits)) - 1, 0, -1):
            target = math.floor(20 * least + twentieths) / 20
            # As if all layers mattered alike, which the measured choice then betters.
            share = (target - least) / (wider - bits)
            error = low.error * (1 - share + share * _BY_BITS[wider] / _BY_BITS[bits])
            options = {"target_bits": target, "min_bits": bits, "group_size": size}
            more = (target - least) / least * stored
            if low.needed_bytes + more <= memory:
                found = self._choice(options, error)
                if found is None or found.needed_bytes <= memory:
                    return found
        return None

    def _runs(self, choice: Choice) -> bool:
        try:
            with_format(self._source, self._plan(choice.options), self.recipe_for(choice))
        except SettingsError as refusal:
            self._refusals.insert(0, refusal)
            return False
        return True

    def recipe_for(self, choice: Choice) -> Recipe:
        return replace(self._recipe, **choice.options)

    def best(self, may_measure: bool) -> Choice:
        """Within the memory. Only if it `may_measure` can layers have several widths."""
        memory, engine = self._fit.memory, self._fit.engine
        assert memory is not None
        choices = [choice for choice in self._all if choice.needed_bytes <= memory]
        has_widths = engine in ("vllm", "saliq", "mlx") and not is_encoder_decoder(
            self._source.config
        )
        has_the_widest = any(choice.options.get("bits") == WIDTHS[-1] for choice in choices)
        if may_measure and has_widths and not has_the_widest:
            grids = itertools.product(WIDTHS[:-1], STANDARD_GROUP_SIZES)
            choices += filter(None, (self._between(memory, *grid) for grid in grids))
        choices.sort(key=lambda choice: choice.error)
        if best := next(filter(self._runs, choices), None):
            return best
        by_size = sorted(self._all, key=lambda choice: choice.needed_bytes)
        if (least := next(filter(self._runs, by_size), None)) is None:
            raise self._refusals[0]
        raise SettingsError(
            f"In {format_bytes(memory)}, {engine} cannot run this model with {self.context:,} "
            f"tokens of context. The least that would do is {_rounded_up(least.needed_bytes)}, "
            f"with {least.flags}. The KV cache takes {format_bytes(self.cache_bytes)} of that, and "
            "--context makes it smaller."
        )

    def described(self, choice: Choice) -> str:
        limits = {"vllm": "--max-model-len", "llama.cpp": "--ctx-size", "saliq": "--max-context"}
        option = limits.get(self._fit.engine)
        return (
            f"For {self._fit.engine} in {format_bytes(self._fit.memory or 0)}: {choice.flags}. "
            f"The files take {format_bytes(choice.file_bytes)}, and a KV cache of "
            f"{self.context:,} tokens {format_bytes(self.cache_bytes)}. With the engine's reserve, "
            f"it needs about {format_bytes(choice.needed_bytes)}."
            + (f" Serve it with {option} {self.context}." if option else "")
        )


def _rounded_up(count: int) -> str:
    """So that it can be given to --fit."""
    return f"{math.ceil(100 * count / (1 << 30)) / 100:g}GiB"
