"""An attempt and its late work share a vault and a validator, and neither may harm the other."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec import structs

from benchmarks.byzantine.arena import STAMP
from tdml.core import decode, digest_of, encode
from tdml.core.blobs import MemoryBlobs
from tdml.judging.attempt_audit import AttemptAudit
from tdml.judging.carried_state import CarriedState
from tdml.judging.report import Audit, Finding, Report
from tdml.judging.review import Review
from tdml.judging.sources import ClosedRound
from tdml.proof.trace import Leaf
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AppealState, Challenge, Outcome
from tdml.protocol.terms import Ruling, Verdict
from tdml.services.job_vaults import REPORTS, JobVaults, work_name
from tdml.storage.folder import FolderStore
from tdml_node.validator.hearing import Hearing
from tdml_node.validator.late_work import LateWorkJudge
from tdml_node.validator.uploads import Pruning, RoundUploads
from tests.judging.arenas import after, arena, played
from tests.judging.test_late_work import PaidLateCheat, late_work
from tests.node.validator.test_deadlines import HIRING
from tests.node.validator.test_liabilities import coordinator_of, with_drawn_panel

LATE, IN_TIME = 0, 1


class SplitAttempt:
    """One pipeline was in time and one late. The `liar` lists the other's blobs as checkpoints."""

    def __init__(self, folder, liar, also_listed=()):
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
        leaves = first, *map(Leaf, [*self.evidence, *also_listed, self.checkpoint]), last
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
        context, pruning = replace(attempt.context, stores=self.vaults.stores(state)), Pruning()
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


def test_only_what_is_nothing_but_a_checkpoint_goes_without_a_second_copy(tmp_path):
    same = played(arena(pipelines=2))
    update = same.deliveries[same.seat(IN_TIME).address].update.digests[0]
    split = SplitAttempt(tmp_path, IN_TIME, also_listed=[update])
    uploads, address = split.uploads[IN_TIME], split.attempt.seat(IN_TIME).address
    assert update in split.attempt.deliveries[address].update.digests
    uploads.vault.copies = FolderStore(tmp_path / "copies")
    assert uploads.vault_for(address, [split.checkpoint]).copies is None
    assert uploads.vault_for(address, [update]).copies
    assert uploads.vault_for(address, [split.checkpoint, digest_of(b"a state")]).copies


def test_no_trace_makes_it_delete_an_old_state_that_a_conviction_is_about_to_cite(tmp_path):
    old = after(first := played(arena(pipelines=2)))
    then, seat = old.context, old.seat(LATE)
    held = first.deliveries[seat.address].update
    blobs = encode(held), first.trainers.held[seat.address].get(held.carried)
    split = SplitAttempt(tmp_path, IN_TIME, also_listed=map(digest_of, blobs))
    uploads, stored = split.uploads[LATE], tuple(map(split.vault.put, blobs))
    closed = ClosedRound(replace(then, stores=uploads.context.stores), {}, None)
    state = CarriedState(uploads.context, uploads, None)
    conviction = state.conviction(closed, seat, Audit(Reason.REPLAY_MISMATCH))
    split.close(IN_TIME)
    assert conviction.carried == stored and all(digest in split.vault for digest in stored)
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
    raised = structs.replace(split.works[LATE], judge_deadline=9001)
    split.job = structs.replace(split.job, open_late=(raised,))
    assert uploads.has_time()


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


def test_a_panel_on_an_aggregate_fetches_the_rows_and_evidence_of_a_late_convict(monkeypatch):
    case, shards = PaidLateCheat(promised_audit_rate=1), []
    appeal = AppealState(2, case.job.client, 1, 1, None, 0, 0, STAMP)
    won = {"subject": case.cheat.address, "ruling": Ruling.OVERTURNED, "resolved": STAMP}
    hearing = Hearing.__new__(Hearing)
    hearing._job = structs.replace(case.job, appeals=(structs.replace(appeal, **won),))
    hearing._appeal, hearing._attempt = appeal, case.job.history[0]
    hearing._executor, hearing._fetch = case.executor, lambda read: read()
    hearing._node = SimpleNamespace(settings=SimpleNamespace(memory_bytes=0))
    hearing._remote = SimpleNamespace(fetch_shard=shards.append)
    hearing._read_spec = lambda: encode(case.late[0].spec)
    hearing._read_round = lambda work, _: case.late if work.late else case.in_time
    monkeypatch.setattr("tdml_node.validator.hearing.validate_spec", lambda *_: None)
    assert (hearing._weigh().ruling, shards) == (Ruling.OVERTURNED, [case.cheat.pipeline])


