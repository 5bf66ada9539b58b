"""Collecting, judging and closing one pipeline's late work, while later rounds run."""

import contextlib
import logging
import threading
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
from tdml.training.evaluation import Score
from tdml_node.validator.collecting import collect
from tdml_node.validator.deadlines import awaits_answer
from tdml_node.validator.local_faults import CancelledError
from tdml_node.validator.service import ValidatorService
from tdml_node.validator.uploads import RoundUploads

_log = logging.getLogger(__name__)


class LateWorkJudge:
    """Serves one piece of late work, whose secret it is given."""

    def __init__(
        self, service: ValidatorService, job: int, executor: Executor, secret: bytes
    ) -> None:
        self._service, self._node, self._id, self._executor = service, service.node, job, executor
        self._secret = secret
        self._judging: tuple[Judge, RoundUploads] | None = None
        self._turn = threading.Lock()
        """Held from deciding on a close until the ledger shows it."""
        self._published: Report | None = None

    @property
    def busy(self) -> bool:
        """Whether the work is being scored or audited."""
        return self._judging is not None

    def close(self, work: AttemptState) -> None:
        """Call it once the attempt that went on without the pipeline has closed."""
        node, service = self._node, self._service
        uploads = service.uploads(self._job, work)
        with contextlib.suppress(CancelledError):
            if sealed := collect(node, uploads, service.repair(self._id)):
                report = self._decide(sealed, uploads)
                service.reports(self._id).excuse(sealed, uploads.stalled)
                with self._turn:
                    if uploads.current():
                        self._publish(sealed, report)
                uploads.prune(self._published or report)

    def close_unfinished(self) -> None:
        """Dropping it would pay every seat that committed, whatever it handed in."""
        if (judging := self._judging) is None:
            return
        (judge, uploads), watch = judging, self._node.watch
        now = watch.now()
        watch.catch_up()  # or an answer that came in time would count as missed
        if (sealed := uploads.current()) is None or awaits_answer(sealed, now):
            return
        deliveries, held = uploads.deliveries_to_judge(), self._service.job_store.job(self._job)
        report = judge.decide_unfinished(sealed, deliveries, uploads, held.enrolments)
        with self._turn:
            if uploads.current() == sealed:
                self._publish(sealed, report)

    def _decide(self, sealed: AttemptState, uploads: RoundUploads) -> Report:
        deliveries, held = uploads.deliveries_to_judge(), self._service.job_store.job(self._job)
        peers, theirs, scores = self._peers(sealed) if deliveries else ((), {}, {})
        pipelines = tuple(sorted((*peers, *sealed.pipelines), key=lambda each: each.index))
        context = replace(uploads.context, attempt=structs.replace(sealed, pipelines=pipelines))
        with contextlib.closing(Judge(context, self._secret, self._executor)) as judge:
            self._judging = judge, uploads
            try:
                return judge.decide_late(
                    sealed, deliveries, theirs, scores, uploads, held.enrolments
                )
            finally:
                self._judging = None

    def _peers(
        self, work: AttemptState
    ) -> tuple[tuple[PipelineState, ...], Deliveries, dict[int, Score]]:
        """Pipelines that were eligible in the same attempt, their deliveries and their scores."""
        attempt = self._job.attempt(work.round, work.attempt)
        if attempt is None or attempt.outcome is None:
            return (), {}, {}
        repair, held = self._service.repair(self._id), self._service.job_store.job(self._job)
        data = repair.run(partial(held.vaults[REPORTS].get, attempt.outcome.report))
        report = decode(data, Report)
        peers = tuple(each for each in attempt.pipelines if each.index in report.eligible)
        context = repair.context(structs.replace(attempt, pipelines=peers))
        return peers, repair.run(partial(committed_deliveries, context, report)), report.scores

    def _publish(self, work: AttemptState, report: Report) -> None:
        node, pipeline = self._node, work.pipelines[0].index
        digest = self._service.job_store.job(self._job).vaults[REPORTS].put(encode(report))
        verdicts = {finding.address: finding.verdict for finding in report.findings}
        reasons = {finding.address: int(finding.reason) for finding in report.findings}
        self._published = report  # first, since a call that raises may still be mined
        said = self._id, pipeline, self._secret, digest, verdicts, reasons
        node.send(node.contracts.close_late, *said)
        for each in report.findings:
            level = logging.INFO if each.verdict.paid else logging.WARNING
            said_of = self._id, work.round, each.address, each.verdict
            why = each.audit.detail or each.reason.text
            _log.log(level, "Job %d: in its late round %d, %s is %s: %s.", *said_of, why)

    @property
    def _job(self) -> JobState:
        return self._node.job(self._id)
