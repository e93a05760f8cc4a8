"""Running a fake model with its residual stream rotated, and without."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from saliq.core.rotation import Rotation
from saliq.core.torch_compat import tree_map_only
from saliq.hf.paused_forward import first_tensor
from saliq.hf.skeleton import Block, lent, replaced
from saliq.source.rotation.residual import Roles
from saliq.source.rotation.weights import TensorRotation
from saliq.structure.fake_weights import FakeModel
from saliq.structure.probe import agree

Inputs = Mapping[str, Any] | None  # of the model; `None` is the fake model's own text


@dataclass(frozen=True)
class Trial:
    streams: dict[str, Tensor]  # as each block leaves it
    result: Tensor
    has_head: bool

    @classmethod
    def of(cls, fake: FakeModel, blocks: Sequence[Block], inputs: Inputs) -> "Trial":
        streams = {}

        def keep(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            streams[name] = first_tensor(output).clone()
            return output

        with replaced(
            [(b.module, functools.partial(keep, b.name, b.module.forward)) for b in blocks]
        ):
            output = fake.forward() if inputs is None else fake.model(**inputs, use_cache=False)
        result = first_tensor(output)
        # The logits of tokens that a model rules out would drown every difference.
        return cls(streams, result.masked_fill(result < -1e30, 0), hasattr(output, "logits"))

    def first_change(self, rotated: "Trial", rotation: Rotation) -> str | None:
        """What gives another output in the `rotated` trial."""
        for name, stream in self.streams.items():
            if not agree(rotation.turned(stream), rotated.streams[name]):
                return name
        return None if agree(self.result, rotated.result) else "the model"


class _TurnedTables(TorchFunctionMode):
    """Only the rows that are looked up are rotated. Any other use of a table fails the proof."""

    def __init__(self, tables: Collection[Tensor], rotation: Rotation) -> None:
        super().__init__()
        self._tables = {id(table) for table in tables}
        self._rotation = rotation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_turned = func is nn.functional.embedding and id(args[1]) in self._tables
        return self._rotation.turned(result) if is_turned else result


@contextmanager
def rotated_mockup(
    fake: FakeModel, roles: Roles, turns: Mapping[str, TensorRotation], rotation: Rotation
) -> Iterator[None]:
    """Its linears and experts have no matrices, so their inputs and outputs are turned instead."""
    fetch = fake.weights.__getitem__

    def between(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name in roles.readers:
            given = first_tensor((args, kwargs))
            inputs = rotation.turned_back(given)
            if gain := roles.readers[name]:
                inputs *= gain.values(fetch)
            args, kwargs = tree_map_only(
                Tensor, lambda t: inputs if t is given else t, (args, kwargs)
            )
        output = forward(*args, **kwargs)
        return rotation.turned(output) if name in roles.writers else output

    tensors, tables, wrapped = {}, [], {}
    for name, turn in turns.items():
        module = fake.model.get_submodule(owner := name.rpartition(".")[0])
        if module in fake.plain:
            wrapped[module] = functools.partial(between, owner, module.forward)
        elif isinstance(module, nn.Embedding):
            tables.append(fetch(name))
        else:
            tensors[name] = turn.apply(name, fetch, rotation, torch.float32)
    with lent(fake.model, tensors), replaced(wrapped.items()), _TurnedTables(tables, rotation):
        yield
