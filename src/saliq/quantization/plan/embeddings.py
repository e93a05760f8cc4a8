"""`--embedding-bits`: packing the table in which tokens are looked up."""

from collections.abc import Collection
from dataclasses import replace

from torch import nn

from saliq.core.errors import SettingsError
from saliq.core.files import format_bytes
from saliq.formats.registry import MLX
from saliq.formats.vllm_names import is_embeddings
from saliq.hf.skeleton import vocabulary_tables
from saliq.quantization.plan.layers import Head, Plan
from saliq.recipe.settings import Recipe
from saliq.source.model import Source
from saliq.source.rotation.untying import untied

_PARTED_HEAD_BITS = 8


def _name(source: Source) -> str:
    table = vocabulary_tables(source.model)[0]
    name = next((name for name, module in source.model.named_modules() if module is table), "")
    if not (isinstance(table, nn.Embedding) and is_embeddings(name)):
        kind = type(source.model).__name__
        raise SettingsError(f"--embedding-bits cannot pack the embeddings of {kind}.")
    return name


def _sharing(source: Source) -> list[str]:
    """The other modules that have the embeddings' weight."""
    name = _name(source)
    return [
        own for tied in source.ties[f"{name}.weight"] if (own := tied.rpartition(".")[0]) != name
    ]


def ready_for_embeddings(source: Source, recipe: Recipe) -> tuple[Source, Recipe]:
    """Only MLX multiplies by packed embeddings. For the others, a tied head is packed apart."""
    if not _sharing(source) or (recipe.format == MLX.name and recipe.head_bits is None):
        return source, recipe
    source = untied(source)
    if others := _sharing(source):
        raise SettingsError(f"--embedding-bits cannot part the embeddings from {others[0]}.")
    source.notes = [*source.notes, "The head is untied from the embeddings, and packed apart."]
    return source, replace(recipe, head_bits=recipe.head_bits or _PARTED_HEAD_BITS)


def with_embeddings(source: Source, plan: Plan, bits: int, oversized: Collection[str]) -> Plan:
    name, heads = _name(source), _sharing(source)
    rows, width = source.model.get_parameter(plan.parameter(name)).shape
    floats = {layer: reason for layer, reason in plan.floats.items() if layer not in heads}
    plan = replace(plan, embeddings=Head(name, (rows, width), bits, bool(heads)), floats=floats)
    scheme, keys = plan.scheme_of(name), source.stored_keys([plan.parameter(name)])
    reason = plan.layout.obstacle(rows, width, scheme)
    if width % scheme.group_width(width):
        reason = f"their width of {width} is not a multiple of {scheme.group_size}"
    if keys.intersection(oversized):
        reason = "they are past float16's range"
    if reason:
        raise SettingsError(f"--embedding-bits cannot pack {name}, as {reason}.")
    packed = format_bytes(plan.layout.stored_bytes(rows, width, scheme))
    stored = format_bytes(sum(source.checkpoint.tensors[key].bytes for key in keys))
    note = f"The embeddings take {packed} at {bits} bits, in place of {stored}."
    return replace(plan, notes=[*plan.notes, note])
