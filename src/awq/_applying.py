"""`--load_awq` and rounding, a block at a time, with the functions that do it to a whole model."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.utils import GENERATION_CONFIG_NAME

from awq._search_cache import SearchCache, apply_clips, apply_scales, check_fit
from awq.models._saving import publish
from awq.quantize.pre_quant import get_blocks
from saliq.checkpoint.side_files.local_paths import without_paths
from saliq.conversion.staging import Staging, Unit
from saliq.conversion.state_dict_file import write_entries
from saliq.core.errors import ModelError, OutputError, first_line
from saliq.core.files import write_atomically
from saliq.core.names import CONFIG_FILE
from saliq.hf.result_keys import as_published
from saliq.hf.skeleton import Block, dtype_plan
from saliq.layers.activations import fold_activation_scales
from saliq.source.model import Source
from saliq.source.walk import release_heap


def _alone(block: Block, config: Any) -> nn.Module:
    """A model with a copy of this block under its usual name, and nothing else."""
    *path, stack, index = block.name.split(".")
    holder = model = nn.Module()
    model.config = config
    for name in path:
        holder.add_module(name, inner := nn.Module())
        holder = inner
    holder.add_module(stack, blocks := nn.ModuleList())
    blocks.add_module(index, copy.deepcopy(block.module))
    return model


def _stands_alone(source: Source, cache: SearchCache) -> bool:
    """Whether each block can be changed without a look at any other part."""
    if [block.module for block in source.blocks] != list(get_blocks(source.model)):
        return False
    starts = tuple(block.path("") for block in source.blocks)

    def home(name: str) -> str | None:
        return next(filter(name.startswith, starts), None)

    groups = [(by, *to) for by, to, _ in cache.scales] + [(name,) for name, _ in cache.clips]
    shared = (name for name, names in source.ties.items() if len(names) > 1)
    homes = [set(map(home, names)) for names in groups]
    return not any(map(home, shared)) and all(len(h) == 1 and None not in h for h in homes)


class Applied:
    """The model in `source`, in `dtype`, with the `cache` applied and then each block `rounded`."""

    def __init__(
        self,
        source: Source,
        dtype: torch.dtype,
        cache: SearchCache,
        rounded: Callable[[nn.Module], object],
    ) -> None:
        self.source, self._dtype, self._cache, self._rounded = source, dtype, cache, rounded
        self._planned = dtype_plan(source.model, dtype)
        self._ties = {name: names[0] for name, names in source.ties.items() if name != names[0]}

    @classmethod
    def open(
        cls,
        folder: Path,
        trust_remote_code: bool,
        dtype: torch.dtype,
        cache: SearchCache,
        rounded: Callable[[nn.Module], object],
    ) -> Self | None:
        """`None` for a model or a search that only works whole. It reads no weights."""
        try:
            source = Source(folder, trust_remote_code)
        except ModelError:  # If transformers cannot load it either, that says why.
            return None
        check_fit(source.model, cache)
        return cls(source, dtype, cache, rounded) if _stands_alone(source, cache) else None

    def _read(self, name: str) -> Tensor:
        tensor = self.source.read([name])[name]
        dtype = (self._planned(name) or self._dtype) if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def _block(self, block: Block, is_float: bool) -> dict[str, Tensor]:
        model, own = _alone(block, self.source.config), self._cache.within(block.name)
        names = self.source.block_names(block).values()
        model.load_state_dict({n: self._read(n) for n in names}, strict=False, assign=True)
        apply_scales(model, own.scales)
        apply_clips(model, own.clips)
        self._rounded(model)
        if is_float:
            fold_activation_scales(model)
        return model.state_dict()

    def _parts(self, is_float: bool) -> Iterator[Unit]:
        """By the names in the running model, and each tied tensor under its first."""
        source = self.source
        starts = tuple(block.path("") for block in source.blocks)
        for name, tensor in source.model.state_dict().items():
            if not name.startswith(starts) and name not in self._ties:
                yield name, {name: self._read(name) if name in source.origins else tensor}
        for block in source.blocks:
            release_heap()
            yield block.path(""), self._block(block, is_float)

    def save_state_dict(self, path: Path) -> None:
        entries = ((n, n, t) for _, part in self._parts(is_float=False) for n, t in part.items())
        try:
            write_atomically(path, lambda partial: write_entries(partial, entries, self._ties))
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the second.
            raise OutputError(f"{path} cannot be written: {first_line(error)}") from error

    def save_folder(self, folder: Path) -> None:
        """What `save_pretrained` would, but an earlier model stays until this one is whole."""
        source = self.source
        units = ((n, as_published(source.model, part)) for n, part in self._parts(is_float=True))
        config = {key: value for key, value in source.stored_config.items() if key != "torch_dtype"}
        config["dtype"] = str(self._dtype).removeprefix("torch.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".saliq-", dir=folder) as scratch:
                staging = Staging(Path(scratch))
                staging.add_weights(units)
                files = source.side_files.items()
                is_needed = (GENERATION_CONFIG_NAME, ".py")
                staging.add_copies({name: file for name, file in files if name.endswith(is_needed)})
                publish(
                    staging.files, {CONFIG_FILE: without_paths(config)}, folder, disposable=True
                )
        except (OSError, SafetensorError) as error:
            raise OutputError(f"{folder} cannot be written: {first_line(error)}") from error
