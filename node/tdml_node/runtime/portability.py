"""Whether a node takes part in portable jobs, and having its fastest backends ready for them."""

import logging
import threading
from contextlib import closing
from functools import partial

from tdml.core.retry import retry
from tdml.proof.executor import WorkerDiedError
from tdml.proof.known_answers import check_known_answers
from tdml.protocol.metadata import is_portable
from tdml.protocol.state import JobState
from tdml.protocol.terms import Role
from tdml_node.settings import NodeSettings
from tdml_node.workers.compiling import compile_backends
from tdml_node.workers.forkserver import ForkServer
from tdml_node.workers.pool import MAX_CRASHES, Worker
from tdml_node.workers.ray.cluster import Cluster

_log = logging.getLogger(__name__)


class Portability:
    """It runs the known-answer tests when it is made."""

    def __init__(self, forks: ForkServer, settings: NodeSettings) -> None:
        self._forks, self._settings = forks, settings
        self._compiling = threading.Lock()
        self.failure = self._test()
        """Why this machine must neither do nor judge portable work, if it must not."""
        if self.failure:
            _log.warning("It takes no portable job. %s", self.failure)

    def why_unable(self, job: JobState) -> str | None:
        if self.failure and is_portable(job):
            return f"it fails the known-answer tests of portable arithmetic. {self.failure}"
        return None

    def prepare_for(self, job: JobState) -> None:
        """Returns at once. A node that has no part in a portable job never compiles anything."""
        if is_portable(job) and not self.failure and self._compiling.acquire(blocking=False):
            self._compile()

    def _compile(self) -> None:
        arguments = self._forks, self._settings.device
        threading.Thread(target=compile_backends, args=arguments, daemon=True).start()

    def _test(self) -> str | None:
        device = self._settings.device
        try:
            if self._settings.role is Role.SERVER and device == "cpu":
                # Most never need a worker, so their fork server has not loaded PyTorch.
                check_known_answers(device)
            else:
                with closing(Worker(self._forks, self._settings)) as worker:
                    # A failure lasts until a restart, and ends the node's part in running jobs.
                    test = partial(worker.call, check_known_answers, device)
                    retry(test, on=WorkerDiedError, attempts=MAX_CRASHES, pause_seconds=0.5)
        except Exception as error:  # such as a PyTorch that lacks an operator
            return str(error)
        return None


class ClusterPortability(Portability):
    """For a validator whose workers are on Ray, where each node is tested as it joins."""

    def __init__(self, forks: ForkServer, settings: NodeSettings, cluster: Cluster) -> None:
        self._cluster = cluster
        super().__init__(forks, settings)

    def _compile(self) -> None:
        self._cluster.compile_backends()

    def _test(self) -> str | None:
        return self._cluster.portable_failure
