"""What observing a block finds: which linears share an input, and what can rescale it."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Producer:
    """The module whose output channel `rows[k]` is proportional to the group's input `k`.

    A "gain" multiplies its output by `weight`, and an "offset gain" by `1 + weight`.
    """

    name: str
    kind: Literal["gain", "offset gain", "linear"]
    rows: Tensor


@dataclass(frozen=True)
class Reader:
    """A matrix that stays float, such as a router's, and multiplies the group's input."""

    parameter: str
    input_axis: int

    @property
    def module(self) -> str:
        return self.parameter.rpartition(".")[0]


@dataclass(frozen=True, eq=False)
class ScaleGroup:
    """Linears, or modules of experts, that read one tensor. Names are relative to their block."""

    consumers: tuple[str, ...]
    producer: Producer | None
    # For each consumer, the factor with which its output joins the residual stream, or 0.
    stream_gains: tuple[float, ...]
    readers: tuple[Reader, ...] = ()
    is_routed: bool = False  # whether it is in a listed expert, which gets only some of the tokens

    @property
    def producer_name(self) -> str | None:
        return self.producer.name if self.producer else None
