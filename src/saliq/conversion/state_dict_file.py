"""llm-awq's `.pt`: what `torch.save` makes of a state dict, written a tensor at a time.

`torch.save` itself wants every tensor at once.
"""

import contextlib
import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from saliq.conversion.layer_map import LayerMap
from saliq.conversion.staging import Unit
from saliq.core.torch_compat import storage_class, tensor_rebuilder


@dataclass(frozen=True)
class _Record:
    """Pickles as a reference to bytes that the archive holds elsewhere."""

    name: str
    kind: type
    count: int


@dataclass(frozen=True)
class _WrittenTensor:
    record: _Record
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        arguments: Any = (self.record, 0, self.shape, self.stride, False, OrderedDict())
        return tensor_rebuilder(), arguments


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: object) -> object:
        if isinstance(obj, _Record):
            return "storage", obj.kind, obj.name, "cpu", obj.count
        return None


def _prefix(layer_map: LayerMap) -> str:
    """What a checkpoint of the bare model lacks: llm-awq matches names exactly."""
    prefix = "" if layer_map.model is None else f"{layer_map.model.base_model_prefix}."
    return prefix if all(prefix + k == name for k, name in layer_map.packed.items()) else ""


def _write(archive: Any, name: str, tensor: torch.Tensor) -> _WrittenTensor:
    tensor = tensor.clone(memory_format=torch.contiguous_format)  # Alone in its storage.
    archive.write_record(f"data/{name}", tensor.untyped_storage(), tensor.nbytes)
    kind = storage_class(tensor)
    return _WrittenTensor(_Record(name, kind, tensor.numel()), tuple(tensor.shape), tensor.stride())


def write_state_dict(path: Path, units: Iterable[Unit], layer_map: LayerMap) -> None:
    prefix, head = _prefix(layer_map), f"{layer_map.head}."
    entries = (
        (key if key.startswith(head) else prefix + key, layer_map.names.get(key), tensor)
        for _, tensors in units
        for key, tensor in tensors.items()
    )
    write_entries(path, entries, layer_map.ties)


def write_entries(
    path: Path, entries: Iterable[tuple[str, str | None, torch.Tensor]], ties: Mapping[str, str]
) -> None:
    """An entry is a key, the tensor's name in the model, and the tensor. `ties` go by names."""
    state: dict[str, _WrittenTensor] = OrderedDict()
    by_name: dict[str | None, _WrittenTensor] = {}
    with path.open("wb") as file:
        archive = torch.PyTorchFileWriter(file)
        try:
            for key, name, tensor in entries:
                state[key] = by_name[name] = _write(archive, str(len(state)), tensor)
            # A state dict lists a tied tensor under each of its names.
            for tied, original in ties.items():
                if tied not in by_name and original in by_name:
                    state[tied] = by_name[original]
            content = io.BytesIO()
            _Pickler(content, protocol=2).dump(state)
            archive.write_record("data.pkl", content.getvalue(), content.tell())
            archive.write_record("byteorder", sys.byteorder.encode(), len(sys.byteorder))
        except BaseException:
            # Left open, it would write when it is collected. Its complaint would hide the cause.
            with contextlib.suppress(RuntimeError, OSError):
                archive.write_end_of_file()
            raise
        archive.write_end_of_file()
