"""A seat's worker, which checks the job and runs the probe before it does any work."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from tdml.arithmetic.portable.errors import SelfTestError
from tdml.core import AbandonedError, MissingBlobError, StorageError, TdmlError
from tdml.proof.executor import WorkerDiedError
from tdml.proof.probe import Probe, run_probe
from tdml.proof.profile import Profile
from tdml.proof.trace import Numerics
from tdml.protocol.metadata import notice_of
from tdml.protocol.state import JobState
from tdml.rpc.errors import retry_while
from tdml.scheduling.validation import validate_spec
from tdml.services import messages
from tdml_node.privacy.accounts import PrivacyLimitError
from tdml_node.runtime.provider import ProviderNode
from tdml_node.workers.pool import Worker

T = TypeVar("T")

Wanted = Callable[[], bool]

_DISMISSAL_SECONDS = 30

_log = logging.getLogger(__name__)


class SeatWorker:
    """Call `probe` first. Work raises `AbandonedError` once its result is not wanted."""

    def __init__(self, node: ProviderNode, job: JobState, profile: Profile, worker: Worker) -> None:
        self._node, self._job, self._remote = node, job.id, node.remote(job)
        self._worker, self._busy = worker, threading.Lock()
        self._numerics = Numerics(profile, "")
        self._probed: Probe | None = None

    def close(self) -> None:
        with self._busy:
            self._worker.close()

    def probe(self, job: JobState, probe: Probe, wanted: Wanted) -> Numerics:
        spec, device = self._remote.spec, self._node.settings.device
        with self._busy:
            if self._probed != probe:
                with self._reporting_failure(wanted):
                    self._worker.call(validate_spec, spec, job.terms, notice_of(job), wanted=wanted)
                    self._before_probe(job)
                    digest = self._worker.call(run_probe, spec, probe, device, wanted=wanted)
                self._probed, self._numerics = probe, Numerics(self._numerics.profile, digest)
            return self._numerics

    def _before_probe(self, job: JobState) -> None:
        """Once the spec is known to be valid. An error here counts as the probe's."""

    def _in_worker(self, function: Callable[..., T], *arguments: object, wanted: Wanted) -> T:
        with self._busy:
            return self._worker.call(function, *arguments, wanted=wanted)

    @contextlib.contextmanager
    def _reporting_failure(self, wanted: Wanted) -> Iterator[None]:
        """Work is a pure function, so an error that it raises is reported, and not tried again."""
        try:
            yield
        except (AbandonedError, MissingBlobError, StorageError, WorkerDiedError, SelfTestError):
            raise
        except TdmlError as error:
            if at_limit := isinstance(error, PrivacyLimitError):
                self._note_limit(error)
            else:
                _log.warning("Job %d: the work fails: %s", self._job, error)
            failure = messages.Failure(self._job, privacy_limit=at_limit)
            retry_while(partial(self._remote.call, messages.REPORT_FAILURE, failure), wanted)
            raise AbandonedError(str(error)) from error

    def _note_limit(self, error: TdmlError) -> None:
        _log.warning("Job %d: it does no more work on its rows. %s", self._job, error)
        # The validator gets the time to dismiss it first, which tells the client why.
        seconds = self._node.job(self._job).terms.round_timeout + _DISMISSAL_SECONDS
        self._node.resign(self._job, "it has reached its privacy limit", after_seconds=seconds)
