"""The sizes in a block that its memory depends on."""

from dataclasses import dataclass

import torch

from saliq.checkpoint.weights import Weights
from saliq.hf.experts import Experts
from saliq.hf.skeleton import Block
from saliq.quantization.plan.layers import Plan
from saliq.source.model import Source


@dataclass(frozen=True)
class GroupShape:
    inputs: int
    outputs: tuple[int, ...]  # of each plain linear
    joins_stream: bool
    experts: tuple[Experts, ...]
    itemsize: int  # of the linears' weights, as they are read

    @property
    def weights(self) -> int:
        return self.inputs * sum(self.outputs)


@dataclass(frozen=True)
class BlockShape:
    groups: tuple[GroupShape, ...]
    stored_bytes: int
    largest_bytes: int  # of a tensor as the model holds it
    is_merged: bool  # whether several stored tensors make one of the model's
    is_operand: bool  # whether products can take the weights as they are stored


def expert_weights(layout: Experts) -> int:
    return layout.count * sum(o * i for o, i in map(layout.shape, layout.stacks))


def stored_bytes(source: Source, name: str, weights: Weights) -> int:
    return sum(weights.tensors[key].bytes for key in source.origins[name].keys)


def shape_of(
    source: Source, plan: Plan, block: Block, hidden: int, operand: torch.dtype
) -> BlockShape:
    groups = []
    for group in plan.structure.groups[block.index]:
        paths = [block.path(name) for name in group.consumers]
        shapes = [plan.packed[path] for path in paths if path not in plan.experts]
        experts = tuple(plan.experts[path] for path in paths if path in plan.experts)
        inputs = shapes[0][1] if shapes else hidden
        joins = len(paths) == 1 and bool(group.stream_gains[0])
        keys = source.stored_keys(f"{path}.weight" for path in paths if path in plan.packed)
        size = max((source.checkpoint.tensors[key].dtype.itemsize for key in keys), default=0)
        groups.append(GroupShape(inputs, tuple(shape[0] for shape in shapes), joins, experts, size))
    names = source.block_names(block).values()
    stored = [source.checkpoint.tensors[key] for key in source.stored_keys(names)]
    return BlockShape(
        tuple(groups),
        sum(info.bytes for info in stored),
        max((stored_bytes(source, name, source.checkpoint) for name in names), default=0),
        len(stored) > len(names),
        all(info.dtype == operand for info in stored if len(info.shape) > 1),
    )
