"""Widening a model's MLPs with channels that do nothing.

No setting or tensor is known by name. A number in the config that divides the width is raised,
the skeleton is built again, and the tensors that grew are padded. The result is kept only if real
blocks still give the same output.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from saliq.checkpoint.weight_files import TensorInfo
from saliq.checkpoint.weights import View, Weights
from saliq.core.errors import ModelError
from saliq.hf.origins import Origin
from saliq.hf.paused_forward import Entering, first_tensor
from saliq.hf.skeleton import lent, signature
from saliq.source.model import Source, as_float32
from saliq.structure.probe import agree, copied

# A layer may be a few times as wide as its setting, as shared experts are.
_LARGEST_MULTIPLE = 8

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Growth:
    """An `axis` is cut into equal `runs`, such as gate and up, and each grows at its end."""

    axis: int
    runs: int
    old: int
    new: int

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.axis < len(shape) and shape[self.axis] % self.old == 0

    def describe(self, info: TensorInfo) -> TensorInfo:
        shape = list(info.shape)
        shape[self.axis] = shape[self.axis] // self.old * self.new
        return replace(info, shape=tuple(shape))

    def apply(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        padded = tensor.new_zeros(shape)
        runs = tensor.unflatten(self.axis, (self.runs, -1))
        padded_runs = padded.unflatten(self.axis, (self.runs, -1))
        padded_runs.narrow(self.axis + 1, 0, runs.shape[self.axis + 1]).copy_(runs)
        return padded


class PaddedWeights(View):
    def __init__(self, base: Weights, growths: Mapping[str, Growth]) -> None:
        super().__init__(base)
        self._growths = growths
        self.tensors |= {key: growth.describe(base.tensors[key]) for key, growth in growths.items()}

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        tensors = self.base.read(names)
        for key in tensors.keys() & self._growths.keys():
            tensors[key] = self._growths[key].apply(tensors[key], self.tensors[key].shape)
        return tensors


def rounded_up(width: int, unit: int) -> int:
    return -(-width // unit) * unit


@dataclass(frozen=True)
class Setting:
    """A size in the config. Some models list one for each block."""

    path: tuple[str, ...]
    value: int | list[int]

    @property
    def sizes(self) -> list[int]:
        return self.value if isinstance(self.value, list) else [self.value]

    def may_set(self, width: int) -> bool:
        return any(width % size == 0 and width <= _LARGEST_MULTIPLE * size for size in self.sizes)

    def raised(self, unit: int) -> "Setting":
        sizes = [rounded_up(size, unit) for size in self.sizes]
        return replace(self, value=sizes if isinstance(self.value, list) else sizes[0])


def _settings(
    stored: Mapping[str, Any], full: Any, path: tuple[str, ...] = ()
) -> Iterator[Setting]:
    """`full` adds the defaults that the file leaves out."""
    defaults = full if isinstance(full, dict) else {}
    for name, value in (defaults | dict(stored)).items():
        sizes = value if isinstance(value, list) else [value]
        if isinstance(value, dict) and name in stored:
            yield from _settings(value, defaults.get(name), (*path, name))
        elif sizes and all(type(size) is int and size > 0 for size in sizes):
            yield Setting((*path, name), value)


def _with_setting(stored: Mapping[str, Any], old: Setting, new: Setting) -> dict[str, Any]:
    first, *rest = new.path
    if not rest:
        return {**stored, first: new.value}
    inner = _with_setting(stored[first], old, replace(new, path=tuple(rest)))
    # Multimodal configs may repeat the language model's sizes outside, for older readers.
    repeated = {rest[-1]: new.value} if stored.get(rest[-1]) == old.value else {}
    return {**stored, first: inner, **repeated}


def _shapes(model: nn.Module) -> Shapes:
    tensors = itertools.chain(model.state_dict().items(), model.named_buffers())
    return {name: tuple(tensor.shape) for name, tensor in tensors}


def _stored_growths(
    source: Source,
    origin: Origin,
    wider: PreTrainedModel,
    shapes: Shapes,
    sizes: Iterable[tuple[int, int]],
) -> dict[str, Growth] | None:
    """How `origin`'s keys must grow for transformers to make the `shapes` of the `wider` model."""
    stored = {key: source.checkpoint.tensors[key] for key in origin.keys}
    before, after = origin.shapes(stored, source.model)[origin.name], shapes[origin.name]
    # Where two axes would do, as in a square matrix, the one that grows in the model comes first.
    axes = sorted(range(len(before)), key=lambda axis: before[axis] == after[axis])
    for axis, (old, new) in itertools.product(axes, sizes):
        growth = Growth(axis, 1, old, new)
        if not all(growth.fits(info.shape) for info in stored.values()):
            continue
        made = origin.shapes({key: growth.describe(info) for key, info in stored.items()}, wider)
        if all(shape == shapes.get(name) for name, shape in made.items()):
            return {key: replace(growth, runs=i.shape[axis] // old) for key, i in stored.items()}
    return None


def _with_unloaded(source: Source, growths: Mapping[str, Growth]) -> dict[str, Growth]:
    """Blocks that transformers leaves out, such as a draft model's, follow the same config."""
    stored = source.checkpoint.tensors

    def kind(key: str) -> tuple[object, ...]:
        within = itertools.dropwhile(lambda part: not part.isdigit(), key.split("."))
        return (*list(within)[1:], stored[key].shape)

    kinds = {kind(key): growth for key, growth in growths.items()}
    unloaded = source.unloaded_keys()
    return {**growths, **{key: kinds[kind(key)] for key in unloaded if kind(key) in kinds}}


@torch.no_grad()
def _outputs(source: Source, entry: Entering, watched: Iterable[str]) -> list[Any]:
    """Of the `watched` modules within a block, and then of the block, in float32."""
    block = source.blocks[entry.block.index]
    tensors = {name: as_float32(tensor) for name, tensor in source.read_block(block).items()}
    for name, _ in block.module.named_parameters():
        if not tensors[name].isfinite().all():
            raise ModelError(f"The tensor {block.path(name)} holds NaN or infinite values.")
    outputs: list[Any] = []
    args, kwargs = copied((entry.args, entry.kwargs))
    with ExitStack() as stack:
        stack.enter_context(lent(block.module, tensors))
        for name in watched:
            hook = source.model.get_submodule(name).register_forward_hook(
                lambda _module, _args, output: outputs.append(first_tensor(output).clone())
            )
            stack.callback(hook.remove)
        outputs.append(first_tensor(block.call(*args, **kwargs)))
    return outputs


def _keeps_outputs(source: Source, padded: Source, entry: Entering, grown: Iterable[str]) -> bool:
    # A block's output is mostly its input, which would hide a small fault in an MLP.
    owners = {name.rpartition(".")[0] for name in grown if name.startswith(entry.block.path(""))}
    if not owners:
        return True
    try:
        pairs = zip(_outputs(source, entry, owners), _outputs(padded, entry, owners), strict=True)
        return all(agree(old, new) for old, new in pairs if old.shape == new.shape)
    except (RuntimeError, ValueError, LookupError):
        return False


def _widened(
    source: Source, old: Setting, new: Setting, entries: Sequence[Entering]
) -> Source | None:
    config = _with_setting(source.stored_config, old, new)
    try:
        wider = source.build(config)
    except ModelError:
        return None
    before, after = _shapes(source.model), _shapes(wider)
    grown = [name for name, shape in before.items() if after.get(name) != shape]
    inner = {name for block in source.blocks for name in source.block_names(block).values()}
    if not grown or before.keys() != after.keys() or not inner.issuperset(grown):
        return None

    growths: dict[str, Growth] = {}
    sizes = sorted(set(zip(old.sizes, new.sizes, strict=True)), reverse=True)
    for origin in {source.origins[name] for name in grown}:
        if (found := _stored_growths(source, origin, wider, after, sizes)) is None:
            return None
        growths |= found
    growths = _with_unloaded(source, growths)
    # Fused projections lie one after the other, or alternate and so grow at the very end.
    at_the_end = {key: replace(growth, runs=1) for key, growth in growths.items()}
    for layout in (growths, at_the_end) if growths != at_the_end else (growths,):
        padded = source.reopened(config, PaddedWeights(source.checkpoint, layout))
        if all(_keeps_outputs(source, padded, entry, grown) for entry in entries):
            return padded
    return None


@dataclass(frozen=True)
class Widening:
    source: Source
    settings: list[tuple[Setting, Setting]]  # each as it was and as it is
    stuck: list[str]  # the parameters that could not be widened


def widen(
    source: Source, widths: Mapping[str, int], unit: int, entries: Sequence[Entering]
) -> Widening:
    """Give the parameters in `widths` a multiple of `unit` inputs. `entries` are blocks' inputs."""
    distinct = list({signature(entry.block.module): entry for entry in entries}.values())
    candidates = _settings(source.stored_config, source.config.to_dict())
    stuck, changed = dict(widths), []
    for old in sorted(candidates, key=lambda setting: -max(setting.sizes)):
        new = old.raised(unit)
        if new == old or not any(map(old.may_set, stuck.values())):
            continue
        if (wider := _widened(source, old, new, distinct)) is None:
            continue
        before, after = _shapes(source.model), _shapes(wider.model)
        if solved := [name for name in stuck if before[name] != after[name]]:
            stuck = {name: width for name, width in stuck.items() if name not in solved}
            source = wider
            changed.append((old, new))
    return Widening(source, changed, list(stuck))
