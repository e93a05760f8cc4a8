"""What a plan's result holds, and what the engines will make of it."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from saliq.checkpoint.weight_files import TensorInfo
from saliq.conversion.contents import Contents, Headers
from saliq.conversion.layer_map import LayerMap, layer_map_in
from saliq.conversion.locating import Location
from saliq.conversion.preview import Preview, preview
from saliq.formats.format import Schemes, Sizes
from saliq.formats.registry import FORMATS
from saliq.quantization.plan.layers import Plan
from saliq.schemes.base import Scheme
from saliq.source.model import Source

StoredLayer = tuple[str, tuple[int, int], Scheme]


def _as_stored(scheme: Scheme) -> Scheme:
    return replace(scheme, steps_fit_bfloat16=False)


def stored_layers(source: Source, plan: Plan) -> Iterator[StoredLayer]:
    """The key, shape and scheme of each packed layer in the files, where experts lie apart."""
    yield from _own_layers(source, plan)
    yield from draft_layers(source, plan)


def draft_layers(source: Source, plan: Plan) -> list[StoredLayer]:
    if not plan.drafts:
        return []
    own = {key: (shape, scheme) for key, shape, scheme in _own_layers(source, plan)}
    return [(key, *own[namesake]) for key, namesake in plan.drafts.items()]


def _own_layers(source: Source, plan: Plan) -> Iterator[StoredLayer]:
    for layer, (outputs, inputs) in plan.packed.items():
        scheme = _as_stored(plan.scheme_of(layer))
        if (layout := plan.experts.get(layer.rpartition(".")[0])) is None:
            yield source.module_key(layer), (outputs, inputs), scheme
            continue
        templates = source.expert_keys(layer)
        shape = outputs // layout.count // len(templates), inputs
        yield from ((t.format(i), shape, scheme) for t in templates for i in range(layout.count))
    for table in plan.outer:
        yield source.module_key(table.name), table.shape, _as_stored(plan.scheme_of(table.name))


def sizes_and_schemes(source: Source, plan: Plan) -> tuple[Sizes, Schemes]:
    stored = list(stored_layers(source, plan))
    return {key: size for key, size, _ in stored}, {key: scheme for key, _, scheme in stored}


def replaced_keys(source: Source, plan: Plan) -> set[str]:
    """Those of the source whose place packed layers take. A tied head leaves its weight behind."""
    outer = [one.name for one in plan.outer if not (one is plan.head and one.is_tied)]
    keys = source.stored_keys(map(plan.parameter, (*plan.packed, *outer)))
    return keys | {f"{layer}.weight" for layer in plan.drafts}


def _floats_to_come(source: Source, plan: Plan) -> dict[str, TensorInfo]:
    gone = replaced_keys(source, plan)
    new_keys = {
        origin.keys[0]: source.own_key(name)
        for name, origin in source.origins.items()
        if origin.converter is None and origin.name == name
    }
    stored = source.checkpoint.tensors
    return {new_keys.get(key, key): info for key, info in stored.items() if key not in gone}


def location_of(source: Source) -> Location:
    return Location(source.folder, source.folder, None, source.stored_config, None, None)


def layer_map_of(source: Source, result: Contents) -> LayerMap:
    with torch.device("meta"):  # The source's own has real buffers, which a trial would change.
        skeleton = source.build(source.stored_config)
    # The source was checked for all that could be missing or misshapen.
    return replace(layer_map_in(skeleton, result), faults=[])


class Forecast:
    def __init__(self, source: Source, plan: Plan) -> None:
        self._source = source
        layers, schemes = sizes_and_schemes(source, plan)
        floats = Headers(_floats_to_come(source, plan), source.checkpoint)
        self._contents = Contents(
            location_of(source), floats, None, FORMATS[plan.format], layers, schemes, floats.tensors
        )
        self._layer_map = layer_map_of(source, self._contents)

    def preview(self, plan: Plan, target: str | None) -> Preview:
        """`plan` packs the same layers, and may have another format and other schemes."""
        format = FORMATS[plan.format]
        schemes = format.stored_schemes(*sizes_and_schemes(self._source, plan))
        return preview(self._contents, self._layer_map, format, schemes, target)
