"""An attempt and its late work share a vault and a validator, and neither may harm the other."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec import structs

from benchmarks.byzantine.arena import STAMP
from tdml.core import encode
from tdml.judging.report import Finding, Report
from tdml.proof.trace import Leaf
from tdml.protocol.reasons import Reason
from tdml.protocol.state import Outcome
from tdml.services.job_vaults import REPORTS, JobVaults, work_name
from tdml.storage.folder import FolderStore
from tdml_node.validator.hearing import Hearing
from tdml_node.validator.uploads import RoundUploads
from tests.judging.arenas import arena, played
from tests.node.validator.test_deadlines import HIRING

LATE, IN_TIME = 0, 1


class SplitAttempt:
    """One pipeline was in time and one late. The `liar` lists the other's blobs as checkpoints."""

    def __init__(self, folder, liar):
        self.attempt = attempt = played(arena(pipelines=2))
        self.vaults = JobVaults.create(FolderStore(folder), 2)
        self.vault = self.vaults[work_name(attempt.context.attempt)]
        for delivery in attempt.deliveries.values():
            for digest in delivery.update.digests:
                self.vault.put(attempt.context.stores.artifacts.get(digest))
        honest = self._delivery(1 - liar)
        self.evidence = [*honest.update.digests, self.vault.put(encode(honest))]
        self.checkpoint = self.vault.put(b"a checkpoint")
        first, *_, last = (own := self._delivery(liar)).leaves
        leaves = first, *map(Leaf, [*self.evidence, self.checkpoint]), last
        seat, lie = attempt.seat(liar), structs.replace(own, leaves=leaves)
        attempt.deliveries[seat.address] = lie
        signed = attempt.context.attempt.commitments | {seat.address: attempt.sign(seat, lie)}
        state = structs.replace(attempt.context.attempt, commitments=signed, sealed=STAMP)
        self.works = [
            structs.replace(
                state, pipelines=state.pipelines[:1], late_event=1, judge_deadline=9000
            ),
            structs.replace(state, pipelines=state.pipelines[1:], late_pipelines=(LATE,)),
        ]
        self.job = structs.replace(HIRING, current=self.works[1], open_late=(self.works[0],))
        self.now = 0
        watch = SimpleNamespace(notify=list, now=lambda: self.now)
        node = SimpleNamespace(job=lambda _: self.job, watch=watch)
        repair = SimpleNamespace(open_remedies={}, run=lambda call: call(), scrub=list)
        context, pruning = (
            replace(attempt.context, stores=self.vaults.stores(state)),
            threading.Lock(),
        )
        self.uploads = [
            RoundUploads(node, replace(context, attempt=work), self.vaults, repair, pruning)
            for work in self.works
        ]
        for pipeline, uploads in enumerate(self.uploads):
            uploads.add(attempt.seat(pipeline), self._delivery(pipeline))

    def close(self, pipeline):
        work, address = self.works[pipeline], self.attempt.seat(pipeline).address
        trace = self.vault.put(encode(self._delivery(pipeline)))
        findings = (Finding(address, Reason.PIPELINE_SPOILT, delivery=trace),)
        report = structs.replace(
            Report(work.start_model, None, 0, {}, (), (), ()), findings=findings
        )
        digest = self.vaults[REPORTS].put(encode(report))
        outcome = Outcome(b"", report.model, digest, False, None, {}, {}, STAMP)
        over = (structs.replace(work, outcome=outcome, over_event=3 - pipeline),)
        if work.late:
            self.job = structs.replace(self.job, open_late=(), late_history=over)
        else:
            self.job = structs.replace(self.job, current=None, history=over)
        self.uploads[pipeline].prune(report)
        return digest

    def _delivery(self, pipeline):
        return self.attempt.deliveries[self.attempt.seat(pipeline).address]


@pytest.mark.parametrize("liar", [LATE, IN_TIME])
def test_no_trace_makes_the_validator_delete_the_evidence_of_another_close(tmp_path, liar):
    split = SplitAttempt(tmp_path, liar)
    for pipeline in (IN_TIME, LATE):
        split.close(pipeline)
        assert all(digest in split.vault for digest in split.evidence)
    assert split.checkpoint not in split.vault


def test_a_hidden_state_is_rebuilt_by_the_deadline_of_the_late_work_and_not_of_the_job(tmp_path):
    split = SplitAttempt(tmp_path, LATE)
    split.close(IN_TIME)
    terms, uploads = split.job.terms, split.uploads[LATE]
    last = 9000 - 2 * terms.round_timeout - terms.challenge_timeout
    split.now, split.job = last - 1, structs.replace(split.job, deadline=last)
    assert uploads.has_time()
    split.now, split.job = last, structs.replace(split.job, deadline=10**6)
    assert not uploads.has_time()


def test_a_panel_that_is_handed_the_model_keeps_the_reports_on_late_work_too(tmp_path):
    split, fetched = SplitAttempt(tmp_path, LATE), []
    reports = [split.close(IN_TIME), split.close(LATE)]
    hearing = Hearing.__new__(Hearing)
    hearing._job, hearing._author = split.job, split.job.validator
    hearing._appeal, hearing._fetch = SimpleNamespace(evidence=b""), lambda read: read()
    hearing._remote = SimpleNamespace(
        fetch_model=lambda *_: None, report=fetched.append, vaults=None, blob_limit_bytes=0
    )
    hearing._fetch_model(split.attempt.context.spec)
    assert fetched == reports
