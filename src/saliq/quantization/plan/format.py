"""Choosing a result's format before the first block, by what the engines will make of it."""

from collections.abc import Iterator
from dataclasses import replace

from saliq.conversion import llama_cpp
from saliq.conversion.preview import Preview
from saliq.core.errors import SettingsError
from saliq.formats import mlx
from saliq.formats.format import Format
from saliq.formats.names import ENGINE_NAMES, default_format
from saliq.formats.registry import COMPRESSED_TENSORS, FORMATS, GGUF, GPTQ, MLX, check_widths
from saliq.formats.vllm_names import REORDERING_TYPES, leaf
from saliq.hf.cache_hooks import caching_attentions
from saliq.quantization.plan.forecast import Forecast, sizes_and_schemes
from saliq.quantization.plan.layers import FOR_VLLM, Plan
from saliq.recipe.settings import Recipe
from saliq.source.model import Source


def _candidates(plan: Plan, recipe: Recipe, is_reordered: bool) -> Iterator[Plan]:
    """The most usual first. Zero points lower the error, so they are given up last."""
    usual = GGUF.name if recipe.mix else default_format(recipe.is_plain_awq)
    names = [recipe.format] if recipe.format else [usual, COMPRESSED_TENSORS.name]
    for name in dict.fromkeys(names):
        candidate, format = replace(plan, format=name), FORMATS[name]
        if not plan.scheme.is_plain:
            yield candidate
            continue
        if recipe.symmetric is None and format.prefers_symmetric:
            yield replace(candidate, scheme=replace(plan.scheme, symmetric=True))
            continue
        yield candidate
        if recipe.symmetric is None and format.transformers.loads_experts and plan.experts:
            yield replace(candidate, has_symmetric_experts=True)
        if recipe.symmetric is None and is_reordered and format is COMPRESSED_TENSORS:
            yield replace(candidate, scheme=replace(plan.scheme, symmetric=True))
    if recipe.format is None and plan.experts:  # vLLM stops at this, if it misreads all the others.
        yield replace(plan, format=GPTQ.name)


def _described(plan: Plan) -> str:
    if not plan.scheme.is_plain:
        return plan.format
    if plan.has_symmetric_experts:
        return f"{plan.format}, with no zero points in the experts"
    return f"{plan.format}, with no zero points" if plan.scheme.symmetric else plan.format


def _check_cache(source: Source, format: Format) -> None:
    if not format.has_cache_scales:
        raise SettingsError(f"--kv-cache needs the format compressed-tensors, not {format.name}.")
    if not any(caching_attentions(block.module) for block in source.blocks):
        raise SettingsError(
            f"--kv-cache needs attention with a k_proj or a qkv_proj, which "
            f"{type(source.model).__name__} lacks."
        )


def _limits(source: Source, plan: Plan, recipe: Recipe) -> list[str]:
    """Refuses a format that cannot hold the result. Returns what to say aloud."""
    format = FORMATS[plan.format]
    layers, schemes = sizes_and_schemes(source, plan)
    recipe = replace(recipe, format=format.name)
    check_widths(format, recipe.widths)
    notes = format.check_layers(layers, schemes)
    if recipe.kv_cache:
        _check_cache(source, format)
    if format is MLX:
        mlx.check_model_type(source.config.model_type)
    if format is GGUF:
        trust = source.trust_remote_code
        notes += llama_cpp.gguf_file(source.config, source.folder, source.side_files, trust).notes
    if recipe.target_bits is not None:  # Any layer may yet get any width.
        tables = [source.module_key(table.name) for table in plan.outer]
        layers = {layer: size for layer, size in layers.items() if layer not in tables}
        for bits in sorted(recipe.block_widths):
            notes += format.check_layers(layers, dict.fromkeys(layers, plan.scheme.at(bits)))
    return list(dict.fromkeys(notes))


def _failures(preview: Preview, engines: list[str]) -> list[bool]:
    """Sorts the best first. An engine that goes wrong without a word is worse than any refusal."""
    is_silent = any(finding.is_silent for finding in preview.obstacles.values())
    needs_gpu = "transformers" in engines and preview.cpu_obstacle is not None
    return [is_silent, *(engine in preview.obstacles for engine in engines), needs_gpu]


def _why(tried: list[tuple[Plan, Preview]], plan: Plan, preview: Preview, recipe: Recipe) -> str:
    loading = [name for engine, name in ENGINE_NAMES.items() if engine not in preview.obstacles]
    verb = "load" if len(loading) > 1 else "loads"
    sentences = [f"Format {_described(plan)}: {' and '.join(loading) or 'only saliq'} {verb} it."]
    first, first_preview = tried[0]
    if recipe.format is None and not (recipe.is_plain_awq or recipe.scheme or recipe.kv_cache):
        sentences.append("AWQ holds only 4 bits, and no packed table that transformers takes.")
    if cured := sorted(first_preview.obstacles.keys() - preview.obstacles.keys()):
        tried_as = first.format if first.format != plan.format else "it is with zero points"
        sentences.append(f"As {tried_as}, {first_preview.reason(cured[0])}")
    elif first is not plan and first_preview.cpu_obstacle:
        sentences.append(f"As {first.format}, {first_preview.cpu_obstacle.problem}")
    for engine, finding in preview.obstacles.items():
        sentences.append(f"{ENGINE_NAMES[engine]} will stop with an error. {finding.problem}")
    return " ".join(sentences)


def with_format(source: Source, plan: Plan, recipe: Recipe) -> Plan:
    """The first layout that runs in both engines, or in the target. Failing that, vLLM wins."""
    candidates = list(_candidates(plan, recipe, source.config.model_type in REORDERING_TYPES))
    notes = _limits(source, candidates[0], recipe)
    if not (format := FORMATS[candidates[0].format]).has_entry or format.runner:
        return replace(candidates[0], notes=[*plan.notes, *notes])
    engines = [recipe.target] if recipe.target else list(ENGINE_NAMES)
    if recipe.target_bits is not None and not recipe.target:
        engines = ["vllm"]  # transformers takes experts of one width only.
    forecast, tried = Forecast(source, plan), []
    for candidate in candidates:
        try:
            _limits(source, candidate, recipe)
        except SettingsError:
            continue
        tried.append((candidate, forecast.preview(candidate, recipe.target)))
        if not any(_failures(tried[-1][1], engines)):
            break
    chosen, preview = min(tried, key=lambda pair: _failures(pair[1], engines))
    preview.check(FORMATS[chosen.format], recipe.target)
    return replace(chosen, notes=[*plan.notes, _why(tried, chosen, preview, recipe), *notes])


def settled(recipe: Recipe, plan: Plan) -> Recipe:
    """With what was left to saliq filled in."""
    if plan.mix:
        return replace(recipe, format=plan.format)
    symmetric = "experts" if plan.has_symmetric_experts else plan.scheme.symmetric
    for_vllm = {leaf(name) for name, reason in plan.floats.items() if reason == FOR_VLLM}
    return replace(
        recipe,
        bits=recipe.bits if plan.scheme.is_plain else plan.scheme.bits,
        group_size=plan.scheme.group_size,
        format=plan.format,
        symmetric=symmetric,
        skip=(*recipe.skip, *for_vllm),
    )
