"""What a model can do and still give the logits of a single run. Each is tried when first asked."""

import logging
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from saliq import kernels
from saliq.engine.cache.snapshots import CachedPrefix
from saliq.engine.runners.eager_batch import EagerBatch
from saliq.engine.runners.eager_sequence import EagerSequence
from saliq.hf.caches import has_attention, spoil_recurrent_states

SAMPLE_TOKENS = 27

_STEPS = 3
# Shares of the logits' spread: above what rounding does to deep models, below what faults do.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
_STRICT_TOLERANCE = 5e-5
_MASKED_LOGIT = -1e4

_log = logging.getLogger(__name__)


class Capabilities:
    """`sample` is `SAMPLE_TOKENS` tokens of ordinary text."""

    def __init__(self, model: Any, sample: list[int]) -> None:
        self._model = model
        self._long, self._short = list(sample[:-_STEPS]), list(sample[10:15])
        self._following = list(sample[-_STEPS:])
        self._media_verdicts: dict[frozenset[str], bool] = {}

    @cached_property
    def interleaves(self) -> bool:
        """False if the model keeps a sequence's state in its own modules."""
        return passes(self._try_interleaving)

    @cached_property
    def resumes(self) -> bool:
        """Whether several tokens at once can follow those in a cache."""
        return self.interleaves and passes(self._try_resuming)

    @cached_property
    def batches(self) -> bool:
        return self.interleaves and passes(self._try_batching)

    def batches_with_media(self, seq: EagerSequence) -> bool:
        """Whether the cache and the positions are all that is left of such pictures."""
        kind = frozenset(seq.media)
        if kind not in self._media_verdicts:
            self._media_verdicts[kind] = passes(lambda: self._try_media(seq))
        return self._media_verdicts[kind]

    @cached_property
    def _expected(self) -> list[Tensor]:
        return self._alone(self._long)

    def _started(self, prompt: list[int]) -> EagerSequence:
        seq = EagerSequence(self._model, prompt)
        seq.forward()
        return seq

    def _alone(self, prompt: list[int], meanwhile: Callable[[], object] = list) -> list[Tensor]:
        seq = EagerSequence(self._model, prompt)
        logits = [seq.forward()]
        meanwhile()
        for token in self._following:
            seq.tokens.append(token)
            logits.append(seq.forward())
        return logits

    def _try_interleaving(self) -> bool:
        disturbed = self._alone(self._long, lambda: self._started(self._short))
        if all(map(torch.equal, disturbed, self._expected)):
            return True
        # Some kernels do not sum in the same order twice.
        is_repeatable = all(map(torch.equal, self._alone(self._long), self._expected))
        return not is_repeatable and self._agree(disturbed[1:], self._expected[1:])

    def _try_resuming(self) -> bool:
        first = EagerSequence(self._model, self._long)
        if first.cache is None:
            return False
        first.forward(len(self._long) - 2)

        def read_on(cache: Any) -> Tensor:
            return EagerSequence(
                self._model, self._long, start=CachedPrefix(cache, first.num_computed)
            ).forward()

        # Some recurrent layers start afresh when given several tokens. 16-bit noise can hide that.
        spoiled = first.fork().cache
        if spoil_recurrent_states(spoiled) and not read_on(spoiled).isnan().any():
            return False
        return self._agree([read_on(first.cache)], self._expected[:1])

    def _try_batching(self) -> bool:
        """Two unequal rows run together, and then the shorter one goes on alone."""
        seqs = [self._started(self._long), self._started(self._short)]
        batches: list[Any] = []
        logits = []
        for token, staying in zip(self._following, (seqs, seqs, seqs[1:]), strict=True):
            for seq in staying:
                seq.tokens.append(token)
            batches = batches or [EagerBatch.of(seq) for seq in seqs]
            if not all(batches):
                return False
            batches = [EagerBatch.merged(batches, staying)]
            logits.append(batches[0].decode())
        # A model that is told no positions may count the padding, and the harm can be slight.
        is_suspect = batches[0].positions is None and has_attention(batches[0].cache)
        if is_suspect and self._model.dtype != torch.float32:
            return False
        short = self._alone(self._short)
        return (
            self._agree([logits[0][0], logits[1][0]], self._expected[1:3])
            and self._agree([logits[0][1], logits[1][1]], short[1:3], is_strict=is_suspect)
            and self._agree([logits[2][0]], short[3:])
        )

    def _try_media(self, seq: EagerSequence) -> bool:
        batch = EagerBatch.of(seq.fork())
        if batch is None:
            return False
        return self._agree(
            [EagerBatch.merged([batch], batch.seqs).decode()[0]], [seq.fork().forward()]
        )

    def _agree(self, found: list[Tensor], expected: list[Tensor], is_strict: bool = False) -> bool:
        """A fault shows at every step. Rounding that sends a token to another expert does not."""
        pairs = zip(found, expected, strict=True)
        return any(logits_agree(*pair, self._model.dtype, is_strict) for pair in pairs)


def logits_agree(
    ours: Tensor, theirs: Tensor, dtype: torch.dtype, is_strict: bool = False, leeway: float = 1
) -> bool:
    """Both are one token's, from a model that computes in `dtype`."""
    unmasked = theirs > _MASKED_LOGIT
    ours, theirs = ours[unmasked], theirs[unmasked]
    tolerance = _STRICT_TOLERANCE if is_strict else _TOLERANCES[dtype]
    allowed = leeway * tolerance * (theirs - theirs.mean()).norm()
    return bool((ours - theirs).norm() <= allowed + torch.finfo(dtype).eps * theirs.norm())


def rope_switch_length(config: Any) -> float:
    """The length from which some models treat a whole forward pass differently."""
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [
        one["original_max_position_embeddings"]
        for one in (rope, *rope.values())
        if isinstance(one, dict) and one.get("rope_type") == "longrope"
    ]
    if getattr(config, "attn_temperature_tuning", False):
        lengths.append(config.floor_scale)
    return min(lengths, default=math.inf)


def passes(trial: Callable[[], bool]) -> bool:
    try:
        # Rounding activations to 8 bits would blur every comparison.
        with torch.inference_mode(), kernels.exact():
            return trial()
    except Exception:  # A model refuses what it was not written for in any way that it likes.
        _log.debug("The model failed a trial.", exc_info=True)
        return False
