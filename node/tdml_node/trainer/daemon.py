"""The trainer daemon: which jobs it wants."""

import logging
from collections.abc import Iterator
from functools import partial

from tdml.protocol.metadata import notice_of
from tdml.protocol.state import JobState
from tdml_node.compute.datasets import count_rows
from tdml_node.compute.node import ComputeNode
from tdml_node.runtime.host import Host
from tdml_node.runtime.node import Duty
from tdml_node.settings import NodeSettings
from tdml_node.trainer.privacy_listing import keep_privacy_listed

_log = logging.getLogger(__name__)


class Trainer(ComputeNode):
    def __init__(self, settings: NodeSettings, host: Host) -> None:
        super().__init__(settings, host)
        _log.info("It computes with %s.", self.profile)
        for name, path in settings.datasets.items():
            _log.info("It offers %d rows as %r.", count_rows(path), name)

    def invited(self, job: JobState) -> bool:
        return any(pipeline.requested or pipeline.trainers for pipeline in job.pipelines)

    def why_unwanted(self, job: JobState) -> str | None:
        notice, clients = notice_of(job), self.settings.dataset_clients
        if notice and notice.dataset and clients and job.client not in clients:
            return "the job's client is not among its --dataset-clients"
        return None

    def _standing_duties(self) -> Iterator[Duty]:
        yield from super()._standing_duties()
        if self.settings.max_epsilon is not None and self.settings.datasets:
            yield "list the privacy that is left", partial(keep_privacy_listed, self)
