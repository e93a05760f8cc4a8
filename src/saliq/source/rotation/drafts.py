"""Rotating a model's own draft layers, so that they go on fitting its embeddings and its head.

transformers does not run them, so their parts are known by the names that vLLM reads. Two scalars
that differ a little from token to token are taken at their usual values. That costs a few guesses.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from saliq.checkpoint.draft_weights import Ends, draft_ends, draft_keys, within_block
from saliq.checkpoint.weights import View, Weights
from saliq.hf.skeleton import vocabulary_tables
from saliq.source.model import Source
from saliq.source.rotation.weights import Gain, Rotated, TensorRotation

# A channel that either last norm all but ignores would else drown the others in rounding.
_MOST_STRETCH = 4.0
_EMBEDDINGS, _HEAD = "embed_tokens.weight", "shared_head.head.weight"


@dataclass(frozen=True)
class Draft:
    """By keys."""

    ends: Ends
    inner: Mapping[str, TensorRotation]  # as their namesakes in the model's blocks are
    tables: Mapping[str, TensorRotation]  # its copies of the model's
    final_gain: Gain  # the model's, which its head takes up

    @property
    def keys(self) -> set[str]:
        return {*self.ends, *self.inner, *self.tables}


def _inner(
    source: Source, keys: Iterable[str], turns: Mapping[str, TensorRotation], width: int
) -> dict[str, TensorRotation] | None:
    """`None`, if any of `keys` may touch the stream in a way that no namesake shows."""
    stored, found = source.checkpoint.tensors, {}
    own = source.stored_keys(p for b in source.blocks for p in source.block_names(b).values())
    namesakes = {(within_block(key), stored[key].shape): key for key in sorted(own)}
    for key in keys:
        name = within_block(key)
        twin = namesakes.get((name, stored[key].shape))
        if name is None or twin is None:
            if width in stored[key].shape:
                return None
        elif turn := turns.get(twin):
            if turn.gain is not None:
                weight = f"{key.removesuffix(name)}{within_block(turn.gain.weight)}"
                if turn.kind == "bias" or weight not in stored:
                    return None
                turn = replace(turn, gain=replace(turn.gain, weight=weight))
            found[key] = turn
    return found


def rotatable_drafts(source: Source) -> Iterator[Draft]:
    """None, unless the `source` is rotated."""
    if not isinstance(weights := source.checkpoint, Rotated):
        return
    turns, width = weights.turns, weights.rotation.width
    keys = draft_keys(source.stored_config, source.unloaded_keys())
    head = vocabulary_tables(source.model)[1]
    name = next((name for name, module in source.model.named_modules() if module is head), None)
    origin = source.origins.get(f"{name}.weight")
    if not (origin and (of_head := turns.get(origin.keys[0])) and of_head.gain):
        return
    for prefix, ends in draft_ends(keys):
        if source.checkpoint.tensors[ends.joining].shape != (width, 2 * width):
            continue
        copies = {prefix + _EMBEDDINGS: TensorRotation("layer"), prefix + _HEAD: of_head}
        rest = {own for own in keys if own.startswith(prefix)} - {*ends, *copies}
        if inner := _inner(source, rest, turns, width):
            tables = {own: turn for own, turn in copies.items() if own in keys}
            yield Draft(ends, inner, tables, of_head.gain)


class RotatedDraft(View):
    """The head has taken up the model's last gains, and the draft's own have no other place.

    So the draft's stream is stretched by the ratio of the two before it is rotated.
    """

    def __init__(self, base: Weights, draft: Draft, model: Rotated, hidden_rms: float) -> None:
        """`hidden_rms` is the usual RMS of the original's last hidden states."""
        super().__init__(base)
        self._draft, self._rotation, self._fetch = draft, model.rotation, model.unrotated
        self._final = draft.final_gain.values(self._fetch)
        self._hidden_rms = hidden_rms
        ratios = (self._gain(draft.ends.last_norm) / self._final).nan_to_num(1.0)
        usual = float(ratios.abs().median()) or 1.0
        sizes = ratios.abs().clamp(usual / _MOST_STRETCH, usual * _MOST_STRETCH)
        # So that the norms inside find the stream as large as it was.
        energies = self._joining().square().sum(1).clamp(min=1e-30)
        self._last_gain = float((energies @ sizes.square() / energies.sum()).sqrt())
        self._stretch = sizes.copysign(ratios) / self._last_gain

    def _gain(self, key: str) -> Tensor:
        return replace(self._draft.final_gain, weight=key).values(self._fetch)

    def _joining(self) -> Tensor:
        """With its norms' gains. The hidden state now comes without the model's last ones."""
        ends = self._draft.ends
        of_hidden = self._gain(ends.hidden_norm) * self._final / self._hidden_rms
        return self._fetch(ends.joining) * torch.cat((self._gain(ends.embedding_norm), of_hidden))

    def _turned(self, key: str) -> Tensor:
        draft, turned, dtype = self._draft, self._rotation.turned, self.tensors[key].dtype
        if key in draft.tables:
            return draft.tables[key].apply(key, self._fetch, self._rotation, dtype)
        if key == draft.ends.joining:
            halves = turned(self._joining().unflatten(1, (2, -1)))
            return turned(halves.flatten(1), 0, self._stretch, dtype)
        if key in draft.ends or draft.inner[key].kind == "gain":
            gain = self._last_gain if key == draft.ends.last_norm else 1.0
            return torch.full(self._final.shape, gain - draft.final_gain.offset, dtype=dtype)
        turn = draft.inner[key]
        gains = turn.gain.values(self._fetch) / self._stretch if turn.gain else self._stretch
        return turned(self._fetch(key), turn.axis, gains, dtype)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        wanted, own = set(names), self._draft.keys
        return self.base.read(wanted - own) | {key: self._turned(key) for key in wanted & own}
