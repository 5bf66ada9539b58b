"""The usable nodes of a Ray cluster, as they come and go, and lending their workers out."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tdml.core import AbandonedError, TdmlError
from tdml.core.retry import retry
from tdml.proof.executor import WorkerStartError
from tdml.storage.store import Store
from tdml_node.settings import NodeSettings
from tdml_node.workers.compiling import compile_backends
from tdml_node.workers.ray.actor import release_digest
from tdml_node.workers.ray.connection import DEFAULT_PORT, RayConnection
from tdml_node.workers.ray.node_pool import NodePool, pools_on
from tdml_node.workers.ray.requests import RayError, RayNode

Fits = Callable[[NodePool], bool]

_SURVEY_SECONDS, _LOOK_UP_SECONDS = 2.0, 0.25
_REFUSED_SECONDS = 60.0
"""After so long, a node that was of no use is tried again."""
_OUTAGE_SECONDS = 60.0
"""A call waits so long for a node that suits it, before its caller hears of the fault."""

_log = logging.getLogger(__name__)


class _Place(NamedTuple):
    """Where one pool can be."""

    connection: RayConnection
    node: RayNode
    card: int


class Cluster:
    """Making one raises a `TdmlError` unless some node can be used."""

    def __init__(self, address: str, settings: NodeSettings, store: Store) -> None:
        self._address, self._settings, self._store = address, settings, store
        self._release = release_digest()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._pools: dict[_Place, NodePool] = {}
        self._starting: set[_Place] = set()
        self._refused: dict[_Place, tuple[float, str]] = {}
        """Until when, and why."""
        self._portable = self._compiling = False
        try:
            self._connection = RayConnection(address)
        except RayError as error:
            raise TdmlError(
                f"Cannot connect to Ray at {address}: {error}. Give the head's Ray Client port, "
                f"usually {DEFAULT_PORT}, and run the same Ray and Python here as there."
            ) from None
        try:
            self.portable_failure = self._take_first_nodes()
            """Why no node may do portable work. If any may, those that may not are left out."""
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._watch, name="ray-nodes", daemon=True).start()

    @property
    def pools(self) -> list[NodePool]:
        with self._changed:
            return list(self._pools.values())

    @contextmanager
    def borrowed(self, fits: Fits, wanted: Callable[[], bool]) -> Iterator[NodePool]:
        """The least busy pool that suits the work, once it has an idle worker."""
        last_seen = time.monotonic()
        while True:
            if not wanted():
                raise AbandonedError("The job ended before the work was done.")
            with self._changed:
                suited = [pool for pool in self._pools.values() if fits(pool)]
                if idle := [pool for pool in suited if pool.busy < pool.executor.workers]:
                    pool = min(idle, key=lambda each: each.busy / each.executor.workers)
                    pool.busy += 1
                    break
                last_seen = time.monotonic() if suited else last_seen
                if self._closed.is_set() or time.monotonic() > last_seen + _OUTAGE_SECONDS:
                    raise WorkerStartError(f"No node of {self._address} can take the work.")
                self._changed.wait(_LOOK_UP_SECONDS)
        try:
            yield pool
        finally:
            with self._changed:
                pool.busy -= 1
                self._changed.notify_all()

    def drop(self, pool: NodePool, cause: str) -> None:
        """Its calls fail. It is tried afresh if Ray still lists its node."""
        with self._changed:
            places = [place for place, each in self._pools.items() if each is pool]
            for place in places:
                del self._pools[place]
        pool.forks.close()
        if places and not self._closed.is_set():
            _log.warning("%s is dropped, and its work is run again: %s.", pool.node, _clause(cause))

    def compile_backends(self) -> None:
        """On every node, now and whenever one joins. Returns at once."""
        with self._changed:
            self._compiling = True
            for pool in self._pools.values():
                self._compile_on(pool)

    def close(self) -> None:
        with self._changed:
            self._closed.set()
        for pool in self.pools:
            self.drop(pool, "")
        self._connection.close()

    def _take_first_nodes(self) -> str | None:
        for thread in self._survey():
            thread.join()
        if not self._pools:
            offer = "a CPU" if self._settings.device == "cpu" else "a GPU"
            causes = sorted({f"{place.node}: {why}." for place, (_, why) in self._refused.items()})
            raise TdmlError(
                f"No node of {self._address} can be used. "
                + (" ".join(causes[:3]) or f"None offers {offer}.")
            )
        failures = [pool.portable_failure for pool in self._pools.values()]
        if all(failures):
            return failures[0]
        self._portable = True
        for place, pool in list(self._pools.items()):
            if pool.portable_failure:
                self._pools.pop(place).forks.close()
                self._refuse(place, pool.portable_failure)
        return None

    def _watch(self) -> None:
        while not self._closed.wait(_SURVEY_SECONDS):
            try:
                self._survey()
            except RayError as error:
                self._reconnect(str(error))

    def _survey(self) -> list[threading.Thread]:
        """Drop the pools that are lost, and begin to start those that are lacking."""
        connection, threads = self._connection, []
        places = {
            _Place(connection, node, card)
            for node in connection.nodes()
            for card in range(pools_on(node, self._settings))
        }
        for pool in self.pools:
            if not pool.forks.alive:
                self.drop(pool, "it was lost")
        with self._changed:
            self._refused = {place: why for place, why in self._refused.items() if place in places}
            paused = {
                each for each, (until, _) in self._refused.items() if until > time.monotonic()
            }
            for place in places - self._pools.keys() - self._starting - paused:
                self._starting.add(place)
                threads.append(threading.Thread(target=self._start, args=(place,), daemon=True))
        for thread in threads:
            thread.start()
        return threads

    def _start(self, place: _Place) -> None:
        try:
            pool = NodePool(
                place.connection, place.node, self._settings, self._store, self._release
            )
            if self._portable and pool.portable_failure:
                pool.forks.close()
                raise RayError(pool.portable_failure)
            with self._changed:
                self._pools[place] = pool
                self._refused.pop(place, None)
                if self._compiling:
                    self._compile_on(pool)
                self._changed.notify_all()
            workers, profile = pool.executor.workers, pool.machine.profile
            _log.info("%s has %d worker(s): %s.", place.node, workers, profile)
        except TdmlError as error:
            self._refuse(place, str(error))
        finally:
            with self._changed:
                self._starting.discard(place)

    def _refuse(self, place: _Place, cause: str) -> None:
        with self._changed:
            _, before = self._refused.get(place, (0, ""))
            self._refused[place] = time.monotonic() + _REFUSED_SECONDS, _clause(cause)
        if _clause(cause) != before and not self._closed.is_set():
            _log.warning("%s is not used: %s.", place.node, _clause(cause))

    def _reconnect(self, cause: str) -> None:
        for pool in self.pools:
            self.drop(pool, cause)
        self._connection.close()
        try:
            connection = retry(
                lambda: RayConnection(self._address),
                on=TdmlError,
                stop_if=lambda _: self._closed.is_set(),
                pause_seconds=0.5,
                max_pause_seconds=10,
                sleep=self._closed.wait,
                warn=lambda error: _log.warning("Cannot reach %s: %s.", self._address, error),
            )
        except TdmlError:
            return
        with self._changed:
            self._connection = connection
            if self._closed.is_set():
                connection.close()

    def _compile_on(self, pool: NodePool) -> None:
        arguments = pool.forks, self._settings.device
        threading.Thread(target=compile_backends, args=arguments, daemon=True).start()


def _clause(cause: str) -> str:
    return cause.rstrip(".")
