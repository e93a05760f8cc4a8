"""Failures, in the shape that OpenAI's clients expect."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from saliq.core.errors import ResourceError, SaliqError, SettingsError

_QUOTED_CHARACTERS = 80
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

_log = logging.getLogger(__name__)


class ApiError(SaliqError):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self, body: dict[str, Any] | None = None) -> JSONResponse:
        return JSONResponse(body or self.body(), self.status, _HEADERS.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    """Details of an unforeseen failure go to the log, not to the client."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, SettingsError):
        return ApiError(400, str(error))
    if isinstance(error, SaliqError):
        _log.error("A request failed: %s", error)
        return ApiError(503 if isinstance(error, ResourceError) else 500, str(error))
    _log.error("A request failed.", exc_info=error)
    return ApiError(500, "The request failed. The server's log says why.")


def shortened(text: str) -> str:
    """A client's text, to quote back."""
    return text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
