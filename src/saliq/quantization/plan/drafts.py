"""`--pack-drafts`: which layers for speculative decoding are packed, and in which schemes."""

from dataclasses import replace

from saliq.checkpoint.draft_weights import draft_keys, within_block
from saliq.core.errors import SettingsError
from saliq.core.files import format_bytes
from saliq.quantization.plan.forecast import draft_layers, stored_layers
from saliq.quantization.plan.layers import Plan
from saliq.source.model import Source


def with_drafts(source: Source, plan: Plan) -> Plan:
    """Each is packed as its namesake in the last block that has one, so engines need no names."""
    tensors, twins = source.checkpoint.tensors, {}
    namesakes: dict[object, str] = {
        (within_block(key), shape): key for key, shape, _ in stored_layers(source, plan)
    }
    for key in sorted(draft_keys(source.stored_config, source.unloaded_keys())):
        layer, shape = key.removesuffix(".weight"), tensors[key].shape
        if within_block(layer) and (twin := namesakes.get((within_block(layer), shape))):
            twins[layer] = twin
    if not twins:
        raise SettingsError(
            f"--pack-drafts has no use: {source.folder} has no draft layers like its blocks."
        )
    plan = replace(plan, drafts=twins)
    sizes = (plan.layout.stored_bytes(*s, own) for _, s, own in draft_layers(source, plan))
    packed = format_bytes(sum(sizes))
    stored = format_bytes(sum(tensors[f"{layer}.weight"].bytes for layer in twins))
    note = f"{len(twins)} draft layers take {packed}, in place of {stored}."
    return replace(plan, notes=[*plan.notes, note])
