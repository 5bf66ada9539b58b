"""Joins FastAPI, which knows only pydantic's types, to TDML's records."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tdml_node.api.openapi import described
from tdml_node.api.queries import PATTERN_HINTS
from tdml_node.api.schemas import Problem

SCHEMAS: dict[str, Any] = {}
"""Of every documented answer and all that it holds, for the OpenAPI document."""

_MAX_FAULTS = 5


def answer(record: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(record), status, headers, "application/json")


def documented(status: int, kind: object, description: str) -> dict[int | str, dict[str, Any]]:
    """An entry for a route's `responses`, with a reference to the schema of `kind`."""
    schema, components = described(kind)
    SCHEMAS.update(components)
    content = {"application/json": {"schema": schema}}
    return {status: {"description": description, "content": content}}


async def explain_refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = [_fault(each) for each in error.errors()[:_MAX_FAULTS]]
        return answer(Problem(" ".join(faults)), 422)
    if not isinstance(error, HTTPException):
        return answer(Problem("The API failed. Its log has the cause."), 500)
    detail = {
        "Not Found": f"There is nothing at {request.url.path[:100]!r}. /docs lists the routes.",
        "Method Not Allowed": "This API only reads. Use GET.",
    }.get(error.detail, error.detail)
    return answer(Problem(detail), error.status_code, error.headers)


def _fault(error: Mapping[str, Any]) -> str:
    name = str(error["loc"][-1])[:40]
    if error["type"] == "extra_forbidden":
        return f"This route has no parameter {name!r}. /docs lists those that it has."
    hint = PATTERN_HINTS.get(error.get("ctx", {}).get("pattern", ""))
    cause = hint or error["msg"].replace("Input should", "it should")
    return f"`{name}` cannot be {str(error['input'])[:70]!r}: {cause}."
