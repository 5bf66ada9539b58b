"""Collecting, judging and closing one pipeline's late work, while later rounds run."""

import contextlib
import logging
from dataclasses import replace
from functools import partial

from msgspec import structs

from tdml.core import decode, encode
from tdml.judging.context import Deliveries
from tdml.judging.judge import Judge
from tdml.judging.report import Report
from tdml.judging.review import committed_deliveries
from tdml.proof.executor import Executor
from tdml.protocol.state import AttemptState, JobState, PipelineState
from tdml.services.job_vaults import REPORTS
from tdml_node.validator.collecting import collect
from tdml_node.validator.local_faults import CancelledError
from tdml_node.validator.service import ValidatorService
from tdml_node.validator.uploads import RoundUploads

_MAX_PEERS = 4
"""A late update is compared with so many of its round's others, each of which is scored again."""

_log = logging.getLogger(__name__)


class LateWorkJudge:
    def __init__(self, service: ValidatorService, job: int, executor: Executor) -> None:
        self._service, self._node, self._id, self._executor = service, service.node, job, executor

    def close(self, work: AttemptState, secret: bytes) -> None:
        """Call it once the attempt that went on without the pipeline has closed."""
        node, service = self._node, self._service
        uploads = service.uploads(self._job, work)
        with contextlib.suppress(CancelledError):
            if sealed := collect(node, uploads, service.repair(self._id)):
                report = self._decide(sealed, secret, uploads)
                service.reports(self._id).excuse(sealed, uploads.stalled)
                self._publish(sealed, secret, report)
                uploads.prune(report)

    def _decide(self, sealed: AttemptState, secret: bytes, uploads: RoundUploads) -> Report:
        deliveries, held = uploads.deliveries_to_judge(), self._service.job_store.job(self._job)
        peers, theirs = self._peers(sealed) if deliveries else ((), {})
        pipelines = tuple(sorted((*peers, *sealed.pipelines), key=lambda each: each.index))
        context = replace(uploads.context, attempt=structs.replace(sealed, pipelines=pipelines))
        with contextlib.closing(Judge(context, secret, self._executor)) as judge:
            return judge.decide_late(sealed, deliveries, theirs, uploads, held.enrolments)

    def _peers(self, work: AttemptState) -> tuple[tuple[PipelineState, ...], Deliveries]:
        """Pipelines that were eligible in the same attempt, and what they handed in."""
        attempt = self._job.attempt(work.round, work.attempt)
        if attempt is None or attempt.outcome is None:
            return (), {}
        repair, held = self._service.repair(self._id), self._service.job_store.job(self._job)
        data = repair.run(partial(held.vaults[REPORTS].get, attempt.outcome.report))
        report = decode(data, Report)
        peers = tuple(each for each in attempt.pipelines if each.index in report.eligible)
        context = repair.context(structs.replace(attempt, pipelines=peers[:_MAX_PEERS]))
        return context.attempt.pipelines, repair.run(partial(committed_deliveries, context, report))

    def _publish(self, work: AttemptState, secret: bytes, report: Report) -> None:
        node, pipeline = self._node, work.pipelines[0].index
        digest = self._service.job_store.job(self._job).vaults[REPORTS].put(encode(report))
        verdicts = {finding.address: finding.verdict for finding in report.findings}
        reasons = {finding.address: int(finding.reason) for finding in report.findings}
        if self._job.still_open(work):
            said = self._id, pipeline, secret, digest, verdicts, reasons
            node.send(node.contracts.close_late, *said)
        for each in report.findings:
            level = logging.INFO if each.verdict.paid else logging.WARNING
            said_of = self._id, work.round, each.address, each.verdict
            why = each.audit.detail or each.reason.text
            _log.log(level, "Job %d: in its late round %d, %s is %s: %s.", *said_of, why)

    @property
    def _job(self) -> JobState:
        return self._node.job(self._id)
