"""The arithmetic of merging an adapter, done to each tensor as it is read.

LoRA: Hu et al., arXiv:2106.09685. DoRA: Liu et al., arXiv:2402.09353.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from saliq.checkpoint.weight_files import TensorInfo
from saliq.checkpoint.weights import View, Weights
from saliq.core.errors import ModelError

# Takes the key of a tensor in the adapter, and returns it in float32.
Fetch = Callable[[str], Tensor]


@dataclass(frozen=True)
class LowRank:
    """`W + scale B A`. With a `magnitude`, each output's weights are then given that length."""

    a: str
    b: str
    scale: float
    is_transposed: bool  # whether the weight is stored `[in, out]`
    magnitude: str | None

    def apply(self, weight: Tensor, fetch: Fetch) -> None:
        rows = weight.T if self.is_transposed else weight.flatten(1)
        rows += (fetch(self.b).flatten(1) @ fetch(self.a).flatten(1)).mul_(self.scale)
        if self.magnitude is not None:
            lengths = torch.linalg.vector_norm(rows, dim=1)
            rows *= (fetch(self.magnitude).flatten() / lengths.where(lengths > 0, 1))[:, None]


@dataclass(frozen=True)
class ExpertLowRank:
    """`LowRank` for a stack of `count` experts, or for some `rows` of one `expert` of them."""

    a: str  # `[count * rank, in]`
    b: str  # `[out, rank * count]`
    scale: float
    count: int
    is_transposed: bool
    expert: int | None = None
    rows: tuple[int, int] | None = None

    def apply(self, weight: Tensor, fetch: Fetch) -> None:
        a, b = (
            fetch(self.a).unflatten(0, (self.count, -1)),
            fetch(self.b).unflatten(1, (-1, self.count)),
        )
        matrices = enumerate(weight) if self.expert is None else [(self.expert, weight)]
        for expert, matrix in matrices:
            change = (b[..., expert] @ a[expert]).mul_(self.scale)
            change = change.T if self.is_transposed else change
            matrix += change if self.rows is None else change[slice(*self.rows)]


@dataclass(frozen=True)
class Shift:
    key: str
    scale: float

    def apply(self, bias: Tensor, fetch: Fetch) -> None:
        bias += fetch(self.key) * self.scale


@dataclass(frozen=True)
class NewRows:
    key: str
    indices: tuple[int, ...]

    def apply(self, weight: Tensor, fetch: Fetch) -> None:
        weight[list(self.indices)] = fetch(self.key)


Delta = LowRank | ExpertLowRank | Shift | NewRows


@dataclass(frozen=True)
class Change:
    """A tensor starts as the adapter's `replacement`, or else as the model's `original`."""

    info: TensorInfo
    original: str | None
    replacement: str | None = None
    deltas: tuple[Delta, ...] = ()


class MergedWeights(View):
    def __init__(
        self,
        base: Weights,
        adapter: Weights,
        changes: Mapping[str, Change],
        dropped: Iterable[str] = (),
        settings_files: Iterable[Path] = (),
    ) -> None:
        super().__init__(base)
        self._adapter = adapter
        self._changes = changes
        self._settings_files = list(settings_files)
        self.tensors |= {key: change.info for key, change in changes.items()}
        for key in dropped:
            del self.tensors[key]

    @property
    def files(self) -> list[Path]:
        return [*self.base.files, *self._adapter.files, *self._settings_files]

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        changes = {name: self._changes.get(name) for name in names}
        originals = {
            name: name if change is None else change.original
            for name, change in changes.items()
            if change is None or change.replacement is None
        }
        stored = self.base.read({key for key in originals.values() if key is not None})
        fetched: dict[str, Tensor] = {}  # A layer's experts share their factors.

        def fetch(key: str) -> Tensor:
            if key not in fetched:
                fetched[key] = self._read_finite(key)
            return fetched[key]

        tensors = {}
        for name, change in changes.items():
            if change is None:
                tensors[name] = stored[name]
                continue
            start = (
                self._read_finite(change.replacement)
                if change.replacement
                else stored[str(change.original)]
            )
            tensors[name] = _with_deltas(start.to(change.info.dtype), change.deltas, fetch)
        return tensors

    def _read_finite(self, key: str) -> Tensor:
        tensor = self._adapter.read([key])[key]
        if not tensor.is_floating_point():
            return tensor
        if not (tensor := tensor.float()).isfinite().all():
            raise ModelError(
                f"The tensor {key} in {self._adapter.tensors[key].file} holds NaN or infinite "
                "values, so the adapter is damaged."
            )
        return tensor


def _with_deltas(start: Tensor, deltas: tuple[Delta, ...], fetch: Fetch) -> Tensor:
    """Summed in float32, and rounded once."""
    if not deltas:
        return start
    tensor = start.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    for delta in deltas:
        delta.apply(tensor, fetch)
    return tensor.to(start.dtype)
