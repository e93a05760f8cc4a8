"""The settings that decide a result's bytes."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal, get_args

from saliq.core.errors import SettingsError
from saliq.recipe import efforts
from saliq.recipe.scheme_choice import SchemeChoice
from saliq.schemes import GPTQ_WIDTHS, WIDTHS

EffortName = Literal["rtn", "awq", "fast", "standard", "best", "max"]
KvCache = Literal["fp8"]
Vision = Literal["float", "int4", "int8", "w8a8"]
_TOWER_BITS = {"int4": 4, "int8": 8}
_WIDTHS = ("bits", "min_bits", "head_bits", "embedding_bits")
_LIMITS = {
    "samples": (1, 1 << 16),
    "seq_len": (2, 1 << 17),
    "seed": (0, (1 << 63) - 1),
    "tensor_parallel": (1, 256),
}


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def check_effort(effort: object, known: Collection[str] = efforts.EFFORTS) -> None:
    if effort not in tuple(known):
        raise SettingsError(f"--effort must be one of {', '.join(known)}, not {effort!r}.")


def rows_to_draw(samples: int | None, effort: str) -> int:
    return efforts.EFFORTS[effort].samples if samples is None else samples


def _whole_number(setting: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise SettingsError(f"{flag(setting)} must be a whole number, not {value!r}.")
    return operator.index(value)


def _target_bits(value: Any) -> float:
    least, beyond = min(WIDTHS), max(WIDTHS) + 1  # Steps add a fraction of a bit.
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < beyond:
        raise SettingsError(
            f"--target-bits must be a number from {least} to below {beyond}, not {value!r}."
        )
    return float(value)


def check_one_width(bits: object, target_bits: object) -> None:
    if bits is not None and target_bits is not None:
        raise SettingsError("Give --bits or --target-bits, which chooses each layer's, not both.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`None` leaves the group size, the zero points and the format to saliq, to suit the model."""

    # A subclass may bring its own. Only the name is stored.
    known_efforts: ClassVar[Mapping[str, efforts.Effort]] = efforts.EFFORTS

    bits: int = 4
    group_size: int | None = None
    symmetric: bool | str | None = None  # "experts" once saliq has chosen that for them alone
    effort: str = efforts.STANDARD.name
    samples: int = efforts.STANDARD.samples
    seq_len: int = 512
    seed: int = 0
    skip: Sequence[str] = ()
    tensor_parallel: int | None = None
    format: str | None = None
    target: str | None = None
    vision: Vision = "float"
    rotate: bool = False
    target_bits: float | None = None
    min_bits: int | None = None  # of any layer, with `target_bits`
    head_bits: int | None = None
    embedding_bits: int | None = None
    pack_drafts: bool = False
    scheme: str | None = None  # as `scheme_choice` writes it
    kv_cache: KvCache | None = None
    fixed_mix: bool = False  # whether a mix has llama.cpp's own types

    def __post_init__(self) -> None:
        patterns = [self.skip] if isinstance(self.skip, str) else self.skip or ()
        numbers = [n for n in (*_WIDTHS, "group_size", *_LIMITS) if self._is_given(n)]
        normal: dict[str, Any] = {
            name: _whole_number(name, getattr(self, name)) for name in numbers
        }
        if self.target_bits is not None:
            normal["target_bits"] = _target_bits(self.target_bits)
        if self.symmetric not in (None, "experts"):
            normal["symmetric"] = bool(self.symmetric)
        if self.scheme is not None:
            normal["scheme"] = str(SchemeChoice.parse(self.scheme)) or None
        normal["fixed_mix"] = bool(self.fixed_mix)
        normal["pack_drafts"] = bool(self.pack_drafts)
        normal["rotate"] = bool(self.rotate)
        normal["skip"] = tuple(sorted({part.strip() for p in patterns for part in p.split(",")}))
        for name, value in normal.items():
            object.__setattr__(self, name, value)
        self._check()

    @property
    def chosen_effort(self) -> efforts.Effort:
        return self.known_efforts[self.effort]

    @property
    def rows_used(self) -> int:
        return self.samples if self.chosen_effort.is_calibrated or self.needs_fisher_pass else 0

    @property
    def needs_fisher_pass(self) -> bool:
        """Whether the run cannot do without going through the model backwards too."""
        return self.chosen_effort.in_one_pass().model_gradients or self.measures_sensitivity

    @property
    def measures_sensitivity(self) -> bool:
        chooses_types = self.mix and self.chosen_effort.is_calibrated and not self.fixed_mix
        return bool(chooses_types) or self.target_bits is not None

    @property
    def mix(self) -> str | None:
        return self.scheme_choice.mix

    @property
    def tower_bits(self) -> int | None:
        return _TOWER_BITS.get(self.vision)

    @property
    def stored_bits(self) -> int:
        return self.bits

    @property
    def block_widths(self) -> set[int]:
        if self.target_bits is None:
            return {self.stored_bits}
        held = GPTQ_WIDTHS if self.format == "gptq" else WIDTHS
        return {bits for bits in held if bits >= (self.min_bits or 0)}

    @property
    def widths(self) -> set[int]:
        """All that a layer of the result may have."""
        outer = self.head_bits, self.embedding_bits, self.tower_bits
        return {*self.block_widths, *filter(None, outer)}

    @property
    def is_plain_awq(self) -> bool:
        """Whether every reader of AWQ files could take the result."""
        has_only_4 = self.widths == {4} and self.target_bits is None
        packs_more = self.head_bits or self.embedding_bits or self.tower_bits
        return has_only_4 and not (packs_more or self.scheme or self.kv_cache)

    @property
    def scheme_choice(self) -> SchemeChoice:
        return SchemeChoice.parse(self.scheme or ())

    def _is_given(self, name: str) -> bool:
        return getattr(self, name) is not None or getattr(Recipe, name) is not None

    def _check_widths(self) -> None:
        for name in _WIDTHS:
            if (bits := getattr(self, name)) not in (*WIDTHS, None):
                known = ", ".join(map(str, WIDTHS))
                raise SettingsError(f"{flag(name)} {bits} cannot be written. There are: {known}.")
        check_one_width(None if self.bits == Recipe.bits else self.bits, self.target_bits)
        if self.min_bits is not None and self.target_bits is None:
            raise SettingsError("--min-bits goes with --target-bits.")
        for name in ("target_bits", "head_bits", "embedding_bits"):
            if self.scheme and getattr(self, name) is not None:
                raise SettingsError(f"{flag(name)} is for integer weights, and not for --scheme.")

    def _check_drafts(self) -> None:
        others = {"scheme": self.scheme, "target_bits": self.target_bits}
        if self.pack_drafts and (other := next((n for n, v in others.items() if v), None)):
            raise SettingsError(f"--pack-drafts does not go with {flag(other)}.")

    def _check_mix(self) -> None:
        if self.mix is None:
            if self.fixed_mix:
                raise SettingsError("--fixed-mix goes with a --scheme for GGUF, such as q4_k_m.")
            return
        if self.format not in (None, "gguf"):
            raise SettingsError(f"--scheme {self.mix} is for the format gguf, not {self.format}.")
        for name in ("tensor_parallel", "target", "kv_cache"):
            if getattr(self, name) is not None:
                raise SettingsError(f"{flag(name)} has no use in GGUF. Leave it out.")

    def _check(self) -> None:
        self._check_widths()
        self._check_mix()
        self._check_drafts()
        check_effort(self.effort, self.known_efforts)
        if self.kv_cache not in (*get_args(KvCache), None):
            raise SettingsError(f"--kv-cache must be fp8, not {self.kv_cache!r}.")
        if self.vision not in get_args(Vision):
            raise SettingsError(f"--vision must be float, int4, int8 or w8a8, not {self.vision!r}.")
        if self.tower_bits and (self.scheme or self.format not in (None, "compressed-tensors")):
            raise SettingsError(
                f"--vision {self.vision} needs compressed-tensors, and no --scheme."
            )
        for name, (least, most) in _LIMITS.items():
            if self._is_given(name) and not least <= (value := getattr(self, name)) <= most:
                raise SettingsError(f"{flag(name)} must be from {least} to {most}, not {value}.")
        if "" in self.skip:
            raise SettingsError("--skip was given an empty pattern.")
