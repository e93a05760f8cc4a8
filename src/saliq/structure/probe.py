"""Experiments on one block: a few tokens in float32, with its linears and norms tampered with."""

import copy
import functools
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from saliq.core.scale_groups import ScaleGroup
from saliq.core.torch_compat import tree_leaves, tree_map_only
from saliq.hf.paused_forward import Entering, standing_in
from saliq.hf.skeleton import lent
from saliq.schemes.folding import fold_gain, fold_readers, row_scales

# Takes a module's name within the block and a tensor, and returns a tensor.
ByName = Callable[[str, Tensor], Tensor]

# Relative to the block's output. A wrong fold is off by 1e-2 or more.
_FOLD_TOLERANCE = 3e-4


def _unchanged(_name: str, tensor: Tensor) -> Tensor:
    return tensor


def _mapped(change: Callable[[Tensor], Tensor], structure: Any) -> Any:
    """Also within the `UserDict`s in which blocks share keys and values, which torch skips."""

    def leaf(value: Tensor | UserDict[Any, Any]) -> Any:
        if isinstance(value, Tensor):
            return change(value)
        mapped = copy.copy(value)
        mapped.data = _mapped(change, value.data)
        return mapped

    return tree_map_only((Tensor, UserDict), leaf, structure)


def copied(structure: Any) -> Any:
    """Some blocks write into their arguments, or are given a cache that nobody asked for."""
    return tree_map_only(Cache, copy.deepcopy, _mapped(Tensor.clone, structure))


@dataclass(frozen=True)
class Probe:
    entry: Entering
    linears: Sequence[str]
    multiply: Callable[..., Tensor]  # given one of `linears` and its arguments, stands in for it
    tensors: Mapping[str, Tensor]  # the block's other weights

    @contextmanager
    def tampered(
        self,
        on_input: ByName = _unchanged,
        on_output: ByName = _unchanged,
        watched: Sequence[str] = (),
        readers: Sequence[str] = (),
    ) -> Iterator[None]:
        """Both callbacks see the linears; `on_output` the `watched` too, `on_input` `readers`."""
        block = self.entry.block

        def linear(name: str, inputs: Tensor, *routing: Tensor) -> Tensor:
            return on_output(name, self.multiply(name, on_input(name, inputs), *routing))

        def pre_hook(name: str, _module: object, args: tuple[Any, ...]) -> tuple[Any, ...]:
            if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
                return on_input(name, args[0]), *args[1:]
            return args

        def hook(name: str, _module: object, _args: object, output: Any) -> Any:
            return on_output(name, output) if isinstance(output, Tensor) else output

        module = block.module.get_submodule
        with ExitStack() as stack:
            stack.enter_context(lent(block.module, self.tensors))
            stack.enter_context(standing_in(block, self.linears, linear))
            for name in readers:
                handle = module(name).register_forward_pre_hook(functools.partial(pre_hook, name))
                stack.callback(handle.remove)
            for name in watched:
                handle = module(name).register_forward_hook(functools.partial(hook, name))
                stack.callback(handle.remove)
            yield

    def call(self) -> Any:
        args, kwargs = copied((self.entry.args, self.entry.kwargs))
        return self.entry.block.call(*args, **kwargs)

    def run(
        self,
        on_input: ByName = _unchanged,
        on_output: ByName = _unchanged,
        watched: Sequence[str] = (),
        readers: Sequence[str] = (),
    ) -> Any:
        with self.tampered(on_input, on_output, watched, readers):
            return self.call()

    def on(self, device: torch.device) -> "Probe":
        given = self.entry.args, self.entry.kwargs
        args, kwargs = _mapped(lambda tensor: tensor.to(device), given)
        return replace(self, entry=Entering(self.entry.block, args, kwargs))


def _flat(output: Any) -> Tensor:
    leaves = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    return torch.cat([leaf.flatten().double() for leaf in leaves if leaf.is_floating_point()])


def agree(expected: Any, actual: Any) -> bool:
    reference = _flat(expected)
    return bool((_flat(actual) - reference).norm() <= _FOLD_TOLERANCE * reference.norm())


def randomly_folded(probe: Probe, groups: Sequence[ScaleGroup]) -> AbstractContextManager[None]:
    """Within this, the block runs as if a random scale had been folded into every group."""
    # Were it the same in all blocks, a tensor that they share would suit them all by chance.
    random = torch.Generator().manual_seed(probe.entry.block.index)
    tensors = dict(probe.tensors)
    input_scales: dict[str, Tensor] = {}
    output_scales: list[tuple[str, Tensor, Tensor]] = []
    for group in groups:
        if (producer := group.producer) is None:
            continue
        drawn = torch.empty(int(producer.rows.max()) + 1).uniform_(0.5, 2, generator=random)
        scale = drawn[producer.rows].to(probe.entry.hidden.device)
        # A reader whose weight is not at hand gets a scaled input, which comes to the same.
        held = [reader for reader in group.readers if reader.parameter in tensors]
        others = [reader.module for reader in group.readers if reader not in held]
        tensors |= fold_readers(held, tensors, scale)
        input_scales |= dict.fromkeys((*group.consumers, *others), scale)
        if producer.kind == "linear":
            output_scales.append((producer.name, producer.rows, scale))
        else:
            tensors |= fold_gain(producer, tensors, scale)[0]

    def on_input(name: str, inputs: Tensor) -> Tensor:
        return inputs * input_scales[name] if name in input_scales else inputs

    def on_output(name: str, outputs: Tensor) -> Tensor:
        for producer_name, rows, scale in output_scales:
            if producer_name == name:
                outputs = outputs / row_scales(rows, scale, outputs.shape[-1])
        return outputs

    readers = [name for name in input_scales if name not in probe.linears]
    return replace(probe, tensors=tensors).tampered(on_input, on_output, readers=readers)


def fold_holds(probe: Probe, groups: Sequence[ScaleGroup]) -> bool:
    with randomly_folded(probe, groups):
        folded = probe.call()
    return agree(probe.run(), folded)


def proved(probe: Probe, groups: Sequence[ScaleGroup]) -> list[ScaleGroup]:
    """`groups`, less any producer whose fold changes the block's output."""
    if fold_holds(probe, groups):
        return list(groups)
    kept: list[ScaleGroup] = []
    for group in groups:
        kept.append(group if fold_holds(probe, [*kept, group]) else replace(group, producer=None))
    return kept
