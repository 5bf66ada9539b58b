"""Keeps paths right behind a reverse proxy that serves the API under a prefix, such as /tdml.

Pages and redirects are relative, and need to be told nothing. Links in answers begin at the root,
so they take the prefix from the proxy's `X-Forwarded-Prefix` header.
"""

import re
from collections.abc import Collection
from contextvars import ContextVar
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

HEADER = "x-forwarded-prefix"

_PREFIX = re.compile(r"(/[\w.~%@+-]+)+", re.ASCII)
_prefix = ContextVar("prefix", default="")


def link(path: str) -> str:
    """A path of the API, as the caller of the present request must ask for it."""
    return _prefix.get() + path


def under_any_prefix(app: ASGIApp, paths: Collection[str]) -> ASGIApp:
    """`paths` are those of the routes, by which a prefix that the proxy left on is told."""
    roots = {_first_segment(path) for path in paths}

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        prefix = _prefix_in(Headers(scope=scope))
        # A proxy that cuts /tdml from /tdml/v1 and then adds its own slash asks for //v1.
        path = "/" + scope["path"].lstrip("/")
        if _first_segment(path) not in roots and f"{path}/".startswith(f"{prefix}/"):
            path = path.removeprefix(prefix) or "/"
        if re.search("[^/]/$", path):
            await _without_last_slash(path, scope["query_string"])(scope, receive, send)
            return
        scope["path"] = path.rstrip("/") or "/"
        before = _prefix.set(prefix)
        try:
            await app(scope, receive, send)
        finally:
            _prefix.reset(before)

    return respond


def _prefix_in(headers: Headers) -> str:
    """Each proxy of several can add its own. What is not a plain path is passed over."""
    parts = (part.strip(" /") for value in headers.getlist(HEADER) for part in value.split(","))
    prefix = "".join(f"/{part}" for part in parts if part)
    return prefix if _PREFIX.fullmatch(prefix) else ""


def _first_segment(path: str) -> str:
    return path.split("/")[1]


def _without_last_slash(path: str, query: bytes) -> RedirectResponse:
    target = "../" + quote(path.split("/")[-2])
    return RedirectResponse(f"{target}?{query.decode('latin-1')}" if query else target)
