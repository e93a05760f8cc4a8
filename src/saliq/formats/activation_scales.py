"""The divisors that AutoAWQ and llm-awq put after the activation of an ungated MLP.

For these families transformers expects one in every block of an AWQ checkpoint, and divides by
uninitialised memory if it is missing. vLLM refuses a checkpoint that has one.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Mlp(NamedTuple):
    """The names of three siblings, in the order in which they run."""

    producer: str
    activation: str
    consumer: str


_NEOX = Mlp("dense_h_to_4h", "act", "dense_4h_to_h")
_STARCODER = Mlp("c_fc", "act", "c_proj")
FAMILIES = {
    "bloom": _NEOX._replace(activation="gelu_impl"),
    "falcon": _NEOX,
    "gpt_bigcode": _STARCODER,
    "gpt_neox": _NEOX,
    "gptj": Mlp("fc_in", "act", "fc_out"),
    "mpt": Mlp("up_proj", "act", "down_proj"),
    "starcoder2": _STARCODER,
}


def expected_scales(model_type: object, outputs: Mapping[str, int]) -> dict[str, int]:
    """The key and length of each divisor, given the number of outputs of each linear."""
    if (mlp := FAMILIES.get(str(model_type))) is None:
        return {}
    return {
        f"{name.removesuffix(mlp.producer)}{mlp.activation}.scales": count
        for name, count in outputs.items()
        if name.endswith(f".{mlp.producer}")
    }


def ones(count: int) -> Tensor:
    return torch.ones(count, dtype=torch.float16)


def consumer_of(key: str) -> list[str]:
    """The names that the linear which reads the divided activation may have."""
    parent, _, activation = key.removesuffix(".scales").rpartition(".")
    kin = {mlp.consumer for mlp in FAMILIES.values() if mlp.activation == activation}
    return [f"{parent}.{consumer}" for consumer in sorted(kin)]
