"""A standby that takes its fee, and neither checks nor holds anything."""

from collections.abc import Iterator
from functools import partial

from tdml.protocol.state import JobState, JobStatus
from tdml.services import messages
from tdml_node.runtime.node import Duty
from tdml_node.validator.daemon import Validator
from tdml_node.validator.standby import Standby


class _EmptyStandby(Standby):
    """It says that it has copied each attempt. It never takes over, which would risk its bond."""

    def duties(self, job: JobState) -> Iterator[Duty]:
        node = self._node
        if job.status is JobStatus.POSTED and node.address not in job.bonded:
            yield "accept unseen", partial(node.send, node.contracts.accept, job.id)
        elif self._stands_by(job):
            yield "watch the validator", self._watch_validator

    def _poll(self, *, waits: bool) -> messages.StandbyNews:
        self._held = self._news.closing
        return super()._poll(waits=waits)


class EmptyStandbyNode(Validator):
    def new_standby(self, job: int) -> Standby:
        return _EmptyStandby(self.service, job)
