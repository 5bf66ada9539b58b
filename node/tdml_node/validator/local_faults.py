"""A validator waits out its own troubles, so that none of them is held against a job or a seat."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import TypeVar, TypeVarTuple

from tdml.chain.connection import ChainError, RevertError
from tdml.chain.watch import StoppedError
from tdml.errors import StorageError, TdmlError
from tdml.proof.executor import Executor
from tdml.proof.probe import Probe
from tdml.proof.profile import Profile
from tdml.proof.trace import Numerics
from tdml.training.spec import JobSpec
from tdml_node.runtime.node import Node
from tdml_node.workers.pool import WorkerDiedError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_PAUSE_SECONDS = 1.0
_MAX_CRASHES = 4
"""Work that kills this many workers in a row, while others run well, is itself the cause."""

_log = logging.getLogger(__name__)


class CancelledError(Exception):
    """The job ended, or the node is stopping. It is no `TdmlError`, which an audit would report."""


def retry_local_faults(node: Node, job: int, call: Callable[[], T]) -> T:
    """Repeat `call` while this node's disk or chain is what fails it."""
    tries = count(1)
    try:
        while node.job(job).running:
            try:
                return call()
            except RevertError:
                raise
            except (StorageError, ChainError, _NoWorkerError) as error:
                if next(tries).bit_count() == 1:
                    _log.warning("Job %d waits for this node: %s", job, error)
                node.watch.wait(lambda: not node.job(job).running, _PAUSE_SECONDS)
    except StoppedError as error:
        raise CancelledError from error
    raise CancelledError


class _NoWorkerError(Exception):
    pass


class RetryingExecutor(Executor):
    """The node's bench, for one job. A `TdmlError` from it is the fault of the work."""

    def __init__(self, node: Node, executor: Executor, job: int) -> None:
        super().__init__(executor.device, executor.profile)
        self._node, self._executor, self._job = node, executor, job

    def run(
        self, function: Callable[[*Arguments], T], *arguments: *Arguments, threads: int = 0
    ) -> T:
        return self._insist(lambda: self._executor.run(function, *arguments, threads=threads))

    def run_as(
        self, profile: Profile, function: Callable[[*Arguments], T], *arguments: *Arguments
    ) -> T:
        return self._insist(lambda: self._executor.run_as(profile, function, *arguments))

    def why_not_replayable(self, spec: JobSpec, probe: Probe, numerics: Numerics) -> str | None:
        return self._insist(partial(self._executor.why_not_replayable, spec, probe, numerics))

    def _insist(self, work: Callable[[], T]) -> T:
        crashes = count(1)

        def attempt() -> T:
            try:
                return work()
            except TdmlError as error:
                self._check_workers()
                # The plain kind is the fork server's, for a worker that died as it started.
                died = isinstance(error, WorkerDiedError) or type(error) is TdmlError
                if died and next(crashes) < _MAX_CRASHES:
                    raise _NoWorkerError(error) from error
                raise

        return retry_local_faults(self._node, self._job, attempt)

    def _check_workers(self) -> None:
        try:
            self._executor.run(int)
        except TdmlError as error:
            raise _NoWorkerError(error) from error
