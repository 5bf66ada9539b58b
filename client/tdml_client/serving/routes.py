"""The Open Inference Protocol's REST routes, and /metrics."""

import asyncio
import contextlib
import math
import time
import uuid
from collections.abc import Callable, Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import TypeVar

import msgspec
from prometheus_client import generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from tdml_client.serving.access import Access
from tdml_client.serving.balancing import Balancer
from tdml_client.serving.batching import OpenRequest, Prediction
from tdml_client.serving.bodies import Bodies
from tdml_client.serving.errors import OverloadError, ServingError, TooLargeError
from tdml_client.serving.metrics import Metrics
from tdml_client.serving.protocol import JSON_LENGTH_HEADER, InferRequest, Model

CALLER_LEFT = 499

_LARGE_BYTES = 2**18

T = TypeVar("T")


class Routes:
    """An ASGI application. Every refusal is `{"error": text}`, as the protocol has it."""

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
        models = "/v2/models/{model}", "/v2/models/{model}/versions/{version}"
        self._router = Router(
            [
                *(Route(f"{path}/infer", self._infer, methods=["POST"]) for path in models),
                *(Route(f"{path}/ready", self._model_ready) for path in models),
                *(Route(path, self._model_metadata) for path in models),
                *(Route(path, self._server_metadata) for path in ("/v2", "/v2/")),
                Route("/v2/health/live", self._live),
                Route("/v2/health/ready", self._ready),
                Route("/metrics", self._prometheus),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # The router then raises for a wrong path or method.
        try:
            self._access.check(scope["path"], Headers(scope=scope))
            await self._router(scope, receive, send)
        except (HTTPException, ServingError) as error:
            await _refusal(error)(scope, receive, send)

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
        return Response(text, media_type="text/plain; version=0.0.4")

    async def _infer(self, request: Request) -> Response:
        began = time.perf_counter()
        try:
            response = await self._answer(request)
        except (HTTPException, ServingError) as error:
            response = _refusal(error)
        except ClientDisconnect:
            response = Response(status_code=CALLER_LEFT)
        self._metrics.observe_request(response.status_code, time.perf_counter() - began)
        return response

    async def _answer(self, request: Request) -> Response:
        model = self._model
        self._check_model(request)
        self._bodies.check_length(request)
        self._balancer.check_room()
        async with self._bodies.read(request) as body:
            json_length = request.headers.get(JSON_LENGTH_HEADER)
            asked = await _sized(len(body), lambda: model.read_request(body, json_length))
            self._check_output_size(asked.rows)
            self._balancer.check_room()
            prediction = await self._predict(request, asked)
        output_bytes = asked.rows * model.signature.output_row_bytes
        content, length = await _sized(
            output_bytes, lambda: model.write_response(asked, prediction)
        )
        if length is None:
            return Response(content, media_type="application/json")
        return Response(content, 200, {JSON_LENGTH_HEADER: str(length)}, "application/octet-stream")

    async def _predict(self, request: Request, asked: InferRequest) -> Prediction:
        waiting = OpenRequest(asked.id or uuid.uuid4().hex, asked.columns, self._timeout_seconds)

        async def watch() -> None:
            await request.receive()  # After the body, only a hang-up can come.
            if not waiting.result.done():
                waiting.result.set_exception(ClientDisconnect())

        watcher = asyncio.create_task(watch())
        self._balancer.submit(waiting)
        try:
            return await waiting.result
        finally:
            watcher.cancel()

    def _check_model(self, request: Request) -> None:
        name, served = request.path_params["model"], self._model
        if name != served.name:
            raise HTTPException(404, f"There is no model {name[:80]!r}, only {served.name!r}.")
        if (wanted := request.path_params.get("version", served.version)) != served.version:
            raise HTTPException(
                404, f"There is no version {wanted[:80]!r}, only {served.version!r}."
            )

    def _check_output_size(self, rows: int) -> None:
        signature = self._model.signature
        fitting = self._bodies.limit_bytes // max(signature.output_row_bytes, 1)
        if rows > (most := max(fitting, signature.batch_rows)):
            raise TooLargeError(
                f"The outputs for {rows:,} rows would be over the limit of "
                f"{self._bodies.limit_bytes:,} bytes. Send at most {most:,} rows at a time."
            )


async def _sized(size_bytes: int, work: Callable[[], T]) -> T:
    """Work on a large message goes to a thread, so that small ones get turns meanwhile."""
    return await asyncio.to_thread(work) if size_bytes > _LARGE_BYTES else work()


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def _refusal(error: HTTPException | ServingError) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code, error.headers)
    headers = {}
    if isinstance(error, OverloadError):
        headers["retry-after"] = str(max(1, math.ceil(error.retry_seconds)))
    return _json({"error": str(error)}, error.status, headers)


def _release() -> str:
    with contextlib.suppress(PackageNotFoundError):
        return version("tdml")
    return "unknown"
