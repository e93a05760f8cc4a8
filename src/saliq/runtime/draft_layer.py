"""Loading a model's own layer for multi-token prediction, which transformers leaves out."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from saliq.checkpoint.draft_weights import draft_ends, draft_keys, within_block
from saliq.checkpoint.weights import View, Weights
from saliq.conversion.packed import PackedCheckpoint, open_located
from saliq.core.devices import explain_out_of_memory
from saliq.core.errors import ModelError, SettingsError
from saliq.engine.cache.manager import CacheSettings
from saliq.engine.draft_layer import DraftLayer
from saliq.hf.pretrained import load_pretrained
from saliq.runtime.loading import SavedModel
from saliq.runtime.stored import Packing

_BLOCK, _LAST_NORM = "model.layers.0.", "model.norm.weight"
_TABLES = ("model.embed_tokens.weight", "lm_head.weight")


class _Renamed(View):
    def __init__(self, base: Weights, keys: Mapping[str, str]) -> None:
        """`keys` has, for each new one, that of `base`."""
        super().__init__(base)
        self._keys, self.tensors = keys, {new: base.tensors[old] for new, old in keys.items()}

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        wanted = list(names)
        found = self.base.read([self._keys[name] for name in wanted])
        return {name: found[self._keys[name]] for name in wanted}


def _of_last_block(whole: PretrainedConfig) -> PretrainedConfig:
    """For a model with that block alone, and a single token."""
    config: Any = copy.deepcopy(whole.get_text_config())
    depth = config.num_hidden_layers
    for name, value in vars(config).items():
        if "layer" in name and isinstance(value, list) and len(value) == depth:
            setattr(config, name, value[-1:])
    if hasattr(config, "first_k_dense_replace"):
        config.first_k_dense_replace = int(config.first_k_dense_replace > depth)
    config.num_hidden_layers, config.vocab_size = 1, 1
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    config.tie_word_embeddings = False
    return config


class _Joining(nn.Module):
    def __init__(self, embeddings: nn.Module, norm: Any, weight: Tensor, *gains: Tensor) -> None:
        """The two norms are copies of the model's, which knows whether 1 is added to a gain."""
        super().__init__()
        self.embeddings, self.weight = embeddings, weight
        self.norms = nn.ModuleList(copy.deepcopy(norm) for _ in gains)
        for own, gain in zip(self.norms, gains, strict=True):
            own.weight = nn.Parameter(gain, requires_grad=False)

    def forward(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        halves = self.norms[0](self.embeddings(tokens)), self.norms[1](hidden)
        return nn.functional.linear(torch.cat(halves, -1), self.weight)


class SavedDraftLayer:
    """The first of a model's, which also guesses the tokens after its own. It is found at once."""

    def __init__(self, saved: SavedModel) -> None:
        self._saved, location = saved, replace(saved.location, with_drafts=True)
        self._packed = open_located(location)
        self._weights = self._packed.checkpoint if self._packed else location.open_checkpoint()
        keys = draft_keys(location.config, self._weights.tensors)
        if (first := next(draft_ends(keys), None)) is None:
            raise SettingsError(
                f"--draft mtp needs a layer for multi-token prediction, with a float eh_proj or "
                f"fc. {saved.name} has none."
            )
        prefix, self._ends = first
        self._block = prefix if within_block(prefix) == "" else f"{prefix}layers.0."
        width = saved.config.get_text_config().hidden_size
        shapes = (width, 2 * width), (width,), (width,), (width,)
        for key, shape in zip(self._ends, shapes, strict=True):
            if (found := self._weights.tensors[key].shape) != shape:
                raise ModelError(
                    f"The tensor {key} in {saved.folder} has the shape {list(found)}, but the "
                    f"configuration calls for {list(shape)}."
                )

    def _renamed(self, names: Iterable[str]) -> dict[str, str]:
        """For the block's own, each name in a model of one block, with the stored one."""
        own = (name for name in names if name.startswith(self._block))
        return {_BLOCK + name.removeprefix(self._block): name for name in own}

    def _one_block(self, dtype: torch.dtype, device: torch.device) -> Any:
        saved, whole = self._saved, self._packed
        keys = self._renamed(self._weights.tensors) | {_LAST_NORM: self._ends.last_norm}
        weights, packed = _Renamed(self._weights, keys), None
        if whole and (layers := self._renamed(whole.layers)):
            sizes = {new: whole.layers[old] for new, old in layers.items()}
            schemes = {new: whole.schemes[old] for new, old in layers.items()}
            packed = PackedCheckpoint(
                whole.location, weights, whole.declared, whole.format, sizes, schemes
            )
        config = _of_last_block(saved.config)
        tensors = weights.read(packed.float_keys if packed else keys)
        tensors |= {key: torch.zeros(1, config.hidden_size) for key in _TABLES}
        edit = Packing(packed, device) if packed else None
        model = load_pretrained(saved.folder, config, dtype, saved.trust_remote_code, edit, tensors)
        return nn.Module.to(model, device)

    def load(self, target: Any, settings: CacheSettings) -> DraftLayer:
        """It shares the embeddings and the head of the `target`, which is the saved model."""
        dtype, device = target.dtype, target.device
        with explain_out_of_memory(f"loading the draft layer of {self._saved.name}"):
            model = self._one_block(dtype, device)
            stored = self._weights.read(self._ends[:3])
            own = (stored[key].to(device, dtype) for key in self._ends[:3])
            joining = _Joining(target.get_input_embeddings(), model.model.norm, *own)
        model.set_output_embeddings(target.get_output_embeddings())
        model.config.vocab_size = self._saved.vocabulary_size
        return DraftLayer(target, model, joining, settings)
