"""The process that holds a daemon's connection to Ray. To connect afresh, it is replaced."""

import logging
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tdml_node.workers.ray.actor import LEASE_SECONDS, ForkServerActor
from tdml_node.workers.ray.requests import Fork, Lease, ListNodes, RayError, RayNode, send_answer

_RENEW_SECONDS, _LOOK_UP_SECONDS = 1.0, 0.25
_SILENT_SECONDS = LEASE_SECONDS / 3
"""A node that does not answer for so long is given up, whatever Ray says of it."""


class _Actor:
    """No call to it waits any longer once it has been ended."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._ended = handle, Future[None]()

    def submit(self, method: str, *arguments: object) -> Future[Any]:
        return getattr(self._handle, method).remote(*arguments).future()  # type: ignore[no-any-return]

    def call(self, method: str, *arguments: object, seconds: float | None = None) -> Any:
        if not self._ended.done():
            result = self.submit(method, *arguments)
            if result in wait([result, self._ended], seconds, FIRST_COMPLETED).done:
                return result.result()
        raise RayError("it no longer answers")

    def end(self) -> None:
        self._ended.set_result(None)
        with suppress(Exception):  # its lease runs out in any case
            ray.kill(self._handle)


class _Client:
    def __init__(self) -> None:
        self._actor_class: Any = ray.remote(ForkServerActor)
        self._actors: dict[str, _Actor] = {}
        self._creating = threading.Lock()

    def handle(self, request: object, pipe: Connection) -> None:
        with pipe, suppress(OSError):
            try:
                match request:
                    case ListNodes():
                        send_answer(pipe, _living_nodes())
                    case Lease():
                        self._lease(request, pipe)
                    case Fork():
                        self._fork(request, pipe)
            except Exception as error:
                send_answer(pipe, error=_cause(error))

    def _lease(self, lease: Lease, pipe: Connection) -> None:
        with self._creating:
            handle = self._actor_class.options(
                num_cpus=lease.cpus,
                num_gpus=lease.cards,
                memory=lease.memory_bytes or None,
                scheduling_strategy=NodeAffinitySchedulingStrategy(lease.node, soft=False),
                max_concurrency=2 * lease.children + 2,
                max_restarts=0,
            ).remote(lease.s3)
        actor = self._actors[lease.name] = _Actor(handle)
        try:
            release = actor.submit("release")
            while not wait([release], _LOOK_UP_SECONDS).done:
                if pipe.poll():  # the daemon has stopped waiting
                    return
            send_answer(pipe, release.result())
            while not pipe.poll(_RENEW_SECONDS):
                actor.call("renew", seconds=_SILENT_SECONDS)
        finally:
            self._actors.pop(lease.name).end()

    def _fork(self, fork: Fork, pipe: Connection) -> None:
        if (actor := self._actors.get(fork.lease)) is None:
            raise RayError("it no longer answers")
        child = actor.call("fork", fork.target)

        def to_daemon() -> None:
            while (message := actor.call("receive", child, fork.limit_bytes)) is not None:
                pipe.send_bytes(message)

        def to_child() -> None:
            while True:
                actor.call("send", child, pipe.recv_bytes())

        with suppress(OSError):
            send_answer(pipe)
        replies = threading.Thread(target=_relay, args=(to_daemon, lambda: _hang_up(pipe)))
        replies.start()
        _relay(to_child, lambda: actor.call("kill", child))
        replies.join()
        with suppress(Exception):
            actor.call("forget", child)


def serve(control: Connection, address: str) -> None:
    """The process's whole life."""
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except Exception as error:
        return send_answer(control, error=_cause(error))
    client = _Client()
    send_answer(control)
    while True:
        request = control.recv()
        pipe = Connection(recv_handle(control))
        threading.Thread(target=client.handle, args=(request, pipe), daemon=True).start()


def _living_nodes() -> list[RayNode]:
    return [
        RayNode(
            node["NodeID"],
            node["NodeManagerAddress"],
            *(int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory")),
        )
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]


def _relay(copy: Callable[[], None], end: Callable[[], object]) -> None:
    """To the daemon any failure is the end of the worker, as it would be on its own machine."""
    with suppress(Exception):
        copy()
    with suppress(Exception):
        end()


def _hang_up(pipe: Connection) -> None:
    with socket.socket(fileno=os.dup(pipe.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)


def _cause(error: Exception) -> str:
    """Ray's errors hold a traceback, which ends in the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    traced = any(line.startswith(("Traceback", "File ")) for line in lines)
    return (lines[-1] if traced else " ".join(lines))[:400].rstrip(".") or type(error).__name__
