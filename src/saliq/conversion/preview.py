"""A result's configuration, and what the engines will make of it, before any of it is written."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from saliq.conversion import joined_experts
from saliq.conversion.contents import Contents, Headers, divisor_header
from saliq.conversion.engines import Finding, examine
from saliq.conversion.engines.scheme_rules import expanded_to_another_dtype
from saliq.conversion.layer_map import LayerMap
from saliq.conversion.tensors import divisor_keys, expected_divisors, has_divisors
from saliq.core.errors import SettingsError
from saliq.core.names import CONFIG_FILE, STOP_KEY
from saliq.formats import cache_scales, mlx
from saliq.formats.compressed_tensors import UNPACK_KEY
from saliq.formats.format import Format
from saliq.formats.mlx_config import older_names
from saliq.formats.names import ENGINE_NAMES
from saliq.formats.quant_config import ENTRY_KEY, parse_entry
from saliq.formats.registry import MLX
from saliq.formats.vllm_names import experts_of
from saliq.schemes.base import Scheme


@dataclass(frozen=True)
class Preview:
    config: dict[str, Any]  # the content of config.json
    obstacles: dict[str, Finding]  # for each engine that will not run the result, the first reason
    cpu_obstacle: Finding | None  # why stock transformers will run it only on a GPU

    def reason(self, engine: str) -> str:
        return self.obstacles[engine].said_of(ENGINE_NAMES[engine])

    def verdicts(self) -> dict[str, dict[str, Any]]:
        """As reports and conversion records keep them."""
        problems = {engine: finding.problem for engine, finding in self.obstacles.items()}
        return {e: {"loads": e not in problems, "problem": problems.get(e)} for e in ENGINE_NAMES}

    def check(self, format: Format, target: str | None) -> None:
        """Refuse what the `target` cannot load, and what would go wrong in vLLM without a word."""
        for engine, finding in self.obstacles.items():
            if engine == target or finding.is_silent:
                raise SettingsError(
                    f"As {format.name}, the result would not run in {ENGINE_NAMES[engine]}. "
                    f"{finding.problem} Choose other options{_or_no_target(finding)}."
                )


def _or_no_target(finding: Finding) -> str:
    return "" if finding.is_silent else ", or leave out --target to write it all the same"


def untied(config: dict[str, Any]) -> dict[str, Any]:
    """Some multimodal models keep the setting in a part's own configuration too."""
    change, text = {"tie_word_embeddings": False}, config.get("text_config")
    return config | change | ({"text_config": text | change} if isinstance(text, dict) else {})


def float_config(source: Contents, layer_map: LayerMap) -> dict[str, Any]:
    """The result's configuration, without an entry."""
    stale = (STOP_KEY, mlx.CONFIG_KEY) if source.format is MLX else (STOP_KEY,)
    config = {key: value for key, value in source.location.config.items() if key not in stale}
    return untied(config) if layer_map.has_packed_head else config


def _entry(
    source: Contents,
    layer_map: LayerMap,
    format: Format,
    schemes: Mapping[str, Scheme],
    target: str | None,
) -> dict[str, Any]:
    # Experts do not count, as a pattern can name them all.
    linears = [scheme for layer, scheme in schemes.items() if not experts_of(layer)]
    usual = Counter(linears or schemes.values()).most_common(1)[0][0]
    packed, floats = layer_map.packed_modules(), layer_map.float_modules()
    entry = format.make_entry(usual, packed, floats, layer_map.named(usual, schemes))
    if layer_map.has_packed_head and not format.names_head:
        entry["lm_head"] = True
    if source.has_fp8_cache:
        entry[cache_scales.KEY] = cache_scales.scheme_of(source.checkpoint.tensors)
    may_unpack = format.transformers.keeps_layers and target != "vllm"
    if may_unpack and layer_map.can_unpack(schemes):
        is_mistyped = expanded_to_another_dtype(source.location.config, layer_map, schemes)
        if is_mistyped or layer_map.unloadable(keeps_class=True):
            entry[UNPACK_KEY] = True
    return entry


def _float_tensors(source: Contents, format: Format, target: str | None) -> Headers:
    tensors = {key: source.checkpoint.tensors[key] for key in source.float_keys}
    if has_divisors(format, target):
        lengths = expected_divisors(source)
        tensors = {key: divisor_header(n, source.folder) for key, n in lengths.items()} | tensors
    else:
        for key in divisor_keys(source):
            del tensors[key]
    return Headers(tensors, source.checkpoint)


def with_stop(config: dict[str, Any], obstacle: Finding) -> dict[str, Any]:
    """transformers takes missing weights for new ones, and computes with random values.

    It stops at a name for its weights' file that is no such name, and shows the text. No other
    engine reads that key.
    """
    reason = obstacle.said_of("stock transformers")
    return config | {STOP_KEY: f"none, since {reason} saliq.load loads this model."}


def preview(
    source: Contents,
    layer_map: LayerMap,
    format: Format,
    schemes: Mapping[str, Scheme],
    target: str | None,
) -> Preview:
    """Of `source`, written in a `format` that has an entry, with these `schemes`."""
    config = float_config(source, layer_map)
    entry = _entry(source, layer_map, format, schemes, target)
    entry_file = source.folder / CONFIG_FILE
    location = replace(source.location, config=config, entry=entry, entry_file=entry_file)
    floats, declared = _float_tensors(source, format, target), parse_entry(entry, CONFIG_FILE)
    result = Contents(location, floats, declared, format, source.layers, schemes, floats.tensors)
    result.has_joined_experts = joined_experts.are_joined(config, format, schemes)
    found = examine(result, layer_map)
    obstacles = {
        engine: next((finding for finding in fatal if finding.is_silent), fatal[0])
        for engine, findings in found.items()
        if (fatal := [finding for finding in findings if finding.fatal])
    }
    config = config | {ENTRY_KEY: entry}
    if format is MLX:
        config |= older_names(config) | {mlx.CONFIG_KEY: entry}
    if obstacle := obstacles.get("transformers"):
        config = with_stop(config, obstacle)
    cpu_obstacle = next((finding for finding in found["transformers"] if finding.needs_gpu), None)
    return Preview(config, obstacles, cpu_obstacle)
