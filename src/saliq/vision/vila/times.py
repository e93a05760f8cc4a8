"""NVILA names a moment in a video with one of a few tokens, spread from its start to its end."""

import re
from collections.abc import Mapping
from typing import Any

from saliq.vision.prompts import ReplyFilter

_NUMBER = "{t}"
_MOST_DIGITS = 9


class Timestamps(ReplyFilter):
    """Writes `<t37>` as seconds, such as `<12.5>`. A number past the last token is the end."""

    def __init__(self, spelling: str, count: int, seconds: float) -> None:
        opening, _, closing = spelling.partition(_NUMBER)
        digits = f"[0-9]{{1,{_MOST_DIGITS}}}"
        self._whole = re.compile(f"{re.escape(opening)}({digits}){re.escape(closing)}")
        starts = [re.escape(opening[:size]) for size in range(1, len(opening) + 1)]
        starts += [
            re.escape(opening) + digits + re.escape(closing[:size]) for size in range(len(closing))
        ]
        self._begun = re.compile(rf"(?:{'|'.join(starts)})\Z")
        self._last, self._seconds = count - 1, seconds

    @classmethod
    def of(cls, config: Mapping[str, Any], seconds: float) -> "Timestamps | None":
        """For a video of so many `seconds`, if the model has such tokens."""
        count, spelling = config.get("num_time_tokens"), config.get("time_token_format")
        if isinstance(count, int) and count > 1 and _NUMBER in str(spelling):
            return cls(str(spelling), count, seconds)
        return None

    def split(self, text: str) -> tuple[str, str]:
        begun = self._begun.search(text)
        settled = begun.start() if begun else len(text)
        return self._whole.sub(self._in_seconds, text[:settled]), text[settled:]

    def _in_seconds(self, found: re.Match[str]) -> str:
        return f"<{round(min(int(found[1]), self._last) * self._seconds / self._last, 2)}>"
