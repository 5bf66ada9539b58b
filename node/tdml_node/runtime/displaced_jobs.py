"""The jobs whose numbers a reorg has taken away, and perhaps given to others."""

from tdml.chain.ledger import Ledger
from tdml.protocol.state import JobState


class DisplacedJobs:
    """What a node holds is filed by number. It is kept for as long as the job may come back."""

    def __init__(self) -> None:
        self._missing: dict[int, JobState] = {}
        self.replaced: dict[int, JobState] = {}
        """By number, the job that the node still holds, though the number is now another's."""

    def note_reorg(self, before: Ledger, after: Ledger) -> None:
        for number, job in before.jobs.items():
            if number not in self.replaced and not job.is_same_job(after.jobs.get(number)):
                self._missing.setdefault(number, job)

    def update(self, ledger: Ledger) -> None:
        for number in [each for each in self._missing if each in ledger.jobs]:
            if not (old := self._missing.pop(number)).is_same_job(ledger.jobs[number]):
                self.replaced[number] = old
