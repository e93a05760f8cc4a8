"""Between a block's result and the tensors that are stored for it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from saliq.formats import awq_gemm
from saliq.formats.layout import Layout
from saliq.formats.registry import AWQ
from saliq.hf.experts import Experts
from saliq.hf.skeleton import Block
from saliq.quantization.blocks.forward import SolvedLinear, bias_to_store
from saliq.quantization.blocks.solving import BlockResult
from saliq.quantization.run import Run
from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight
from saliq.source.model import Source

_STEPS, _ZEROS = "steps", "zeros"
_CODES_AT_ONCE = 1 << 28


def _projections(source: Source, block: Block, stack: str) -> Iterator[tuple[str, slice]]:
    """What a stack of experts is stored as: keys with a gap for the expert, and their outputs."""
    module, _, name = stack.rpartition(".")
    parts = Experts.of(block.module.get_submodule(module)).stacks[name]
    return zip(source.expert_keys(block.path(stack)), parts.values(), strict=True)


def _encode_stack(stack: QuantizedWeight, layout: Layout, scheme: Scheme) -> dict[str, Tensor]:
    """Many experts in one go. Each tensor has their axis in front."""
    if layout is not AWQ.layout:
        return layout.encode(stack, scheme)
    side_by_side = stack.mapped(lambda t: t.permute(2, 0, 1).flatten(1).T)
    return {
        part: tensor.unflatten(1, (len(stack.codes), -1)).transpose(0, 1).contiguous()
        for part, tensor in awq_gemm.encode(side_by_side).items()
    }


def _encode(
    source: Source,
    block: Block,
    layer: str,
    weight: QuantizedWeight,
    layout: Layout,
    scheme: Scheme,
) -> dict[str, Tensor]:
    if weight.codes.ndim == 2:
        key = source.module_key(block.path(layer))
        return {f"{key}.{part}": tensor for part, tensor in layout.encode(weight, scheme).items()}
    shard: dict[str, Tensor] = {}
    at_once = max(1, _CODES_AT_ONCE // weight.codes[0].numel())
    for template, outputs in _projections(source, block, layer):
        for start in range(0, len(weight.codes), at_once):
            some = weight.expert(slice(start, start + at_once)).rows(outputs)
            for part, pieces in _encode_stack(some, layout, scheme).items():
                shard |= {f"{template.format(i)}.{part}": p for i, p in enumerate(pieces, start)}
    return shard


def stored_layout(planned: Layout, parts: Collection[str]) -> Layout:
    """Of tensors with these `parts`. The first release stored plain 4 bits as AWQ in any format."""
    is_awq = AWQ.layout.codes_part in parts and AWQ.layout.codes_part != planned.codes_part
    return AWQ.layout if is_awq else planned


def _decode(
    run: Run, block: Block, layer: str, shape: torch.Size, shard: Mapping[str, Tensor]
) -> QuantizedWeight:
    source, scheme = run.source, run.plan.scheme_of(block.path(layer))
    by_key: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in shard.items():
        key, _, part = name.rpartition(".")
        by_key[key][part] = tensor

    def decoded(key: str) -> QuantizedWeight:
        weight = stored_layout(run.plan.layout, by_key[key]).decode(by_key[key], scheme)
        # Laid out as the solver leaves it, so that products with it round alike.
        return weight.mapped(lambda tensor: tensor.T.contiguous().T)

    if len(shape) == 2:
        return decoded(source.module_key(block.path(layer)))
    (count, _, width), stack = shape, None
    for template, outputs in _projections(source, block, layer):
        for index in range(count):
            piece = decoded(template.format(index))
            stack = stack or piece.mapped(lambda t: t.new_empty(count, t.shape[1], width).mT)
            for whole, own in zip(stack.tensors, piece.tensors, strict=True):
                whole[index, outputs] = own
    assert stack is not None
    return stack


def to_shard(
    run: Run, block: Block, tensors: Mapping[str, Tensor], result: BlockResult
) -> dict[str, Tensor]:
    """The block under the source's own keys. What no fold touched is as it was read."""
    source, plan = run.source, run.plan
    floats = {**tensors, **result.folded}
    shard: dict[str, Tensor] = {}
    changed = set(result.folded)
    for layer, weight in result.packed.items():
        parameter = layer if layer in floats else f"{layer}.weight"
        del floats[parameter]
        changed.add(parameter)
        scheme = plan.scheme_of(block.path(layer))
        if (bias := f"{layer}.bias") in floats:
            floats[bias] = bias_to_store(floats[bias], scheme)
            changed.add(bias)
        shard |= _encode(source, block, layer, weight, plan.layout, scheme)
    return shard | result.cache_scales | source.as_stored(block, floats, changed)


def to_replay(result: BlockResult) -> dict[str, Tensor]:
    """What the shard lacks to repeat the streams exactly: scales, and grids before any fold."""
    replay = dict(result.scales)
    for name, solved in result.layers.items():
        if solved.weight is not result.packed[name]:
            replay[f"{name}.{_STEPS}"] = solved.weight.steps
            if solved.weight.zeros is not result.packed[name].zeros:
                replay[f"{name}.{_ZEROS}"] = solved.weight.zeros
    return replay


def scales_in(block: Block, replay: Mapping[str, Tensor]) -> dict[str, Tensor]:
    grids = f".{_STEPS}", f".{_ZEROS}"
    return {block.path(name): t for name, t in replay.items() if not name.endswith(grids)}


def from_stored(
    run: Run,
    block: Block,
    originals: Mapping[str, Tensor],
    shard: Mapping[str, Tensor],
    replay: Mapping[str, Tensor],
) -> dict[str, SolvedLinear]:
    """`originals` are the layers' weights, `[in, out]`."""
    solved = {}
    for name, original in originals.items():
        weight = _decode(run, block, name, original.shape, shard)
        weight = replace(weight, steps=replay.get(f"{name}.{_STEPS}", weight.steps))
        weight = replace(weight, zeros=replay.get(f"{name}.{_ZEROS}", weight.zeros))
        ones = weight.codes.new_ones(original.shape[:-1], dtype=torch.float32)
        solved[name] = SolvedLinear(weight, replay.get(f"{name}.input_scale", ones))
    return solved


def with_steps_times(
    run: Run,
    block: Block,
    originals: Mapping[str, Tensor],
    shard: Mapping[str, Tensor],
    replay: Mapping[str, Tensor],
    factors: Mapping[str, Tensor],
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The shard and its replay, with each layer's steps multiplied by its `factors`."""
    new_shard, new_replay = dict(shard), dict(replay)
    for name, original in originals.items():
        scheme = run.plan.scheme_of(block.path(name))
        weight = _decode(run, block, name, original.shape, shard)
        steps = scheme.storable(weight.steps * factors[name])
        tuned = replace(weight, steps=steps.to(weight.steps.dtype))
        new_shard |= _encode(run.source, block, name, tuned, run.plan.layout, scheme)
        if (key := f"{name}.{_STEPS}") in replay:
            new_replay[key] = replay[key] * (steps / weight.steps).nan_to_num(1, 1, 1)
    return new_shard, new_replay
