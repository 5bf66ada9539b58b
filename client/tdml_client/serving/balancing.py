"""Sends each batch to the least loaded replica, and to another if that one is slow or fails.

All of it runs on the gateway's event loop.
"""

import asyncio
import logging
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from tdml.serving.signature import Signature
from tdml_client.serving.backend import Backend, GraphError, QuotaError, ReplicaError
from tdml_client.serving.batching import OpenBatch, OpenRequest, RequestQueue
from tdml_client.serving.errors import OverloadError, UnavailableError
from tdml_client.serving.metrics import Metrics
from tdml_client.serving.replica_load import FAILURES_TO_GIVE_UP, ReplicaLoad

MAX_QUEUED_REQUESTS = 1024

_OVERDUE_FACTOR, _MIN_OVERDUE_SECONDS, _FIRST_OVERDUE_SECONDS = 4, 0.1, 1.0

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Delivery:
    """The attempts to have one batch answered."""

    open: OpenBatch
    running_on: set[ReplicaLoad] = field(default_factory=set)
    tried: set[ReplicaLoad] = field(default_factory=set)
    failures: int = 0
    failed_in_graph: bool = False


class Balancer:
    def __init__(
        self,
        signature: Signature,
        timeout_seconds: float,
        metrics: Metrics,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._batch_rows, self._timeout_seconds = signature.batch_rows, timeout_seconds
        self._metrics, self._loop = metrics, loop
        self._queue = RequestQueue(signature)
        self._replicas: dict[int, ReplicaLoad] = {}
        self._resends: list[_Delivery] = []
        self._attempts: set[asyncio.Task[None]] = set()
        self._open: set[OpenRequest] = set()
        self._dispatch_due = self._closing = False
        metrics.queued_requests.set_function(lambda: len(self._queue))
        metrics.replicas.set_function(lambda: len(self._replicas))
        metrics.batches_in_flight.set_function(lambda: len(self._attempts))

    def add(self, backend: Backend) -> None:
        self._replicas.setdefault(id(backend), ReplicaLoad(backend))
        self._wake()

    def remove(self, backend: Backend) -> None:
        self._replicas.pop(id(backend), None)
        self._wake()

    @property
    def ready(self) -> bool:
        now = self._loop.time()
        return not self._closing and not all(r.is_down(now) for r in self._replicas.values())

    def check_room(self) -> None:
        """Raise `OverloadError` if a request that came now would not be answered in time."""
        if not self.ready:
            raise UnavailableError("No replica is ready. Try again shortly.")
        if error := self._lack_of_quota():
            raise error
        if self._queue.rows_ahead < self._batch_rows:
            return
        wait_seconds = self._expected_wait_seconds()
        if len(self._queue) >= MAX_QUEUED_REQUESTS or wait_seconds > self._timeout_seconds / 2:
            raise OverloadError(
                f"The replicas are busy, and {len(self._queue):,} requests wait already. "
                "Try again shortly, or add replicas.",
                wait_seconds,
            )

    def submit(self, request: OpenRequest) -> None:
        def forget(_: object) -> None:
            request.stop_timer()
            self._open.remove(request)
            self._queue.withdraw(request)

        self._open.add(request)
        self._queue.put(request)
        request.result.add_done_callback(forget)
        if self._closing:
            request.fail(UnavailableError("The service is closing."))
        self._wake()

    async def close(self, grace_seconds: float) -> None:
        """Take no more requests, and fail those that are still open after the grace."""
        self._closing = True
        if self._open and self._replicas:
            await asyncio.wait([each.result for each in self._open], timeout=grace_seconds)
        for request in self._open:
            request.fail(UnavailableError("The service closed before it had an answer."))

    def _expected_wait_seconds(self) -> float:
        rows_per_second = sum(
            each.backend.stages * self._batch_rows / max(each.usual_seconds, 1e-6)
            for each in self._replicas.values()
            if each.usual_rows
        )
        return self._queue.rows_ahead / rows_per_second if rows_per_second else 0.0

    def _lack_of_quota(self) -> OverloadError | None:
        soonest = min((each.out_of_quota_until for each in self._replicas.values()), default=0.0)
        if (seconds := soonest - self._loop.time()) <= 0:
            return None
        return OverloadError(
            "The replicas have answered all the rows that they can be paid for in this window. "
            f"Try again in {seconds:.0f} s, or add replicas.",
            seconds,
        )

    def _wake(self) -> None:
        """Requests that came in the same turn of the loop then share a batch."""
        if not self._dispatch_due:
            self._dispatch_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        if error := self._lack_of_quota():
            self._queue.refuse(error)
            for delivery in self._resends:
                if not delivery.running_on:
                    delivery.open.refuse(error)
        self._resends = [d for d in self._resends if d.open.wanted and not self._resend(d)]
        while self._queue and (replica := self._replica_for_queue()):
            if batch := self._queue.take(
                max(self._even_share(), replica.least_rows(self._loop.time()))
            ):
                self._start(_Delivery(batch), replica)

    def _usable(self, excluded: Collection[ReplicaLoad] = ()) -> list[ReplicaLoad]:
        now = self._loop.time()
        usable = [r for r in self._replicas.values() if r.usable_from <= now and r not in excluded]
        return [each for each in usable if not each.is_slow(now)] or usable

    def _replica_for_queue(self) -> ReplicaLoad | None:
        """A batch that could only wait at a replica waits here instead, where it can still grow."""
        rows, now = self._queue.rows_ahead, self._loop.time()
        free = (
            r for r in self._usable() if r.batches < r.backend.stages + (rows >= self._batch_rows)
        )
        return _least_loaded([each for each in free if rows >= each.least_rows(now)])

    def _even_share(self, answered_rows: int = 0) -> int:
        """The size of batch at which the present load would keep every stage at work."""
        usable = self._usable()
        rows = answered_rows + self._queue.rows_ahead + sum(each.rows for each in usable)
        return math.ceil(rows / max(1, sum(each.backend.stages for each in usable)))

    def _resend(self, delivery: _Delivery) -> bool:
        usable = self._usable(delivery.tried) or self._usable(delivery.running_on)
        if replica := _least_loaded([each for each in usable if each.batches < each.max_batches]):
            self._start(delivery, replica)
        return replica is not None

    def _send_again(self, delivery: _Delivery) -> None:
        if delivery not in self._resends:
            self._resends.append(delivery)
        self._wake()

    def _start(self, delivery: _Delivery, replica: ReplicaLoad) -> None:
        replica.batches += 1
        replica.rows += delivery.open.batch.rows
        replica.last_sent = self._loop.time()
        delivery.tried.add(replica)
        delivery.running_on.add(replica)
        task = self._loop.create_task(self._attempt(delivery, replica))
        self._attempts.add(task)
        task.add_done_callback(self._attempts.discard)

    async def _attempt(self, delivery: _Delivery, replica: ReplicaLoad) -> None:
        rows, began, overdue = delivery.open.batch.rows, self._loop.time(), False

        def hedge() -> None:
            nonlocal overdue
            overdue = True
            replica.overdue += 1
            self._metrics.overdue_batches.labels(replica.backend.name).inc()
            self._send_again(delivery)

        timer = self._loop.call_later(self._overdue_seconds(rows), hedge)
        try:
            outcome = await self._exchange(delivery, replica)
        finally:
            timer.cancel()
            replica.batches -= 1
            replica.rows -= rows
            replica.overdue -= overdue
            delivery.running_on.remove(replica)
            self._wake()
        now = self._loop.time()
        if outcome in ("answered", "unused"):
            replica.note_answer(rows, now - began)
        if outcome == "answered" and delivery.open.shared:
            coming = min(rows + self._queue.rows_ahead, self._even_share(rows), self._batch_rows)
            replica.gather(coming, now - began, now)
            self._wake_at(replica.gathering_until)
        if outcome == "unused" and overdue:
            replica.note_overtaken(now - began, now)
        if replica.usable_from > now:
            self._wake_at(replica.usable_from)
        self._metrics.observe_batch(replica.backend.name, outcome, rows, now - began)

    def _wake_at(self, when: float) -> None:
        # A timer may fire a tick of the clock early.
        self._loop.call_at(when + 0.001, self._wake)

    def _overdue_seconds(self, rows: int) -> float:
        """By the fastest replica, so that one that is always slow does not set its own standard."""
        known = [s for each in self._replicas.values() if (s := each.expected_seconds(rows))]
        if not known:
            return _FIRST_OVERDUE_SECONDS
        return max(_OVERDUE_FACTOR * min(known), _MIN_OVERDUE_SECONDS)

    async def _exchange(self, delivery: _Delivery, replica: ReplicaLoad) -> str:
        """Ask the replica, act on what comes back, and name the outcome."""
        backend, batch = replica.backend, delivery.open
        try:
            async with asyncio.timeout(self._timeout_seconds):
                reply = await backend.infer(batch.batch)
            if not batch.wanted:
                return "unused"
            batch.answer(backend.name, reply)
            return "answered"
        except GraphError:
            self._isolate(delivery)
            return "graph_error"
        except QuotaError as error:
            replica.out_of_quota_until = self._loop.time() + max(error.retry_seconds, 0.01)
            self._send_again(delivery)
            return "out_of_quota"
        except (ReplicaError, TimeoutError) as error:
            log.info("The replica %s failed on a batch: %r", backend.name, error)
        except Exception:
            log.exception("The link to the replica %s failed.", backend.name)
        replica.note_failure(self._loop.time())
        delivery.failures += 1
        if delivery.failures >= FAILURES_TO_GIVE_UP and delivery.running_on == {replica}:
            batch.refuse(UnavailableError(f"{delivery.failures} attempts at an answer failed."))
        self._send_again(delivery)
        return "failed"

    def _isolate(self, delivery: _Delivery) -> None:
        """Only the request that the model fails on may be refused for it."""
        if not delivery.open.wanted:
            return
        if delivery.open.shared:
            for half in delivery.open.split():
                self._send_again(_Delivery(half))
        elif delivery.failed_in_graph or not self._usable(delivery.tried):
            delivery.open.reject()
        else:  # One replica's word is not enough to blame the caller, if another can be asked.
            delivery.failed_in_graph = True
            self._send_again(delivery)


def _least_loaded(replicas: list[ReplicaLoad]) -> ReplicaLoad | None:
    """Equals take turns, so that each is audited and a fault in any shows early."""
    return min(replicas, key=lambda each: (each.rows, each.last_sent), default=None)