def test_every_eligible_pipeline_of_its_attempt_is_a_peer_of_late_work():
    attempt = played(arena(pipelines=9, audit_rate=0), absent=[0])
    report = attempt.judge()
    context = attempt.close(report).context
    job = structs.replace(HIRING, history=(context.attempt,))
    held = SimpleNamespace(vaults={REPORTS: {context.attempt.outcome.report: encode(report)}})
    repair = SimpleNamespace(run=lambda call: call(), context=lambda a: replace(context, attempt=a))
    service = SimpleNamespace(
        node=SimpleNamespace(job=lambda _: job),
        repair=lambda _: repair,
        job_store=SimpleNamespace(job=lambda _: held),
    )
    peers, deliveries, scores = LateWorkJudge(service, job.id, None, b"")._peers(context.attempt)
    assert len(peers) > 4 and tuple(each.index for each in peers) == report.eligible
    assert (deliveries.keys(), scores) == ({each.trainers[0] for each in peers}, report.scores)


class SlowAudit:
    """A validator whose audit of late work waits for `go_on`."""

    def __init__(self, monkeypatch, **notice):
        self.attempt = attempt = played(arena(pipelines=1))
        self.work = structs.replace(late_work(attempt), judge_deadline=500)
        self.job = structs.replace(with_drawn_panel(HIRING, **notice), open_late=(self.work,))
        self.began, self.go_on = threading.Event(), threading.Event()
        self.closes, self.pruned, self.reports = [], [], MemoryBlobs()
        self.coordinator, _ = coordinator_of(self.job, 0)
        self.coordinator.executor = attempt.arena.executor
        node, service, uploads = self.coordinator.node, self.coordinator.service, attempt.trainers
        node.job, node.watch.catch_up = lambda _: self.job, list
        node.contracts.close_late, node.send = None, self._close
        service.job_store.job(self.job).vaults[REPORTS] = self.reports
        service.uploads = lambda *_: uploads
        service.reports = lambda _: SimpleNamespace(excuse=lambda *_: None)
        uploads.context, uploads.stalled, uploads.prune = attempt.context, {}, self.pruned.append
        uploads.deliveries = uploads.deliveries_to_judge = attempt.deliveries.copy
        uploads.current = lambda: self.job.still_open(self.work)
        audit = AttemptAudit._audit

        def slow(*arguments):
            self.began.set()
            self.go_on.wait()
            return audit(*arguments)

        monkeypatch.setattr(AttemptAudit, "_audit", slow)

    def closes_at(self, *times):
        """How many closes there have been after each of those times. Then the audit ends."""
        with ThreadPoolExecutor() as threads:
            judging, counts = threads.submit(self.coordinator.close_late, self.work), []
            try:
                assert self.began.wait(60)
                for self.coordinator.node.watch.time in times:
                    duties = dict(self.coordinator.duties(self.job))
                    duties.get("close the late work of pipeline 0 unfinished", list)()
                    counts.append(len(self.closes))
            finally:
                self.go_on.set()
                judging.result()
        return counts

    def _close(self, call, job, pipeline, secret, digest, verdicts, reasons):
        self.closes.append(decode(self.reports.get(digest), Report))
        self.job = structs.replace(self.job, open_late=())


def test_late_work_whose_audit_outlasts_its_time_is_unverified_and_the_job_goes_on(monkeypatch):
    slow = SlowAudit(monkeypatch)
    assert slow.closes_at(400, 496) == [0, 1]
    (report,) = slow.closes
    assert [each.reason for each in report.findings] == [Reason.LATE, Reason.AUDIT_UNFINISHED]
    assert slow.pruned == [report] and slow.coordinator._ending.fault is None
    slow.attempt.amend(late_event=1)
    review = Review(slow.attempt.close(report).context, report, slow.coordinator.executor)
    assert review.score_flaw() is None
    assert review.replay(slow.attempt.seat(0)).failure is None


def test_late_work_is_not_closed_unfinished_where_no_appeal_could_win(monkeypatch):
    slow = SlowAudit(monkeypatch, replay="screen")
    assert slow.closes_at(496) == [0]
    assert [each.findings[-1].verdict for each in slow.closes] == [Verdict.LATE]


def test_a_late_seat_that_can_still_answer_is_not_closed_as_silent(monkeypatch):
    slow = SlowAudit(monkeypatch)
    challenges = {slow.attempt.seat(0).address: Challenge((), 497, STAMP)}
    work = structs.replace(slow.work, challenges=challenges)
    slow.job = structs.replace(slow.job, open_late=(work,))
    assert slow.closes_at(496, 497, 498) == [0, 0, 1]
    assert slow.closes[0].findings[-1].reason is Reason.MISSED_CHALLENGE
