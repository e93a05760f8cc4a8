"""Writing GGUF: a header that lists every tensor, then the tensors one at a time."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from saliq.conversion.contents import Tally
from saliq.conversion.layer_map import LayerMap
from saliq.conversion.llama_cpp import description
from saliq.conversion.llama_cpp.metadata import Metadata
from saliq.conversion.llama_cpp.names import HEAD, TensorNames, is_of_the_tower, is_router
from saliq.conversion.llama_cpp.projector import projector_keys
from saliq.conversion.llama_cpp.vocabulary import Vocabulary
from saliq.conversion.packed import PackedCheckpoint
from saliq.conversion.tensors import natural_order
from saliq.core.errors import SettingsError
from saliq.formats.gguf import BLOCKS_PART, encode, type_name
from saliq.schemes.base import Scheme

_FLOAT_KINDS = {torch.float16: Kind.F16, torch.bfloat16: Kind.BF16}
_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


@dataclass(frozen=True)
class _Planned:
    name: str
    shape: tuple[int, ...]
    kind: Kind
    make: Callable[[], Tensor]

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.kind)


class _Planner:
    def __init__(
        self,
        names: TensorNames,
        packed: PackedCheckpoint,
        layer_map: LayerMap,
        schemes: Mapping[str, Scheme],
    ) -> None:
        self.names, self.packed, self.layer_map, self.schemes = names, packed, layer_map, schemes

    def tensors(self) -> Iterator[_Planned]:
        if self.layer_map.model is None:
            raise SettingsError("A GGUF file cannot be written for a model with its own code.")
        expected = self.layer_map.model.state_dict()
        for key, name in self.layer_map.names.items():
            if name in expected and not self.names.is_unused(name):
                yield self._float(key, name)
        for layer, module in self.layer_map.packed.items():
            if f"{module}.weight" not in expected:  # A draft's, which is left out as in float.
                continue
            make = functools.partial(self._blocks, layer)
            yield _Planned(
                self._name(f"{module}.weight"), self.packed.layers[layer], self._kind(layer), make
            )
        yield from self._experts()

    def _name(self, name: str) -> str:
        if (found := self.names.of(name)) is None:
            raise SettingsError(f"GGUF has no place for {name}.")
        return found

    def _float(self, key: str, name: str) -> _Planned:
        info = self.packed.checkpoint.tensors[key]
        if ".experts." in name:
            raise SettingsError(f"GGUF is written only with packed experts, and {key} is float.")
        name = self._name(name)
        # llama.cpp wants these in float32.
        is_wide = len(info.shape) != 2 or is_router(name) or name.startswith(("mm.", "v.position"))
        kind = Kind.F32 if is_wide else _FLOAT_KINDS.get(info.dtype, Kind.F32)

        def make() -> Tensor:
            tensor = self.packed.checkpoint.read([key])[key]
            return tensor.float() if kind == Kind.F32 else tensor

        return _Planned(name, info.shape, kind, make)

    def _kind(self, layer: str) -> Kind:
        return Kind[type_name(self.schemes[layer])]

    def _blocks(self, layer: str) -> Tensor:
        if BLOCKS_PART in self.packed.parts(layer):
            return self.packed.read_encoded(layer)[BLOCKS_PART]
        return encode(self.packed.read(layer), self.schemes[layer])

    def _stacked_blocks(self, layers: list[str]) -> Tensor:
        return torch.stack([self._blocks(layer) for layer in layers])

    def _experts(self) -> Iterator[_Planned]:
        stacks = defaultdict(list)
        for layer, place in sorted(self.layer_map.experts.items(), key=lambda item: item[1].index):
            stacks[self._name(f"{place.module}.{place.role}.weight")].append(layer)
        for name, layers in stacks.items():
            shape = (len(layers), *self.packed.layers[layers[0]])
            if len(kinds := set(map(self._kind, layers))) > 1:
                raise SettingsError(f"GGUF has one type for all of {name}, but its widths differ.")
            make = functools.partial(self._stacked_blocks, layers)
            yield _Planned(name, shape, kinds.pop(), make)


class GgufFile:
    """Making one refuses a model or a tokenizer that llama.cpp would get wrong."""

    def __init__(
        self, config: Any, folder: Path, side_files: Mapping[str, Path], trust_remote_code: bool
    ) -> None:
        text = self._text = config.get_text_config()
        self._family = description.family_of(config)
        if what := description.obstacle(text, self._family):
            raise SettingsError(f"A GGUF file cannot be written for a model with {what}.")
        self.names = TensorNames(config)
        self._projector = None if text is config else projector_keys(config, side_files)
        self.has_projector = self._projector is not None
        self._vocabulary = Vocabulary(folder, side_files, text.vocab_size, trust_remote_code)
        self._metadata = Metadata(folder, side_files, config.model_type)
        self.modelfile = self._vocabulary.modelfile()
        self.notes = [*self._vocabulary.notes, *self._metadata.notes, *self.modelfile.notes]
        window = getattr(text, "sliding_window", None)
        if window and window < text.max_position_embeddings and not self._family.period:
            self.notes.append(
                f"llama.cpp ignores the sliding window, so it differs past {window} tokens."
            )

    def write(
        self,
        path: Path,
        projector_path: Path | None,
        label: str,
        packed: PackedCheckpoint,
        layer_map: LayerMap,
        schemes: Mapping[str, Scheme],
    ) -> Tally:
        """`label` is llama.cpp's name for the file's mix of types."""
        keys, tables = description.described(self._text, self._family)
        tensors = [_Planned(n, tuple(t.shape), Kind.F32, t.clone) for n, t in tables.items()]
        tensors += _Planner(self.names, packed, layer_map, schemes).tensors()
        if layer_map.ties:  # A source may store a tied table twice.
            tensors = [planned for planned in tensors if planned.name != HEAD]
        tensors.sort(key=lambda planned: natural_order(planned.name))

        own = [planned for planned in tensors if not is_of_the_tower(planned.name)]
        architecture = self._family.architecture
        keys = {f"{architecture}.{key}": value for key, value in keys.items()}
        writer = _writer(path, architecture, keys, own)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{label}"])
        self._vocabulary.add_to(writer)
        self._metadata.add_to(writer)
        self._fill(writer, own)
        if self._projector is not None:
            assert projector_path is not None
            tower = [planned for planned in tensors if is_of_the_tower(planned.name)]
            writer = _writer(projector_path, "clip", self._projector, tower)
            writer.add_type(gguf.GGUFType.MMPROJ)
            self._fill(writer, tower)

        tally = Tally()
        for planned in tensors:
            is_packed = planned.kind not in (Kind.F32, *_FLOAT_KINDS.values())
            tally.add(math.prod(planned.shape), math.prod(planned.byte_shape), is_packed=is_packed)
        return tally

    def _fill(self, writer: gguf.GGUFWriter, tensors: Sequence[_Planned]) -> None:
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for planned in tensors:
                tensor = self.names.as_in_file(planned.name, planned.make())
                writer.write_tensor_data(tensor.contiguous().view(-1).view(torch.uint8).numpy())
        finally:
            writer.close()


def _writer(
    path: Path, architecture: str, keys: Mapping[str, Any], tensors: Sequence[_Planned]
) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in keys.items():
        writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    for planned in tensors:
        shape = planned.byte_shape
        writer.add_tensor_info(
            planned.name, shape, np.dtype("uint8"), math.prod(shape), planned.kind
        )
    return writer
