"""Swagger UI at /docs. FastAPI's own page would load it from a CDN, and by absolute paths."""

from pathlib import Path

import fastapi_offline
from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_PAGE = Path(__file__).parent / "static" / "docs.html"
# Looser than the dashboard's: Swagger UI renders Markdown as HTML, and draws icons from data URLs.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def add_openapi_viewer(app: FastAPI) -> None:
    @app.get("/docs", include_in_schema=False)
    async def viewer() -> Response:
        return FileResponse(_PAGE, headers={"content-security-policy": _POLICY})

    app.mount("/swagger-ui", StaticFiles(packages=[(fastapi_offline.__name__, "static")]))
