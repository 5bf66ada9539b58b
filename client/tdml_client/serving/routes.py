"""The Open Inference Protocol's REST routes, and /metrics."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import TypeVar

import msgspec
from aiohttp.typedefs import Handler
from aiohttp.web import Application, HTTPException, Request, Response, StreamResponse, middleware
from prometheus_client import generate_latest

from tdml_client.serving.access import Access
from tdml_client.serving.balancing import Balancer
from tdml_client.serving.batching import OpenRequest
from tdml_client.serving.bodies import Bodies
from tdml_client.serving.errors import HttpError, OverloadError, ServingError, TooLargeError
from tdml_client.serving.metrics import Metrics
from tdml_client.serving.protocol import JSON_LENGTH_HEADER, Model

CALLER_LEFT = 499

_LARGE_BYTES = 2**18

T = TypeVar("T")


class Routes:
    """Every refusal is `{"error": text}`, as the protocol has it.

    The server must cancel a handler whose caller hangs up, which withdraws the request.
    """

    def __init__(
        self,
        model: Model,
        balancer: Balancer,
        metrics: Metrics,
        access: Access,
        bodies: Bodies,
        timeout_seconds: float,
    ) -> None:
        self._model, self._balancer, self._metrics = model, balancer, metrics
        self._access, self._bodies, self._timeout_seconds = access, bodies, timeout_seconds
        self._output_row_bytes = model.signature.output_row_bytes

    def application(self) -> Application:
        @middleware
        async def guard(request: Request, handler: Handler) -> StreamResponse:
            try:
                self._access.check(request.path, request.headers)
                return await handler(request)
            except ServingError as error:
                return _refusal(error)
            except HTTPException as error:  # the router's, for a wrong path or method
                route = f"/v2/models/{self._model.name}"
                text = (
                    f"{error.reason}: {request.path[:200]!r}. GET {route} describes the model, "
                    f"and POST {route}/infer runs it."
                )
                response = _json({"error": text}, error.status)
                response.headers.extend(("Allow", v) for v in error.headers.getall("Allow", ()))
                return response

        app = Application(middlewares=[guard])
        for path in "/v2/models/{model}", "/v2/models/{model}/versions/{version}":
            app.router.add_post(f"{path}/infer", self._infer, expect_handler=_continue_later)
            app.router.add_get(f"{path}/ready", self._model_ready)
            app.router.add_get(path, self._model_metadata)
        for path in "/v2", "/v2/":
            app.router.add_get(path, self._server_metadata)
        app.router.add_get("/v2/health/live", self._live)
        app.router.add_get("/v2/health/ready", self._ready)
        app.router.add_get("/metrics", self._prometheus)
        return app

    async def _live(self, request: Request) -> Response:
        return _json({"live": True})

    async def _ready(self, request: Request) -> Response:
        ready = self._balancer.ready
        return _json({"ready": ready}, 200 if ready else 503)

    async def _server_metadata(self, request: Request) -> Response:
        return _json({"name": "tdml", "version": _release(), "extensions": ["binary_tensor_data"]})

    async def _model_metadata(self, request: Request) -> Response:
        self._check_model(request)
        return _json(self._model.metadata())

    async def _model_ready(self, request: Request) -> Response:
        self._check_model(request)
        ready = self._balancer.ready
        return _json({"name": self._model.name, "ready": ready}, 200 if ready else 503)

    async def _prometheus(self, request: Request) -> Response:
        text = generate_latest(self._metrics.registry)
        return Response(body=text, content_type="text/plain; version=0.0.4")

    async def _infer(self, request: Request) -> Response:
        began, status = time.perf_counter(), 500
        try:
            response = await self._answer(request)
            status = response.status
            return response
        except ServingError as error:
            status = error.status
            raise
        except asyncio.CancelledError:
            status = CALLER_LEFT
            raise
        except ConnectionError:
            return Response(status=(status := CALLER_LEFT))
        finally:
            self._metrics.observe_request(status, time.perf_counter() - began)

    async def _answer(self, request: Request) -> Response:
        model = self._model
        self._check_model(request)
        self._bodies.check_length(request)
        if (request.content_length or math.inf) > _LARGE_BYTES:  # spare it the upload
            self._balancer.check_room()
        async with self._bodies.read(request) as body:
            json_length = request.headers.get(JSON_LENGTH_HEADER)
            asked = await _sized(len(body), lambda: model.read_request(body, json_length))
            self._check_output_size(asked.rows)
            self._balancer.check_room()
            waiting = OpenRequest(asked.id, asked.columns, self._timeout_seconds)
            self._balancer.submit(waiting)
            prediction = await waiting.result
        output_bytes = asked.rows * self._output_row_bytes
        content, length = await _sized(
            output_bytes, lambda: model.write_response(asked, prediction)
        )
        if length is None:
            return Response(body=content, content_type="application/json")
        return Response(body=content, headers={JSON_LENGTH_HEADER: str(length)})

    def _check_model(self, request: Request) -> None:
        name, served = request.match_info["model"], self._model
        if name != served.name:
            raise HttpError(404, f"There is no model {name[:80]!r}, only {served.name!r}.")
        if (wanted := request.match_info.get("version", served.version)) != served.version:
            raise HttpError(404, f"There is no version {wanted[:80]!r}, only {served.version!r}.")

    def _check_output_size(self, rows: int) -> None:
        fitting = self._bodies.limit_bytes // max(self._output_row_bytes, 1)
        if rows > (most := max(fitting, self._model.signature.batch_rows)):
            raise TooLargeError(
                f"The outputs for {rows:,} rows would be over the limit of "
                f"{self._bodies.limit_bytes:,} bytes. Send at most {most:,} rows at a time."
            )


async def _continue_later(request: Request) -> None:
    """`Bodies` asks for the body, so a caller that is refused before that never sends it."""


async def _sized(size_bytes: int, work: Callable[[], T]) -> T:
    """Work on a large message goes to a thread, so that small ones get turns meanwhile."""
    return await asyncio.to_thread(work) if size_bytes > _LARGE_BYTES else work()


def _json(content: object, status: int = 200) -> Response:
    body = msgspec.json.encode(content)
    return Response(body=body, status=status, content_type="application/json")


def _refusal(error: ServingError) -> Response:
    response = _json({"error": str(error)}, error.status)
    if isinstance(error, OverloadError):
        response.headers["Retry-After"] = str(max(1, math.ceil(error.retry_seconds)))
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _release() -> str:
    with contextlib.suppress(PackageNotFoundError):
        return version("tdml")
    return "unknown"
