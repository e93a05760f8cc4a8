"""What is known of a checkpoint. Whatever was not recorded is `None` or empty."""

from dataclasses import dataclass, field
from typing import Any

from saliq.recipe.efforts import stored_effort
from saliq.reporting.fields import Field


@dataclass(frozen=True)
class Score:
    kl: float
    top1: float
    tokens: int

    @classmethod
    def read(cls, stored: Field) -> "Score":
        return cls(stored["kl"].number(), stored["top1"].number(most=1), stored["tokens"].count())


@dataclass(frozen=True)
class Outliers:
    """The loudest input channel over the median one, before and after scaling."""

    channel: int
    before: float
    after: float

    @classmethod
    def read(cls, stored: Field) -> "Outliers":
        return cls(stored["channel"].count(), stored["before"].number(), stored["after"].number())


@dataclass(frozen=True)
class Layer:
    name: str
    bits: int
    error: float
    plain_error: float
    is_scaled: bool
    outliers: Outliers | None
    expert_tokens: list[int]

    @classmethod
    def read(cls, stored: Field, usual_bits: Field) -> "Layer":
        return cls(
            stored["name"].text(),
            (stored["bits"] or usual_bits).count(),
            stored["error"].number(),
            stored["rtn_error"].number(),
            bool(stored["scaled_through"]),
            Outliers.read(stored["outliers"]) if stored["outliers"] else None,
            [tokens.count() for tokens in stored["expert_tokens"]],
        )

    @property
    def ratio(self) -> float | None:
        return self.error / self.plain_error if self.plain_error else None


@dataclass(frozen=True)
class Size:
    bytes: int
    packed_weights: int
    float_weights: int
    packed_bits: float
    bits: float

    @classmethod
    def read(cls, stored: Field) -> "Size":
        counts = (stored[name].count() for name in ("bytes", "packed_weights", "float_weights"))
        total, packed, floats = counts
        widths = stored["packed_bits_per_weight"].number(), stored["bits_per_weight"].number()
        return cls(total, packed, floats, *widths)

    @property
    def packed_bytes(self) -> float:
        return min(self.packed_weights * self.packed_bits / 8, self.bytes)

    @property
    def bytes_at_16_bits(self) -> int:
        return 2 * (self.packed_weights + self.float_weights)


@dataclass(frozen=True)
class Finding:
    problem: str
    fix: str | None
    fatal: bool


@dataclass
class Account:
    name: str
    architecture: str | None = None
    format: str | None = None
    recipe: dict[str, Any] = field(default_factory=dict)
    details: dict[str, dict[str, Any]] = field(default_factory=dict)  # by heading
    calibration_tokens: int | None = None
    score: Score | None = None
    scores: dict[str, Score] = field(default_factory=dict)  # by kind of text
    layers: list[Layer] = field(default_factory=list)
    widths: dict[int, int] = field(default_factory=dict)  # how many layers have each
    float_layers: dict[str, str] = field(default_factory=dict)  # with the reasons
    size: Size | None = None
    warnings: list[str] = field(default_factory=list)
    engines: dict[str, list[Finding]] = field(default_factory=dict)
    unchecked: str = ""  # why there are no `engines`
    is_converted: bool = False
    finished_blocks: int | None = None  # of an unfinished run

    @property
    def is_plain_rounding(self) -> bool:
        return not stored_effort(self.recipe.get("effort")).is_calibrated

    def add_layers(self, layers: Field, recipe: Field) -> None:
        self.recipe = _values(recipe)
        for stored in layers:
            self.layers.append(layer := Layer.read(stored, recipe["bits"]))
            self.widths[layer.bits] = self.widths.get(layer.bits, 0) + 1

    def add_report(self, report: Field) -> None:
        self.add_layers(report["layers"], report["recipe"])
        if architecture := report["source"]["architecture"]:
            self.architecture = architecture.text()
        if format := report["recipe"]["format"]:
            self.format = format.text()
        if (held_out := report["held_out"])["kl"]:
            self.score = Score.read(held_out)
            self.scores = {kind: Score.read(score) for kind, score in held_out["by_kind"].items()}
        if hidden := held_out["hidden_states"]:
            errors = {"all": hidden["error"], **dict(hidden["by_kind"].items())}
            shares = {kind: f"{error.number():.2%}" for kind, error in errors.items()}
            self.details["Squared error of the last hidden states"] = shares
        if tokens := report["calibration"]["tokens"]:
            self.calibration_tokens = tokens.count()
        self.size = Size.read(report["size"])
        self.float_layers = {name: why.text() for name, why in report["float_layers"].items()}
        self.warnings += [warning.text() for warning in report["warnings"]]
        for name in ("calibration", "vision", "source", "hardware", "versions"):
            if values := _values(report[name]):
                self.details[name.capitalize()] = values
        if self.calibration_tokens == 0:
            self.details["Calibration"] = {"text": "not used"}
            self.recipe = {k: v for k, v in self.recipe.items() if k not in ("samples", "seq_len")}

    def add_conversion(self, record: Field) -> None:
        self.is_converted = True
        self.warnings += [text.text() for part in ("losses", "warnings") for text in record[part]]
        told = ("source_format", "format", "target")
        self.details["Conversion"] = {name: record[name].text() for name in told if record[name]}
        self.format = self.details["Conversion"].get("format")
        self.size = Size.read(record["size"]) if record["size"] else None


def _values(section: Field) -> dict[str, Any]:
    return {name: part.value for name, part in section.items()}
