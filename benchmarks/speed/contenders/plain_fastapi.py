"""A model behind FastAPI, with dynamic batching that never waits, and nothing else.

It runs in both ways that use the cores: a process of one thread for each replica, and one process
with as many threads. A tuned one has the parser and the event loop of `uvicorn[standard]`.
"""

import asyncio
import json
import multiprocessing
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import uvicorn
import uvloop
from fastapi import FastAPI, Request, Response
from numpy.typing import NDArray
from torch import nn

from benchmarks.speed import served_models
from tdml.core.listeners import listen, url_of

_DTYPES = {"FP32": np.float32, "INT64": np.int64}
_JSON_LENGTH = "inference-header-content-length"

Arrays = dict[str, NDArray[np.generic]]


class Batcher:
    def __init__(self, model: nn.Module, threads: int) -> None:
        self._model = model
        self._waiting = asyncio.Queue[tuple[Arrays, asyncio.Future[NDArray[np.generic]]]]()
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=[threads])

    async def predict(self, arrays: Arrays) -> NDArray[np.generic]:
        self._waiting.put_nowait((arrays, answer := asyncio.get_running_loop().create_future()))
        return await answer

    async def run(self) -> None:
        while True:
            taken = [await self._waiting.get()]
            while len(taken) < served_models.BATCH_ROWS and not self._waiting.empty():
                taken.append(self._waiting.get_nowait())
            work = self._thread.submit(self._forward, [arrays for arrays, _ in taken])
            for (_, answer), output in zip(taken, await asyncio.wrap_future(work), strict=True):
                answer.set_result(output)

    def _forward(self, requests: list[Arrays]) -> NDArray[np.generic]:
        """Each request has one row."""
        batch = {
            name: torch.from_numpy(np.concatenate([each[name] for each in requests]))
            for name in requests[0]
        }
        return served_models.forward(self._model, batch).numpy()[:, None]


def build_app(batcher: Batcher) -> FastAPI:
    app = FastAPI()

    @app.post("/v2/models/{name}/infer")
    async def infer(name: str, request: Request) -> Response:
        body, offset, arrays = await request.body(), int(request.headers[_JSON_LENGTH]), {}
        for each in json.loads(body[:offset])["inputs"]:
            data = body[offset : (offset := offset + each["parameters"]["binary_data_size"])]
            arrays[each["name"]] = np.frombuffer(data, _DTYPES[each["datatype"]]).reshape(
                each["shape"]
            )
        output = await batcher.predict(arrays)
        entry = {"name": "output", "datatype": "FP32", "shape": output.shape}
        outputs = [entry | {"parameters": {"binary_data_size": output.nbytes}}]
        text = json.dumps({"model_name": name, "outputs": outputs}).encode()
        return Response(text + output.tobytes(), headers={_JSON_LENGTH: str(len(text))})

    return app


def _serve(model: nn.Module, threads: int, tuned: bool, listener: socket.socket) -> None:
    batcher = Batcher(model, threads)
    config = uvicorn.Config(
        build_app(batcher),
        http="httptools" if tuned else "h11",
        log_level="warning",
        access_log=False,
    )

    async def run() -> None:
        await asyncio.gather(batcher.run(), uvicorn.Server(config).serve([listener]))

    (uvloop if tuned else asyncio).run(run())


def main(kind: str) -> None:
    model, replicas = served_models.build(kind), served_models.REPLICAS
    if kind == "cnn":
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    forks, context = [], multiprocessing.get_context("fork")

    def start(threads: int, *, tuned: bool = False) -> str:
        listener = listen("127.0.0.1", 0)
        forks.append(context.Process(target=_serve, args=(model, threads, tuned, listener)))
        forks[-1].start()
        return url_of("127.0.0.1", listener)

    urls = {
        "FastAPI": [start(1) for _ in range(replicas)],
        "FastAPI in one process": [start(replicas)],
        "tuned FastAPI": [start(1, tuned=True) for _ in range(replicas)],
    }
    print(json.dumps(urls), flush=True)
    sys.stdin.read()
    for fork in forks:
        fork.kill()


if __name__ == "__main__":
    main(sys.argv[1])
