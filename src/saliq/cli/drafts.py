"""`--draft`: what guesses a reply's next tokens."""

from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from saliq.core.errors import SettingsError
from saliq.engine.cache.manager import MODEST_BYTES, CacheSettings, affordable_bytes
from saliq.engine.drafting import Drafter, DraftModel, PromptLookup
from saliq.runtime.draft_layer import SavedDraftLayer
from saliq.runtime.loading import SavedModel

# Of the memory that is free for caches. The rest is the model's own.
_DRAFT_CACHE_SHARE = 4


class DraftChoice:
    """It is checked at once, and loaded after the model."""

    def __init__(self, draft: str, target: SavedModel) -> None:
        self._looks_up, self._vocabulary = draft == "lookup", target.vocabulary_size
        self._saved = None
        self._layer = SavedDraftLayer(target) if draft == "mtp" else None
        if draft not in ("lookup", "mtp", "none"):
            self._saved = SavedModel(draft, target.trust_remote_code)
            self._saved.require_language_model()
            ours, theirs = target.tokenizer(), self._saved.tokenizer()
            if ours is not None and theirs is not None and _words(ours) != _words(theirs):
                raise SettingsError(
                    f"{draft} has other tokens than {target.name}, so it cannot be its --draft."
                )

    def load(self, model: Any) -> Drafter | None:
        device: torch.device = model.device
        if self._layer is not None:
            return self._layer.load(model, CacheSettings(MODEST_BYTES // 2, reuses=False))
        if self._saved is None:
            return PromptLookup(device) if self._looks_up else None
        draft = self._saved.load_folder(model.dtype, device)
        settings = CacheSettings(affordable_bytes(device) // _DRAFT_CACHE_SHARE)
        return DraftModel(draft, self._vocabulary, settings)


def _words(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """A family's models often differ in the tokens that were added at the end."""
    return {word: at for word, at in tokenizer.get_vocab().items() if at < tokenizer.vocab_size}
