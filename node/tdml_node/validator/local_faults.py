"""A validator waits out its own troubles, so that none of them is held against a job or a seat."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar, TypeVarTuple

from tdml.arithmetic.portable.errors import SelfTestError
from tdml.chain.connection import ChainError, RevertError
from tdml.chain.watch import StoppedError
from tdml.core import AbandonedError, StorageError
from tdml.core.retry import retry
from tdml.proof.executor import Executor, ExecutorWrapper, WorkerStartError
from tdml.proof.probe import Probe
from tdml.proof.profile import Profile
from tdml.proof.trace import Numerics
from tdml.training.spec import JobSpec
from tdml_node.runtime.node import Node

T = TypeVar("T")
Args = TypeVarTuple("Args")

_PAUSE_SECONDS = 1.0

_log = logging.getLogger(__name__)


class CancelledError(Exception):
    """The job ended, or the node is stopping. It is no `TdmlError`, which an audit would report."""


class LostBlobError(Exception):
    """One of the validator's own blobs cannot be restored. It is no `TdmlError` either."""


def retry_local_faults(node: Node, job: int, call: Callable[[], T]) -> T:
    """Repeat `call` while this node's disk, chain or workers are what fails it."""

    def attempt() -> T:
        if not node.job(job).running:
            raise CancelledError
        return call()

    try:
        return retry(
            attempt,
            on=(StorageError, ChainError, WorkerStartError, SelfTestError),
            stop_if=lambda error: isinstance(error, RevertError),
            pause_seconds=_PAUSE_SECONDS,
            sleep=partial(node.watch.wait, lambda: not node.job(job).running),
            warn=partial(_log.warning, "Job %d waits for this node: %s", job),
        )
    except StoppedError as error:
        raise CancelledError from error


class RetryingExecutor(ExecutorWrapper):
    """The node's executor, for one job. A `TdmlError` from it is the fault of the work."""

    def __init__(self, node: Node, executor: Executor, job: int) -> None:
        super().__init__(executor)
        self._node, self._job = node, job

    def run(
        self, function: Callable[[*Args], T], *arguments: *Args, profile: Profile | None = None
    ) -> T:
        work = partial(self._executor.run, function, *arguments, profile=profile)
        try:
            return retry_local_faults(self._node, self._job, work)
        except AbandonedError as error:
            raise CancelledError from error

    def why_not_replayable(self, spec: JobSpec, probe: Probe, numerics: Numerics) -> str | None:
        work = partial(self._executor.why_not_replayable, spec, probe, numerics)
        return retry_local_faults(self._node, self._job, work)
