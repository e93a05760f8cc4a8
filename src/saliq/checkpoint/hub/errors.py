"""What the Hub says when it does not serve a request, and waiting as it asks."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import TypeVar

from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import parse_ratelimit_headers

from saliq.core.errors import first_line
from saliq.core.text import printable

Value = TypeVar("Value")

logger = logging.getLogger(__name__)

# The Hub answers alike for a repository that is private and one that does not exist.
DENIALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_MOST_WAITS = 10  # for one request
_LONGEST_WAIT = 3600  # seconds
_LOG_IN = "log in with `hf auth login`"


def _reply_in(error: BaseException | None) -> HfHubHTTPError | None:
    """The client wraps some replies in an error about its cache."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def status_of(error: BaseException) -> int | None:
    reply = _reply_in(error)
    return None if reply is None else reply.response.status_code


def is_missing_file(error: BaseException) -> bool:
    is_more_missing = isinstance(_reply_in(error), RepositoryNotFoundError | RevisionNotFoundError)
    return status_of(error) == HTTPStatus.NOT_FOUND and not is_more_missing


def _advice(reply: HfHubHTTPError) -> str:
    if isinstance(reply, GatedRepoError):
        return f" It is gated: ask for access on its page, and {_LOG_IN}."
    if isinstance(reply, RevisionNotFoundError):
        return f" Give a branch, tag or commit that it has; for a private one, {_LOG_IN}."
    if reply.response.status_code in DENIALS:
        return f" Check the spelling. If it is private, {_LOG_IN}."
    if reply.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        return f" Try later, or {_LOG_IN} for a higher limit."
    return ""


def reason_for(error: BaseException) -> str:
    """Whole sentences: what went wrong, in the Hub's words if it gave any, and the cure."""
    if any(isinstance(found, OfflineModeIsEnabled) for found in (error, error.__cause__)):
        return "HF_HUB_OFFLINE is set, and the cache lacks all or part of it."
    if (reply := _reply_in(error)) is None:
        return f"{first_line(error).rstrip('.')}."
    words = " ".join((reply.server_message or reply.response.reason_phrase).split())
    return f"{printable(words).rstrip('.')} (HTTP {reply.response.status_code}).{_advice(reply)}"


def _asked_wait(error: BaseException) -> float | None:
    """In seconds, if the request hit a rate limit and the reply says when that ends."""
    reply = _reply_in(error)
    if reply is None or reply.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return None
    headers = reply.response.headers
    limit = parse_ratelimit_headers(headers)
    if limit is not None and limit.remaining == 0:
        return limit.reset_in_seconds
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


def within_rate_limit(request: Callable[[], Value]) -> Value:
    for _ in range(_MOST_WAITS):
        try:
            return request()
        except Exception as error:  # The Hub client passes on its HTTP library's errors too.
            seconds = _asked_wait(error)
            if seconds is None or seconds > _LONGEST_WAIT:
                raise
        logger.warning("The Hub's rate limit is reached. Waiting %d s, as it asks.", seconds)
        time.sleep(seconds + 1)  # The header's seconds may be rounded down.
    return request()
