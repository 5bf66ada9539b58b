"""Puts the routes, the dashboard and the headers that every answer carries into one application."""

import base64
import hashlib
import re
import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import generate_latest
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tdml_node.api import routes
from tdml_node.api.feed import Feed
from tdml_node.api.indexer import Indexer
from tdml_node.api.metrics import Metrics
from tdml_node.api.openapi_viewer import add_openapi_viewer
from tdml_node.api.path_prefix import HEADER, under_any_prefix
from tdml_node.api.responses import SCHEMAS, answer, documented, explain_refusal
from tdml_node.api.schemas import Status

_STATIC = Path(__file__).parent / "static"
_INDEX = _STATIC / "index.html"
# It cannot be a file, since it runs when the page's relative URLs are wrong.
(_INLINE_SCRIPT,) = re.findall("(?s)<script>(.*?)</script>", _INDEX.read_text("utf-8"))
_INLINE_HASH = base64.b64encode(hashlib.sha256(_INLINE_SCRIPT.encode()).digest()).decode()
_POLICY = (
    f"default-src 'none'; script-src 'self' 'sha256-{_INLINE_HASH}'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
    "vary": HEADER,
}


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["schemas"].update(SCHEMAS)
        return document


def build_app(indexer: Indexer, feed: Feed) -> ASGIApp:
    app = _Api(
        title="TDML",
        version="1",
        description=(
            "A read-only view of one TDML network, which [the dashboard](./) draws. "
            "Amounts are in wei, as decimal strings."
        ),
        servers=[{"url": "."}],  # relative to the document, so right under any path prefix
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    metrics = Metrics(indexer, feed)
    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, explain_refusal)
    routes.add_job_routes(app, indexer)
    routes.add_node_routes(app, indexer)
    routes.add_ledger_routes(app, indexer, feed)

    @app.get(
        "/healthz",
        responses=documented(200, Status, "In step with the chain.")
        | documented(503, Status, "Catching up, or unable to follow the chain."),
    )
    async def health() -> Response:
        """Whether the other routes' answers are current."""
        status = feed.status()
        return answer(status, 200 if status.health == "live" else 503)

    @app.get(
        "/metrics",
        response_class=Response,
        responses={200: {"description": "Metrics.", "content": {"text/plain": {}}}},
    )
    async def prometheus() -> Response:
        """Metrics in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type="text/plain; version=0.0.4")

    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return FileResponse(_INDEX)

    add_openapi_viewer(app)
    app.mount("/static", StaticFiles(directory=_STATIC))
    paths = [each.path for each in app.routes if isinstance(each, Route | Mount)]
    return _finished(under_any_prefix(app, paths), metrics)


def _finished(app: ASGIApp, metrics: Metrics) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        if scope["method"] == "HEAD":  # Health checkers send it. The server drops the body.
            scope = {**scope, "method": "GET"}

        async def finish(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                # The template and never the path, or any caller could mint labels.
                route = getattr(scope.get("route"), "path", "other")
                metrics.observe(route, message["status"], time.perf_counter() - began)
            await send(message)

        await app(scope, receive, finish)

    return respond
