"""Which fields of a record hold its text."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from saliq.calibration.notes import listed
from saliq.calibration.readers.token_ids import spells_ids
from saliq.calibration.readers.values import native, plain_name
from saliq.core.errors import CalibrationError

TOKEN_IDS = ("input_ids",)
CONVERSATION = ("messages", "conversations", "conversation")
TEXT = ("text", "content")
_USUAL_QUESTIONS = ("instruction", "prompt", "question", "input")
_USUAL_ANSWERS = ("response", "output", "completion", "answer")
_PREFERRED = ("chosen", "chosen_response", "response_chosen")
_ALL_QUESTIONS = (*_USUAL_QUESTIONS, "problem", "query", "inputs")
# A worked solution says more than the bare answer beside it.
_ALL_ANSWERS = ("solution", *_USUAL_ANSWERS, *_PREFERRED, "targets", "outputs")
# A question's column and its answer's, the more specific first.
EXCHANGES = dict.fromkeys(
    [*product(_USUAL_QUESTIONS, _USUAL_ANSWERS), *product(_ALL_QUESTIONS, _ALL_ANSWERS)]
).keys()
# What goes with an image or a video, where none of the above does.
CAPTIONS = ("caption", "captions", "description")
QUESTIONS = ("instruction", "prompt", "question", "query")
CONTEXT = ("input", "context")
SYSTEM = ("system", "system_prompt")
HISTORY = ("history", "chat_history", "conversation_history")
REASONING = (
    "reasoning",
    "reasoning_content",
    "reasoning_trace",
    "thinking",
    "thought",
    "thoughts",
    "chain_of_thought",
    "cot",
    "complex_cot",
    "rationale",
)
TOOLS = ("tools", "functions")

NAME_ONE = "name one with --calib-column (calib_column= in Python)"


def wanted(names: Iterable[Any], column: str | None) -> tuple[str, ...]:
    """The plain names of: rivals for the one column to read, a question and its answer, or none."""
    present = set(map(plain_name, names))
    if column is not None:
        return tuple(present & {plain_name(column)})
    for group in (TOKEN_IDS, CONVERSATION, TEXT):
        if found := tuple(name for name in group if name in present):
            return found
    return next((pair for pair in EXCHANGES if present.issuperset(pair)), ())


def only_text_column(records: Sequence[Mapping[Any, Any]]) -> str:
    """For records with no known column: the one that holds running text, if just one does."""
    names = list(dict.fromkeys(name for record in records for name in record))
    wordy = [name for name in names if any(is_wordy(record.get(name)) for record in records)]
    preferred = [name for name in names if plain_name(name) in _PREFERRED]
    if preferred and any("rejected" in plain_name(name) for name in wordy):
        return str(preferred[0])
    candidates = wordy or [name for name in names if len(names) == 1 or _holds_ids(records, name)]
    if len({plain_name(name) for name in candidates}) == 1:
        return str(candidates[0])
    if wordy:
        raise CalibrationError(f"the text could be in any of {listed(wordy)}; {NAME_ONE}")
    raise CalibrationError(f"none of the columns {listed(names)} seems to hold text; {NAME_ONE}")


def _holds_ids(records: Sequence[Mapping[Any, Any]], name: Any) -> bool:
    if plain_name(name) not in ("token_ids", "tokens", "ids"):
        return False
    values = (native(record.get(name)) for record in records)
    return any(isinstance(value, list) or spells_ids(value) for value in values)


def beside_media(records: Sequence[Mapping[Any, Any]]) -> str | None:
    """As `only_text_column`, for records whose media are enough without any text."""
    present = {plain_name(name) for record in records for name in record}
    if known := next((name for name in (*CAPTIONS, *QUESTIONS) if name in present), None):
        return known
    has_text = any(is_wordy(value) for record in records for value in record.values())
    return only_text_column(records) if has_text else None


def is_wordy(value: Any) -> bool:
    value = native(value)
    if isinstance(value, list):
        return any(isinstance(part, Mapping) or is_wordy(part) for part in value)
    if not isinstance(value, str):
        return False
    words = [word for word in value[:200].split() if any(map(str.isalpha, word))]
    # Chinese, Japanese and Thai put no spaces between words.
    return len(words) >= 3 or sum(letter >= "\u0e00" for letter in value[:200]) >= 6
