"""What to tell the user, and the wording that messages share."""

from collections.abc import Iterable

from saliq.calibration.limits import MIB

_MOST_NAMED = 50


class Notes:
    """Remarks in the order they were made, each only once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._named: dict[str, set[str]] = {}

    def add(self, line: str) -> None:
        if line not in self.lines:
            self.lines.append(line)

    def name_once(self, opening: str, names: Iterable[str]) -> None:
        """Names those of `names` that no remark with this `opening` has named, up to a limit."""
        named = self._named.setdefault(opening, set())
        if len(named) < _MOST_NAMED and (new := [name for name in names if name not in named]):
            named.update(new)
            self.add(f"{opening} {listed(dict.fromkeys(new))}.")


def read_in_part(name: str, limit: int) -> str:
    return f"Only the first {limit / MIB:.3g} MiB of {name} were read."


def listed(names: Iterable[object], most: int = 12) -> str:
    quoted = [repr(str(name)[:40]) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest
