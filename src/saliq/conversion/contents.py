"""What a quantized checkpoint holds, whether it is on disk or is yet to be written."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from saliq.checkpoint.weight_files import TensorInfo
from saliq.checkpoint.weights import Weights
from saliq.conversion.locating import Location
from saliq.formats import activation_scales
from saliq.formats.format import Declared, Format
from saliq.formats.registry import COMPRESSED_TENSORS, usual_format
from saliq.schemes.base import Scheme


def most_common_scheme(
    layers: Mapping[str, tuple[int, int]], schemes: Mapping[str, Scheme]
) -> Scheme:
    weights: Counter[Scheme] = Counter()
    for layer, (outputs, inputs) in layers.items():
        weights[schemes[layer]] += outputs * inputs
    return max(weights, key=lambda scheme: (weights[scheme], scheme.bits))


class Contents:
    """Layers go by their stored names. Each has `(outputs, inputs)` in `layers`, and a scheme.

    `scheme` is that of most weights.
    """

    is_written = False

    def __init__(
        self,
        location: Location,
        checkpoint: Weights,
        declared: Declared | None,
        format: Format,
        layers: Mapping[str, tuple[int, int]],
        schemes: Mapping[str, Scheme],
        float_keys: Iterable[str],
    ) -> None:
        self.location, self.folder, self.checkpoint = location, location.folder, checkpoint
        self.declared, self.format = declared, format
        self.layers, self.schemes = dict(layers), dict(schemes)
        self.float_keys = list(float_keys)
        self.scheme = most_common_scheme(layers, schemes)
        self.has_joined_experts = False  # as `joined_experts` has them
        self.has_fp8_cache = bool(declared and declared.has_fp8_cache)

    @property
    def widths(self) -> dict[int, int]:
        """The number of layers that have each."""
        return dict(sorted(Counter(scheme.bits for scheme in self.schemes.values()).items()))

    @property
    def usual_format(self) -> Format:
        """The one that most engines load this in."""
        return COMPRESSED_TENSORS if self.has_fp8_cache else usual_format(self.schemes.values())

    def contradictions(self) -> list[str]:
        """What the configuration declares, but the tensors do not bear out."""
        if (declared := self.declared) is None:
            return []
        found = []
        if not declared.format.covers(self.format):
            found.append(
                f"the format {declared.format.name}, but the tensors are {self.format.name}"
            )
        if declared.group_size not in (None, self.scheme.group_size):
            found.append(
                f"the group size {declared.group_size}, "
                f"but the tensors have the group size {self.scheme.group_size}"
            )
        for scheme in dict.fromkeys(self.schemes.values()):
            if (symmetric := declared.widths.get(scheme.bits)) is None:
                listed = " and ".join(map(str, sorted(declared.widths)))
                found.append(f"the bit width {listed}, but there are tensors of {scheme.bits} bits")
            elif scheme.bits in declared.mixed_widths:
                continue
            elif self.format.states_symmetry and symmetric != scheme.symmetric:
                found.append(f"symmetric: {symmetric}, but the tensors say otherwise")
        return [f"{self.location.entry_file} declares {text}." for text in found]


class Headers(Weights):
    """The float tensors of a checkpoint that is yet to be written."""

    def __init__(self, tensors: Mapping[str, TensorInfo], base: Weights) -> None:
        """`base` has their values, but for the activations' divisors that are added, of one."""
        self.folder, self.tensors, self._base = base.folder, dict(tensors), base

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        wanted = set(names)
        added = wanted - self._base.tensors.keys()
        ones = {name: activation_scales.ones(self.tensors[name].count) for name in added}
        return self._base.read(wanted - added) | ones


def divisor_header(length: int, folder: Path) -> TensorInfo:
    return TensorInfo((length,), activation_scales.ones(0).dtype, folder)


@dataclass
class Tally:
    """What a checkpoint's tensors add up to."""

    packed_bytes: int = 0
    float_bytes: int = 0
    float_weights: int = 0

    @classmethod
    def of(cls, tensors: Mapping[str, TensorInfo], packed_keys: Collection[str]) -> "Tally":
        tally = cls()
        for key, info in tensors.items():
            tally.add(info.count, info.bytes, is_packed=key in packed_keys)
        return tally

    def add(self, count: int, size: int, *, is_packed: bool) -> None:
        if is_packed:
            self.packed_bytes += size
        else:
            self.float_bytes += size
            self.float_weights += count

    def summary(self, layers: Mapping[str, tuple[int, int]]) -> dict[str, Any]:
        """Bits per weight count steps and zero points: over the packed layers, and over all."""
        packed_weights = sum(outputs * inputs for outputs, inputs in layers.values())
        total = self.packed_bytes + self.float_bytes
        return {
            "bytes": total,
            "packed_layers": len(layers),
            "packed_weights": packed_weights,
            "float_weights": self.float_weights,
            "packed_bits_per_weight": 8 * self.packed_bytes / max(packed_weights, 1),
            "bits_per_weight": 8 * total / max(packed_weights + self.float_weights, 1),
        }
