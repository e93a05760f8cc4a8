"""What `--scheme` was given: one for all layers, and others for the layers that patterns match."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from saliq.core.errors import SettingsError
from saliq.schemes import WIDTHS, MixName, SchemeName

INTEGERS = {f"int{bits}": bits for bits in WIDTHS}
NAMES = (*INTEGERS, *get_args(SchemeName), *get_args(MixName))
Given = str | Sequence[str] | Mapping[str, str]


def _entries(given: object) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{pattern}={name}" for pattern, name in given.items()]
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise SettingsError(f"--scheme takes a name, or PATTERN=NAME, not {given!r}.")
    return [entry for text in texts for entry in text.split(",")]


@dataclass(frozen=True)
class SchemeChoice:
    usual: str | None  # Without it, the other layers are integers.
    by_pattern: tuple[tuple[str, str], ...]  # The last match counts.

    @classmethod
    def parse_each(cls, given: Given) -> list["SchemeChoice"]:
        """One for each name that has no pattern. They all have the patterns."""
        usual, by_pattern = [], []
        for entry in _entries(given):
            pattern, equals, name = (part.strip() for part in entry.rpartition("="))
            if (name := name.lower()) not in NAMES:
                raise SettingsError(f"--scheme must be one of {', '.join(NAMES)}, not {name!r}.")
            if equals and not pattern:
                raise SettingsError("--scheme was given an empty pattern.")
            if pattern in ("", "*"):
                usual.append(name)
            elif name in INTEGERS:
                raise SettingsError(f"--scheme {name} is for the layers that no pattern matches.")
            else:
                by_pattern.append((pattern, name))
        mixes = [n for n in (*usual, *(n for _, n in by_pattern)) if n in get_args(MixName)]
        if mixes and by_pattern:
            raise SettingsError(
                f"--scheme {mixes[0]} chooses each layer's type, so it stands alone."
            )
        return [cls(name, tuple(by_pattern)) for name in dict.fromkeys(usual) or [None]]

    @classmethod
    def parse(cls, given: Given) -> "SchemeChoice":
        first, *others = cls.parse_each(given)
        if others:
            raise SettingsError(f"Give one --scheme here, not {first.usual} and {others[0].usual}.")
        return first

    def settings(self, bits: int | None) -> dict[str, Any]:
        """A recipe's. `bits` are those that were given beside it."""
        if self.usual and bits is not None:
            raise SettingsError(f"--scheme {self.usual} has its own width. Leave --bits out.")
        bits = INTEGERS.get(self.usual or "", bits)
        own = replace(self, usual=None) if self.usual in INTEGERS else self
        return {"scheme": str(own) or None} | ({} if bits is None else {"bits": bits})

    @property
    def mix(self) -> str | None:
        return self.usual if self.usual in get_args(MixName) else None

    def __str__(self) -> str:
        return ",".join([*filter(None, [self.usual]), *map("=".join, self.by_pattern)])
