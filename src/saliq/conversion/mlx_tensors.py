"""What mlx-lm stores otherwise than a layer at a time: stacked experts, and packed embeddings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from saliq.checkpoint.weights import View, Weights
from saliq.conversion.staging import Unit
from saliq.core.errors import ModelError
from saliq.formats.format import Declared
from saliq.formats.mlx import MINIMA_PART, STACKED, expert_name, stacked_name
from saliq.formats.registry import MLX
from saliq.formats.vllm_names import experts_of, leaf

_ROWS_AT_ONCE = 4096


def stacked(units: Iterable[Unit]) -> Iterator[Unit]:
    """`units` have a block's experts one after another, in their order."""
    module, waiting = None, defaultdict(list)

    def finished() -> Iterator[Unit]:
        if module is not None:
            yield module, {key: _stack(waiting.pop(key)) for key in list(waiting)}

    for name, tensors in units:
        if (own := experts_of(name.removesuffix(".weight"))) != module:
            yield from finished()
            module = own
        if own is None:
            yield name, tensors
            continue
        for key, tensor in tensors.items():
            layer, _, part = key.rpartition(".")
            waiting[f"{stacked_name(layer)}.{part}"].append(tensor)
    yield from finished()


def _stack(tensors: list[Tensor]) -> Tensor:
    """As bytes, since PyTorch has few operations for uint32."""
    return torch.stack([tensor.view(torch.uint8) for tensor in tensors]).view(tensors[0].dtype)


class MlxWeights(View):
    """With a layer for each expert's projection, and with embeddings expanded to floats."""

    def __init__(self, base: Weights, declared: Declared) -> None:
        super().__init__(base)
        self._places: dict[str, tuple[str, int]] = {}
        for key, info in base.tensors.items():
            stack, _, part = key.rpartition(".")
            if f".{STACKED}." in stack and len(info.shape) == 3:
                del self.tensors[key]
                for index in range(info.shape[0] if info.count else 0):
                    self._places[name := f"{expert_name(stack, index)}.{part}"] = key, index
                    self.tensors[name] = replace(info, shape=info.shape[1:])
        tables = [
            key.removesuffix(".scales")
            for key in base.tensors
            if key.endswith(".scales") and leaf(key.removesuffix(".scales")).startswith("embed")
        ]
        self._tables = {n: own for n, (own,) in MLX.declared_schemes(declared, tables).items()}
        for table in tables:
            self._expand(table)

    def _expand(self, table: str) -> None:
        scheme, steps = self._tables[table], self.tensors[f"{table}.scales"]
        rows, groups = steps.shape if len(steps.shape) == 2 else (0, 0)
        for part, slot in MLX.layout.slots(rows, groups * scheme.group_size, scheme).items():
            info = self.tensors.pop(key := f"{table}.{part}", None)
            if info is None or (info.shape, info.dtype.is_floating_point) != (
                slot.shape,
                slot.dtype.is_floating_point,
            ):
                raise ModelError(f"The tensor {key} in {self.folder} is missing or misshapen.")
        self.tensors[f"{table}.weight"] = replace(steps, shape=(rows, groups * scheme.group_size))

    def _table(self, table: str) -> Tensor:
        stored = self.base.read(f"{table}.{part}" for part in ("weight", "scales", MINIMA_PART))
        info, scheme = self.tensors[f"{table}.weight"], self._tables[table]
        values = torch.empty(info.shape, dtype=info.dtype)
        for rows in (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(values), _ROWS_AT_ONCE)):
            try:
                weight = MLX.layout.decode({leaf(k): t[rows] for k, t in stored.items()}, scheme)
            except ValueError as error:
                raise ModelError(f"{table} in {self.folder} cannot be read: {error}.") from error
            values[rows] = weight.dequantize()
        return values

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        wanted = set(names)
        tables = {n: self._table(t) for t in self._tables if (n := f"{t}.weight") in wanted}
        places = {name: self._places[name] for name in wanted & self._places.keys()}
        stacks = self.base.read({key for key, _ in places.values()})
        experts = {name: stacks[key][index] for name, (key, index) in places.items()}
        return self.base.read(wanted - tables.keys() - places.keys()) | tables | experts
