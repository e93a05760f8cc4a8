"""What an evaluation returns."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    """Means over `tokens` predictions. `kl` is KL(original || quantized), in nats."""

    tokens: int
    perplexity: float
    original_perplexity: float
    kl: float
    top1: float


@dataclass(frozen=True)
class Evaluation(Score):
    """The score on all the text, and how it was taken. `by_kind` is empty for a given text."""

    by_kind: Mapping[str, Score]
    windows: int
    length: int
    dtype: str
    device: str
    streamed: bool
    bytes: int = 0  # of the scored model's tensors
