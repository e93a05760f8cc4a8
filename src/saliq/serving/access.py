"""Who may ask."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from saliq.serving.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


@dataclass(frozen=True)
class AccessControl:
    """Middleware. With a key, all but `open_paths` need it.

    Without one, any page in the user's browser could send requests here, from its own origin or
    by pointing its own name at loopback. Both are refused.
    """

    app: ASGIApp
    api_key: str | None
    is_local: bool
    open_paths: frozenset[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] in self.open_paths else self._refusal(Headers(scope=scope))
        await (self.app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self.api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            # Anthropic's clients use a header of their own.
            keys = (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            right = self.api_key.encode()
            if any(secrets.compare_digest(one.strip().encode(), right) for one in keys):
                return None
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
            return ApiError(401, message, code="invalid_api_key")
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return ApiError(403, "Pages from other origins may not use this server.")
        if self.is_local and not is_loopback(_name_in(host)):
            return ApiError(403, "Call this server `localhost`, or start it with --api-key.")
        return None


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
