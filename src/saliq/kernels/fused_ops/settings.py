"""What the fused ops compute."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

# A kernel knows each by its place here.
ACTIVATIONS = (functional.silu, partial(functional.gelu, approximate="tanh"))

# Tokens in a page of the KV cache, and at most in a tile of a prompt.
PAGE, TILE = 128, 128
# A recurrent state may stay so many tokens behind its sequence, and they can then be taken back.
LAG = 8

# Cosines and sines `[..., rows, rotary_dim]`. They rotate a head's first half against its second,
# or the halves of its first `rotary_dim` channels.
Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x ** 2) + epsilon) * (offset + weight)`"""

    weight: Tensor
    epsilon: float
    offset: float


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention. A query sees `window` tokens, its own included; 0 is all.

    Layers that share pages form one of the model's `kv_groups`, and this one is in `kv_group`. A
    page has each layer's `[2, num_kv_heads, PAGE, head_dim]` in turn, keys before values. This
    layer's starts at element `place * PAGE`.

    With a `latent_dim`, there is one key head, and no window, cap, norm, sink or rotation. So many
    of the key's first channels are the value, and the page holds keys alone.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    place: int = 0
    kv_group: int = 0
    kv_groups: int = 1
    window: int = 0
    scale: float = 1.0
    softcap: float = 0.0
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    sinks: Tensor | None = None  # For each query, one more score, whose value is zero.
    latent_dim: int = 0

    @property
    def page_shape(self) -> tuple[int, int, int, int]:
        return 1 if self.latent_dim else 2, self.num_kv_heads, PAGE, self.head_dim


@dataclass(frozen=True)
class DeltaSpec:
    """One layer of the gated delta rule (Yang, Kautz and Hatamizadeh, 2025), as Qwen3.5 has it.

    Each value head of a sequence has a *cell*: its float32 state `[key_dim, value_dim]`, and then
    `slots` for the inputs of the last tokens, each in that of its column modulo `slots`. A slot has
    the head's query, key and value before the convolution, its strength and its step, as `dtype`.
    Cells fill pages of `page_elements`, and this layer's start at `first_cell`.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    dtype: torch.dtype
    first_cell: int = 0
    page_elements: int = 0

    @property
    def slots(self) -> int:
        return LAG + self.taps

    @property
    def slot_width(self) -> int:
        return _rounded_up(2 * self.key_dim + self.value_dim + 2, 8)

    @property
    def state_bytes(self) -> int:
        return 4 * self.key_dim * self.value_dim

    @property
    def cell_bytes(self) -> int:
        history_bytes = self.slots * self.slot_width * self.dtype.itemsize
        return _rounded_up(self.state_bytes + history_bytes, 64)

    def cells_per_page(self, is_fp8: bool) -> int:
        return self.page_elements * (1 if is_fp8 else self.dtype.itemsize) // self.cell_bytes

    def places(self, is_interleaved: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Where the six inputs of `FusedOps.recur` start, and their strides between key heads."""
        group = self.value_heads // self.key_heads
        wide, narrow = 2 * (self.key_dim,) + 2 * (group * self.value_dim,), (group, group)
        apart = 1 if is_interleaved else self.key_heads
        starts = tuple(apart * sum(own[:at]) for own in (wide, narrow) for at in range(len(own)))
        return starts, 4 * (sum(wide),) + 2 * (sum(narrow),) if is_interleaved else wide + narrow


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


@dataclass(frozen=True)
class DeltaWeights:
    """If it `is_interleaved`, as in Qwen3-Next, the inputs of each key head lie together."""

    convolution: Tensor  # [queries, keys and values, 1, taps]
    log_rates: Tensor
    step_biases: Tensor
    gains: Tensor  # of the norm of each head's output
    epsilon: float
    is_interleaved: bool

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.convolution, self.log_rates, self.step_biases, self.gains


class Rows(NamedTuple):
    """The tokens of one pass, from any sequences.

    `pages` has addresses: for each sequence in turn, and each `PAGE` of its tokens, one for each KV
    group. They hold E4M3 numbers if `is_fp8`. `table` is `[3, rows]`: where the row's sequence
    starts in `pages`, its column there, and whether it attends alone. A row with column -1 is
    filler. All three tensors are int64.

    Rows that attend alone are among the first `alone`, and with more `splits`, more of a GPU works
    on each. The others attend in `tiles`, `[2, tiles]`: a first row, and how many rows of its
    sequence follow from there. Rows that are `apart` are all alone, and no two share a sequence.

    For recurrent layers, `spans` is `[5, sequences]`: a first row; how many follow from there;
    where its pages of cells start in `pages`; how many tokens its states have taken in, which are
    *settled*; and how many they shall have afterwards. With -1 there, its cells stay as they are.
    """

    table: Tensor
    pages: Tensor
    tiles: Tensor
    alone: int
    apart: bool
    splits: int = 1
    is_fp8: bool = False
    spans: Tensor | None = None


class MixtureOps(Protocol):
    """A pair is a token with one of its `top_k` experts. A choice past the last expert is none."""

    def score(self, x: Tensor, weight: Tensor) -> Tensor:
        """A router's logits, `[tokens, experts]`."""

    def route(
        self, logits: Tensor, top_k: int, normalizes: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The largest shares of a softmax, as `dtype`, and whose they are: `[tokens, top_k]`."""

    def spread(self, x: Tensor, choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        """A row for each pair, sorted by expert; where each expert's start; and each pair's row."""

    def collect(
        self, outputs: Tensor, places: Tensor, choices: Tensor, shares: Tensor, experts: int
    ) -> Tensor:
        """For each token, the sum of its pairs' rows times their shares.

        The rows of no expert may hold anything.
        """


class FusedOps(Protocol):
    """All tensors have one dtype and one device."""

    name: str
    mixture: MixtureOps | None

    def normalize(self, x: Tensor, norm: Norm, addend: Tensor | None) -> tuple[Tensor, Tensor]:
        """`x + addend`, and that normalized."""

    def gate(self, both: Tensor, activation: int) -> Tensor:
        """The activation of the last axis's first half, times its second half."""

    def attend(
        self, qkv: Tensor, rotation: Rotation | None, heads: AttentionSpec, rows: Rows
    ) -> Tensor:
        """Normalize and rotate queries and keys, store keys and values, and attend."""

    def recur(
        self, wide: Tensor, narrow: Tensor, spec: DeltaSpec, weights: DeltaWeights, rows: Rows
    ) -> Tensor:
        """Convolve, go through the delta rule, and normalize and gate what is read from the state.

        `wide` has queries, keys, values and gates, and `narrow` has strengths and steps.
        """

    def rescore(self, logits: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Coarse `logits` of `x`, with each row's likeliest replaced by those of `weight`."""

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """An ordinary linear layer. On a CPU, `weight` may be narrower than `x`."""
