"""`--vision int4` and `int8`: which of a vision tower's linears are packed."""

import re
from collections.abc import Collection
from dataclasses import replace

from saliq.core.errors import SettingsError
from saliq.core.files import format_bytes
from saliq.formats.vllm_names import TOWER_TILE
from saliq.hf.linears import linear_shape
from saliq.hf.skeleton import tower_of
from saliq.quantization.plan.layers import OUTSIDE, Head, Plan
from saliq.recipe.settings import Recipe
from saliq.source.model import Source
from saliq.vision.viewers import can_see

_IN_A_BLOCK = re.compile(r"\.\d+\.")
# Pictures are taken until there are so many of them, and so many patches.
LEAST_PICTURES, TOWER_TOKENS = 4, 1 << 15
_VALUES_A_PATCH = 2 * 3  # as a multiple of the widest layer, in both streams


def peak_bytes(plan: Plan) -> int:
    """Of solving the tower, beyond its float weights."""
    widest = max((max(layer.shape) for layer in plan.tower), default=0)
    codes = sum(layer.shape[0] * layer.shape[1] for layer in plan.tower)
    return codes + 4 * widest * (_VALUES_A_PATCH * TOWER_TOKENS + 6 * widest)


def with_tower(source: Source, plan: Plan, recipe: Recipe, oversized: Collection[str]) -> Plan:
    bits, tower, kind = recipe.tower_bits, tower_of(source.model), type(source.model).__name__
    assert bits is not None
    if tower is None or not can_see(source.folder, source.trust_remote_code):
        raise SettingsError(f"--vision {recipe.vision} has no use: {kind} has no vision tower.")
    inner = set(tower.modules())
    modules = {name: module for name, module in source.model.named_modules() if module in inner}
    floats, layers, misfits = dict(plan.floats), [], 0
    for name in modules:
        if floats.get(name) != OUTSIDE or not _IN_A_BLOCK.search(name):
            continue
        shape, weight = linear_shape(modules[name]), plan.parameter(name)
        unit = max(TOWER_TILE, plan.scheme.group_size)
        if shape[0] % TOWER_TILE or shape[1] % unit:
            floats[name] = f"its shape is no multiple of {TOWER_TILE} by {unit}"
            misfits += 1
        elif source.stored_keys([weight]).isdisjoint(oversized):
            layers.append(Head(name, shape, bits, is_tied=False))
            del floats[name]
    if not layers:
        raise SettingsError(
            f"--vision {recipe.vision} finds nothing to pack in {kind}'s tower. A layer needs a "
            f"multiple of {TOWER_TILE} outputs, and whole groups of inputs: see --group-size."
        )
    plan = replace(plan, tower=tuple(layers), floats=floats)
    keys = source.stored_keys(plan.parameter(layer.name) for layer in layers)
    stored = format_bytes(sum(source.checkpoint.tensors[key].bytes for key in keys))
    size = sum(plan.layout.stored_bytes(*one.shape, plan.scheme_of(one.name)) for one in layers)
    note = f"{len(layers)} of the tower's layers take {format_bytes(size)}, in place of {stored}."
    if misfits:
        note += f" {misfits} stay float, as their shapes fill no tiles."
    return replace(plan, notes=[*plan.notes, note])
