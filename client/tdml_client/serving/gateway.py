"""One address for a model, in front of replicas that come and go."""

import asyncio
import concurrent.futures
import contextlib
import math
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor

from tdml.core import TdmlError
from tdml.core.listeners import listen, url_of
from tdml.serving.signature import Signature
from tdml_client.serving.access import Access
from tdml_client.serving.backend import Backend
from tdml_client.serving.balancing import Balancer
from tdml_client.serving.batching import OpenRequest, Prediction
from tdml_client.serving.bodies import Bodies
from tdml_client.serving.errors import UnavailableError
from tdml_client.serving.http_server import serve
from tdml_client.serving.inputs import columns_of
from tdml_client.serving.metrics import Metrics
from tdml_client.serving.protocol import Model
from tdml_client.serving.raw_tensors import Columns
from tdml_client.serving.routes import Routes

TIMEOUT_SECONDS = 30.0
MAX_REQUEST_BYTES = 64 * 2**20

_DRAIN_SECONDS = 10.0


class Gateway:
    """It takes its port when it is made, and serves from a thread of its own once started.

    Any thread may call any method.
    """

    def __init__(
        self,
        name: str,
        signature: Signature,
        *,
        version: str = "1",
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        timeout_seconds: float = TIMEOUT_SECONDS,
        max_request_bytes: int = MAX_REQUEST_BYTES,
    ) -> None:
        _check_settings(name, timeout_seconds, max_request_bytes)
        self._listener = listen(host, port)
        try:
            access = Access(host, self._listener.getsockname()[0], token)
        except TdmlError:
            self._listener.close()
            raise
        self.name, self.url = name, url_of(host, self._listener)
        self._signature, self._timeout_seconds = signature, timeout_seconds
        self._loop, metrics = asyncio.new_event_loop(), Metrics()
        self._balancer = Balancer(signature, timeout_seconds, metrics, self._loop)
        model, bodies = Model(name, version, signature), Bodies(max_request_bytes, timeout_seconds)
        self._routes = Routes(model, self._balancer, metrics, access, bodies, timeout_seconds)
        self._drained = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="gateway", daemon=True)
        self._changed = threading.Condition()
        self._backends: set[int] = set()
        self._started = self._closed = False

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        with self._changed:
            if not self._started and not self._closed:
                self._started = True
                self._thread.start()

    def close(self) -> None:
        """Refuse new requests, give the open ones a while to finish, and free the port."""
        with self._changed:
            if not self._closed and self._started:
                asyncio.run_coroutine_threadsafe(self._stop(), self._loop)
            elif not self._closed:
                self._listener.close()
                self._loop.close()
            self._closed = True
            self._changed.notify_all()
        if self._started:
            self._thread.join()

    def add(self, backend: Backend) -> None:
        self._change(backend, self._balancer.add, self._backends.add)

    def remove(self, backend: Backend) -> None:
        self._change(backend, self._balancer.remove, self._backends.discard)

    def wait_ready(self, replicas: int = 1, timeout: float | None = None) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._backends) >= replicas or self._closed, timeout)
            return len(self._backends) >= replicas and not self._closed

    def predict(self, inputs: Mapping[str, Any], id: str | None = None) -> dict[str, Tensor]:
        """The outputs for any number of rows, which share batches with the HTTP requests.

        Where those are refused for overload, this waits, for as long as the timeout allows.
        """
        columns = columns_of(inputs, self._signature)
        with self._changed:
            if self._closed or not self._started:
                raise UnavailableError("The service is not running.")
            call = asyncio.run_coroutine_threadsafe(self._predict(columns, id), self._loop)
        try:
            prediction = call.result()
        except concurrent.futures.CancelledError:
            raise UnavailableError("The service closed before it had an answer.") from None
        except KeyboardInterrupt:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                call.cancel()
            raise
        return {name: prediction.output(name).tensor() for name in self._signature.outputs}

    async def _predict(self, columns: Columns, id: str | None) -> Prediction:
        request = OpenRequest(id, columns, self._timeout_seconds, waits=True)
        self._balancer.submit(request)
        return await request.result

    def _change(
        self, backend: Backend, on_loop: Callable[[Backend], None], here: Callable[[int], None]
    ) -> None:
        with self._changed:
            if not self._closed:
                self._loop.call_soon_threadsafe(on_loop, backend)
            here(id(backend))
            self._changed.notify_all()

    def _run(self) -> None:
        with self._listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve(self._routes.application(), self._listener, self._drained))

    async def _stop(self) -> None:
        await self._balancer.close(_DRAIN_SECONDS)
        self._drained.set()


def _check_settings(name: str, timeout_seconds: float, max_request_bytes: int) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
        raise TdmlError(
            f"{name[:80]!r} cannot name a model in a URL. Use up to 128 letters, digits, '_', "
            "'-' and '.', and start with none of the last two."
        )
    if not 0 < timeout_seconds < math.inf:
        raise TdmlError(f"The timeout is {timeout_seconds} s. Give a number above 0.")
    if max_request_bytes < 1:
        raise TdmlError(f"The limit on a request is {max_request_bytes} bytes. Give 1 or more.")
