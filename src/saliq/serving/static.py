"""The chat page's files, which need no key."""

from pathlib import Path

from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("page")
# Not `mimetypes`: the Windows registry may call scripts plain text, which browsers then refuse.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    # Browsers look up a link's host before any click, and a model could spell the chat in it.
    "X-DNS-Prefetch-Control": "off",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> list[Route]:
    """One for each file, so that no path from a request reaches the disk."""
    return [_route(file) for file in sorted(_FOLDER.rglob("*")) if file.suffix in _MEDIA_TYPES]


def _route(file: Path) -> Route:
    path = file.relative_to(_FOLDER).as_posix().removesuffix("index.html")
    response = Response(file.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[file.suffix])
    return Route(f"/{path}", response, methods=["GET"])
