"""One item without named fields (a string, a list of messages, an array of ids) to samples."""

from collections.abc import Mapping
from typing import Any

from saliq.calibration.notes import Notes
from saliq.calibration.readers.token_ids import is_row_of_numerals, read_ids
from saliq.calibration.readers.turns import to_conversation
from saliq.calibration.readers.values import as_text, is_blank, native
from saliq.calibration.samples import Sample, tidy
from saliq.core.errors import CalibrationError


def to_samples(value: Any, notes: Notes, mask: Any = None) -> list[Sample]:
    """No samples for a blank value, several for a batch, otherwise one."""
    value = native(value)
    if is_blank(value):
        return []
    if isinstance(value, str):
        return [text] if (text := tidy(value)) else []
    if not isinstance(value, list):
        raise CalibrationError(
            f"expected text, token ids or a conversation, but found {type(value).__name__}"
        )
    first = native(value[0])
    if isinstance(first, Mapping):
        return to_conversation(value, None, notes)
    if isinstance(first, str) and not is_row_of_numerals(value):
        return to_samples("\n".join(as_text(line) for line in value), notes)
    if isinstance(first, list) and mask is None:
        return [sample for row in value for sample in to_samples(row, notes)]
    return read_ids(value, mask)
