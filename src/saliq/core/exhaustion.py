"""Recognizing a lack of memory, which libraries report in many ways."""

import errno
import re
from collections.abc import Iterator

import torch

from saliq.core.errors import SaliqError

_OUT_OF_MEMORY = (
    "out of memory",
    "allocate memory",
    "bad_alloc",
    "alloc_failed",
    "start new thread",
)
# The last is NumPy's, which gives no error number.
_OUT_OF_DISK = re.compile(
    r"no space left|quota exceeded|file too large|\d+ requested and \d+ written", re.IGNORECASE
)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        if not isinstance(error, SaliqError):
            yield error
        error = error.__cause__


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError | torch.OutOfMemoryError)
        or any(sign in str(cause).lower() for sign in _OUT_OF_MEMORY)
        for cause in causes(error)
    )


def is_out_of_disk(error: BaseException) -> bool:
    return any(
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or _OUT_OF_DISK.search(str(cause))
        for cause in causes(error)
    )
