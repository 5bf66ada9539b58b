"""Copying a job from the other node that holds it."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from tdml.core import Digest, MissingBlobError, decode
from tdml.judging.report import Report
from tdml.judging.review import committed_deliveries
from tdml.protocol.early_stopping import out_of_patience
from tdml.protocol.settlement import good_attempts
from tdml.protocol.state import AttemptState, JobState
from tdml.services.job_vaults import MODELS, REPORTS, SPEC, work_name
from tdml.services.remote_job import RemoteJob, holders_of
from tdml.storage.records import read_record, write_record
from tdml.training.parts import Snapshot
from tdml.training.spec import MAX_SPEC_BYTES
from tdml_node.runtime.node import Node
from tdml_node.validator.job_store import StoredJob
from tdml_node.validator.panel_access import delivers_updates

_CHARGED_TOGETHER = 16


class Mirror(RemoteJob):
    """Writes into the job as this node holds it. Copying again fetches only what is missing."""

    def __init__(self, node: Node, job: JobState, held: StoredJob) -> None:
        others = [address for address in holders_of(job) if address != node.address]
        domain = node.contracts.domain
        super().__init__(job, domain, node.identity, node.directory, held.store, lambda: others)
        self._held = held
        self.vaults = held.vaults.without_copies()  # the other node has one

    def holds(self, attempt: AttemptState, report: Digest) -> bool:
        return read_record(self._held.store, _mark(attempt), str) == report

    def copy_attempt(self, job: JobState, attempt: AttemptState, digest: Digest) -> None:
        """The report that has this digest, the model that it names, and its evidence."""
        report = self.report(digest)
        self.fetch_model(report.model)
        self.fetch_updates(attempt, report)
        coming = [report.score.loss] if report.score and not attempt.outcome else []
        if not attempt.late and attempt.round >= job.rounds_done and out_of_patience(job, coming):
            for delivery in committed_deliveries(self.context(attempt), report).values():
                with suppress(MissingBlobError):  # no trainer owes it: only `extend` reads it
                    self.fetch(work_name(attempt), filter(None, [delivery.update.carried]))
        # Models and updates can be computed again, and these small records cannot.
        self._held.vaults[REPORTS].keep_copy(digest)
        for delivery_digest in filter(None, (each.delivery for each in report.findings)):
            self._held.vaults[work_name(attempt)].keep_copy(delivery_digest)
        write_record(self._held.store, _mark(attempt), digest)

    def check_latest(self, job: JobState) -> None:
        """Raise a `TdmlError` unless what the next round builds on is here, and is sound."""
        vaults = self._held.vaults
        for digest in Snapshot.read(job.model, vaults[MODELS]).digests:
            vaults[MODELS].verify(digest)
        if outcome := next((each.outcome for each in reversed(job.history) if each.outcome), None):
            vaults[REPORTS].verify(outcome.report)
        # Its median sets the next bound, though failed attempts may have closed since.
        if (done := job.completion_of(job.rounds_done)) and done.outcome:
            decode(vaults[REPORTS].get(done.outcome.report), Report)
        # The results of a map job are in all its rounds, and a panel would demand each.
        for attempt in good_attempts(job) if delivers_updates(self._held.spec) else ():
            outcome = attempt.outcome
            if outcome and outcome.advanced and not self.holds(attempt, outcome.report):
                raise MissingBlobError(f"It lacks the results of round {attempt.round}.")

    def restore(self, name: str, digest: Digest) -> None:
        """Fetch a blob that this node has lost."""
        limit_bytes = 0 if name == SPEC else self.blob_limit_bytes
        self.fetch(name, [digest], max(MAX_SPEC_BYTES, limit_bytes))
        self._held.vaults[name].keep_copy(digest)


class UploadMirror(Mirror):
    """For the client's own blobs, which must fit the room that it asked for."""

    def _obtain(self, name: str, digests: Iterable[Digest], limit_bytes: int) -> None:
        left = iter(digests)
        while some := list(islice(left, _CHARGED_TOGETHER)):
            super()._obtain(name, some, limit_bytes)
            self._held.charge(name, {digest: self.vaults[name].size(digest) for digest in some})


def _mark(attempt: AttemptState) -> str:
    late = f"-{attempt.pipelines[0].index}" if attempt.late else ""
    return f"{work_name(attempt)}/mirrored{late}"
