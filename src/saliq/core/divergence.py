"""How far a quantized model's predictions are from the original's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_LOGITS_AT_ONCE = 1 << 21


@dataclass
class Comparison:
    """Running sums over predicted tokens."""

    tokens: int = 0
    original_loss: float = 0.0
    loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0
    # Of a model without a head, which predicts no tokens: squares of its output, and of the error.
    energy: float = 0.0
    error_energy: float = 0.0

    def add(self, original: Tensor, quantized: Tensor, targets: Tensor | None = None) -> None:
        """Count logits `[tokens, vocabulary]`. Perplexity needs the `targets` `[tokens]`."""
        rows = max(1, _LOGITS_AT_ONCE // original.shape[-1])
        for start in range(0, len(original), rows):
            part = slice(start, start + rows)
            expected = original[part].float().log_softmax(-1)
            actual = quantized[part].float().log_softmax(-1)
            # A token that the original rules out (-inf) adds nothing.
            terms = torch.where(expected.isneginf(), 0.0, expected.exp() * (expected - actual))
            self.divergence += terms.sum().item()
            self.agreements += int((expected.argmax(-1) == actual.argmax(-1)).sum())
            if targets is not None:
                chosen = targets[part, None].to(expected.device)
                self.original_loss -= expected.gather(1, chosen).sum().item()
                self.loss -= actual.gather(1, chosen).sum().item()
        self.tokens += len(original)

    def add_hidden(self, original: Tensor, quantized: Tensor) -> None:
        self.energy += original.double().square().sum().item()
        self.error_energy += (quantized - original).double().square().sum().item()

    @property
    def hidden_error(self) -> float:
        """The squared error of the last hidden states, as a share of their own squares."""
        return self.error_energy / self.energy

    def __add__(self, other: "Comparison") -> "Comparison":
        return Comparison(**{name: v + getattr(other, name) for name, v in vars(self).items()})

    @property
    def kl(self) -> float:
        """Mean KL(original || quantized), in nats."""
        return max(self.divergence / self.tokens, 0.0)

    @property
    def top1(self) -> float:
        return self.agreements / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss / self.tokens)

    @property
    def original_perplexity(self) -> float:
        return math.exp(self.original_loss / self.tokens)
