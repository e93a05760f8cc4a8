"""A GGUF file's tensors under the model's own names, with its layers still packed."""

import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from saliq.checkpoint.weight_files import TensorInfo
from saliq.checkpoint.weights import Weights
from saliq.conversion.contents import Tally
from saliq.conversion.llama_cpp import description, rotary
from saliq.conversion.llama_cpp.header import Header, StoredTensor, read_header
from saliq.conversion.llama_cpp.names import HEAD, TensorNames, is_of_the_tower
from saliq.core.errors import ModelError
from saliq.core.names import PROJECTOR_FILE
from saliq.formats import gguf_blocks
from saliq.formats.gguf import BLOCKS_PART
from saliq.hf.config import read_config
from saliq.hf.experts import Experts, is_experts
from saliq.hf.linears import is_linear
from saliq.hf.skeleton import build_skeleton
from saliq.schemes.ggml import TYPES, GgmlScheme

_FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_ROWS_AT_ONCE = 4096


@functools.cache
def _scheme(kind: Kind) -> GgmlScheme | None:
    """`None` if the gguf library cannot expand it either."""
    if kind.name in TYPES:
        return TYPES[kind.name]
    block, size = gguf.GGML_QUANT_SIZES[kind]
    scheme = GgmlScheme(8 * size // block, block, name=kind.name, block=block, block_bytes=size)
    try:
        gguf_blocks.values(torch.zeros(1, size, dtype=torch.uint8), scheme)
    except NotImplementedError:
        return None
    return scheme


class GgufWeights(Weights):
    """The model is the one that `folder` describes. Packed embeddings are read as floats."""

    def __init__(self, file: Path, header: Header, folder: Path) -> None:
        self.folder, self.tensors, self._file = folder, {}, file
        self.layers: dict[str, tuple[int, int]] = {}
        self.schemes: dict[str, GgmlScheme] = {}
        self._expanded: dict[str, StoredTensor] = {}  # stored packed, but read as floats
        self._makers: dict[str, Callable[[], Tensor]] = {}
        config = read_config(folder)
        self._names, self._left = TensorNames(config), dict(header.tensors)
        architecture = description.family_of(config).architecture
        if (stated := header.keys.get("general.architecture")) != architecture:
            raise ModelError(f"{file} holds a {stated!r:.80} model, and {folder} is not one.")
        if config.get_text_config() is not config:
            self._left |= read_header(_projector_beside(file)).tensors
        with torch.device("meta"):
            model = build_skeleton(config, trust_remote_code=False)
        self._add_model(model)
        blocks = config.get_text_config().num_hidden_layers
        drafts = header.keys.get(f"{architecture}.nextn_predict_layers")
        for name in self._left.keys() - rotary.TENSORS:
            if not (drafts and name.startswith(f"blk.{blocks}.")):
                raise ModelError(f"{file} holds {name[:80]}, for which its model has no place.")

    def _add_model(self, model: Any) -> None:
        modules, tied = dict(model.named_modules()), model.all_tied_weights_keys
        for name, like in model.state_dict().items():
            owner, _, last = name.rpartition(".")
            if is_experts(modules[owner]):
                self._add_experts(owner, Experts.of(modules[owner]), last)
            elif self._names.is_unused(name):
                self._add(name, like.shape, like.dtype, functools.partial(torch.zeros, like.shape))
            elif name not in tied or HEAD in self._left:
                own = self._names.of(name)
                self._add_tensor(name, own, tuple(like.shape), is_linear(modules[owner]))

    def _take(self, name: str, gguf_name: str | None, shape: tuple[int, ...]) -> StoredTensor:
        if gguf_name is None or (stored := self._left.pop(gguf_name, None)) is None:
            raise ModelError(f"The tensor {gguf_name or name} is missing from {self._file}.")
        if stored.shape != shape:
            raise ModelError(
                f"The tensor {gguf_name} in {stored.file} has the shape {list(stored.shape)}, "
                f"but the configuration calls for {list(shape)}."
            )
        if stored.kind not in _FLOATS and _scheme(stored.kind) is None:
            raise ModelError(
                f"{gguf_name} in {stored.file} is {stored.kind.name}, which is not read."
            )
        return stored

    def _add(
        self,
        key: str,
        shape: Iterable[int],
        dtype: torch.dtype,
        make: Callable[[], Tensor],
        file: Path | None = None,
    ) -> None:
        self.tensors[key], self._makers[key] = (
            TensorInfo(tuple(shape), dtype, file or self._file),
            make,
        )

    def _add_layer(self, layer: str, stored: StoredTensor, make: Callable[[], Tensor]) -> None:
        scheme = _scheme(stored.kind)
        assert scheme is not None
        self.layers[layer], self.schemes[layer] = (stored.shape[-2], stored.shape[-1]), scheme
        self._add(f"{layer}.{BLOCKS_PART}", stored.byte_shape[-2:], torch.uint8, make, stored.file)

    def _add_tensor(self, name: str, own: str | None, shape: tuple[int, ...], packs: bool) -> None:
        stored, gguf_name = self._take(name, own, shape), str(own)
        in_model = functools.partial(self._names.as_in_model, gguf_name)
        if packs and stored.kind not in _FLOATS and not is_of_the_tower(gguf_name):
            self._add_layer(name.removesuffix(".weight"), stored, lambda: in_model(stored.read()))
            return
        dtype = _FLOATS.get(stored.kind, torch.float32)
        self._add(
            name, shape, dtype, lambda: in_model(_floats(gguf_name, stored, dtype)), stored.file
        )
        if stored.kind not in _FLOATS:
            self._expanded[name] = stored

    def _add_experts(self, module: str, experts: Experts, stack: str) -> None:
        roles, (outputs, inputs) = experts.stacks[stack], experts.shape(stack)
        shape = experts.count, outputs // len(roles), inputs
        names = {role: self._names.of(f"{module}.{role}.weight") for role in roles}
        parts = {role: self._take(f"{module}.{role}", own, shape) for role, own in names.items()}
        if all(stored.kind not in _FLOATS for stored in parts.values()):
            for role, stored in parts.items():
                for index in range(experts.count):
                    make = functools.partial(stored.read, index)
                    self._add_layer(f"{module}.{index}.{role}", stored, make)
            return
        dtype = next(_FLOATS[stored.kind] for stored in parts.values() if stored.kind in _FLOATS)

        def joined() -> Tensor:
            return torch.cat([_floats(str(names[r]), own, dtype) for r, own in parts.items()], 1)

        self._add(f"{module}.{stack}", (experts.count, outputs, inputs), dtype, joined)

    def size(self) -> dict[str, Any]:
        """As the files have it."""
        tally, layers = Tally(), dict(self.layers)
        for key, info in self.tensors.items():
            if stored := self._expanded.get(key):
                layers[key] = info.count // info.shape[-1], info.shape[-1]
            is_packed = stored is not None or key.endswith(BLOCKS_PART)
            tally.add(info.count, (stored or info).bytes, is_packed=is_packed)
        return tally.summary(layers)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._makers[name]() for name in names}


def _projector_beside(file: Path) -> Path:
    if not (
        found := [*file.parent.glob(PROJECTOR_FILE), *sorted(file.parent.glob("*mmproj*.gguf"))]
    ):
        raise ModelError(f"{file} is of a vision model, but no mmproj file lies beside it.")
    return found[0]


def _floats(name: str, stored: StoredTensor, dtype: torch.dtype) -> Tensor:
    if (scheme := None if stored.kind in _FLOATS else _scheme(stored.kind)) is None:
        return stored.read().view(_FLOATS[stored.kind]).to(dtype)
    values = torch.empty(math.prod(stored.shape[:-1]), stored.shape[-1], dtype=dtype)
    rows = stored.read().view(len(values), -1)
    for place, part in zip(values.split(_ROWS_AT_ONCE), rows.split(_ROWS_AT_ONCE), strict=True):
        if not place.copy_(gguf_blocks.values(part, scheme)).isfinite().all():
            raise ModelError(f"The tensor {name} in {stored.file} holds NaN or infinite values.")
    return values.view(stored.shape)
