"""The workers on one Ray node, or on one of its cards, and what they must pass to be used."""

import secrets
from contextlib import ExitStack
from dataclasses import replace

from tdml.arithmetic.portable.errors import SelfTestError
from tdml.core import Digest, StorageError, TdmlError
from tdml.core.units import format_bytes
from tdml.proof.executor import WorkerStartError
from tdml.proof.known_answers import check_known_answers
from tdml.storage.folder import FolderStore
from tdml.storage.store import Store
from tdml_node.settings import NodeSettings
from tdml_node.workers.distributed import MAX_AUDITED_RANKS, DistributedExecutor
from tdml_node.workers.ray.connection import RayConnection
from tdml_node.workers.ray.machines import describe_machine
from tdml_node.workers.ray.requests import RayError, RayNode

_CHECKS = "store-checks"


class NodePool:
    """Making one raises a `TdmlError` that says why the node is of no use."""

    def __init__(
        self,
        connection: RayConnection,
        node: RayNode,
        settings: NodeSettings,
        store: Store,
        release: Digest,
    ) -> None:
        self.node, self._store = node, store
        self.busy = 0
        """How many calls it has been given."""
        workers, on_card = workers_on(node, settings), settings.device != "cpu"
        self.forks = connection.lease(
            node,
            cpus=workers * settings.threads,
            cards=int(on_card),
            memory_bytes=0 if on_card else workers * settings.memory_bytes,
            children=workers * (1 + MAX_AUDITED_RANKS) + 1,
            s3=not isinstance(store, FolderStore),
        )
        with ExitStack() as stack:
            stack.callback(self.forks.close)
            if self.forks.release != release:
                raise RayError("it has another release of TDML than the validator")
            self.executor = DistributedExecutor(self.forks, replace(settings, workers=workers))
            if flaw := self._store_flaw():
                raise RayError(flaw)
            self.machine = self.executor.run(describe_machine, settings.device, settings.threads)
            self.portable_failure = self._portable_failure()
            stack.pop_all()

    def why_unfit(self, error: TdmlError) -> str | None:
        """Why a call's error is this node's own, if it is. Call it while that call is counted."""
        if not self.forks.alive:
            return "it was lost"
        if isinstance(error, WorkerStartError | SelfTestError):
            return str(error)
        try:  # a node that has lost its mount would report a seat's blobs as never shown
            return self._store_flaw()
        except WorkerStartError as lost:
            return str(lost)
        except StorageError:  # the validator's own, which says nothing of the node
            return None

    def _portable_failure(self) -> str | None:
        try:
            self.executor.run(check_known_answers, self.executor.device)
        except WorkerStartError:
            raise
        except TdmlError as error:
            return str(error)
        return None

    def _store_flaw(self) -> str | None:
        """Each side looks for a name before the other writes it, as a stale cache would hide it."""
        store, token = self._store.under(_CHECKS).unsynced(), secrets.token_hex(16)
        asked, answered = f"{token}.asked", f"{token}.answered"
        try:
            self._try_answer(store, asked, answered)
            store.exists(answered)
            store.write(asked, token.encode())
            cause = self._try_answer(store, asked, answered)
            if cause is None and store.exists(answered):
                return None
        finally:
            for name in (asked, answered):
                store.delete(name)
        if isinstance(self._store, FolderStore):
            return (
                f"it does not share the validator's folder {self._store.path}"
                f"{f' ({cause})' if cause else ''}. Give --store a bucket, or a folder that every "
                "node has mounted at the same path, with no caching of absent names"
            )
        return (
            f"it cannot read and write the validator's bucket{f' ({cause})' if cause else ''}. "
            "Set the same AWS_ variables where `ray start` runs"
        )

    def _try_answer(self, store: Store, asked: str, answered: str) -> str | None:
        try:
            self.executor.run(_answer, store, asked, answered)
        except WorkerStartError:
            raise
        except TdmlError as error:
            return str(error).rstrip(".")
        return None


def pools_on(node: RayNode, settings: NodeSettings) -> int:
    """A node that offers nothing, as a head often does, has none."""
    return min(node.cpus, 1) if settings.device == "cpu" else node.cards


def workers_on(node: RayNode, settings: NodeSettings) -> int:
    """In each of its pools."""
    cpus = node.cpus // pools_on(node, settings)
    if cpus < settings.threads:
        raise RayError(f"it offers {cpus} CPU(s) to a worker of {settings.threads} (--threads)")
    if settings.device != "cpu":  # Ray counts no card's memory
        return min(settings.workers, cpus // settings.threads)
    if node.memory_bytes < settings.memory_bytes:
        raise RayError(
            f"it offers {format_bytes(node.memory_bytes)} to a worker of "
            f"{format_bytes(settings.memory_bytes)} (--memory)"
        )
    fitting = min(cpus // settings.threads, node.memory_bytes // settings.memory_bytes)
    return min(settings.workers, fitting)


def _answer(store: Store, asked: str, answered: str) -> None:
    if store.exists(asked):
        store.write(answered, store.read(asked))
