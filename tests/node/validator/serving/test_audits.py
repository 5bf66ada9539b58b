import pytest
from msgspec import structs

from tdml.core import FormatError, StorageError, decode
from tdml.proof.executor import InlineExecutor, OutOfMemoryError, WorkerDiedError
from tdml.protocol.reasons import Reason
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.services.job_vaults import REPORTS
from tdml.services.serving import Conviction
from tdml.serving.evidence import WindowReport
from tdml.storage.folder import FolderStore
from tdml_node.validator.serving import audits, sample_queue
from tests.node.validator.serving.audited import AuditedService
from tests.serving.replicas import Pipeline, columns, failure, nudged, packed, unknown_word


@pytest.fixture
def service(tmp_path):
    return AuditedService(tmp_path)


def reported(service):
    digest, reasons = service.audits.report(service.job.current)
    return decode(service.held.vaults[REPORTS].get(digest), WindowReport), reasons


def test_honest_samples_convict_nobody_and_leave_no_rows_behind(service):
    service.submit()
    service.submit(number=8)  # the same rows again
    service.submit(unknown_word(), replica=1)
    assert service.audits.pending([service.replicas[1].trainers[0]])
    assert not service.audits.pending([service.replicas[1].trainers[1]])
    service.audits.run_pending()
    report, reasons = reported(service)
    assert (report, service.audits.pending()) == (WindowReport(replayed=3), False)
    assert reasons == {seat.address: Reason.SERVED for seat in service.job.seats}
    assert all("queue" in each.name for each in (service.held.store.path / "samples").iterdir())


@pytest.mark.parametrize("lie", [nudged, failure])
@pytest.mark.parametrize("stage", [0, 1])
def test_only_the_stage_that_lied_is_convicted(service, stage, lie):
    service.submit(lies={stage: lie})
    service.audits.run_pending()
    liar = service.replicas[0].trainers[stage]
    assert service.audits.convictions == (Conviction(liar, 7),)
    due = {
        s.address: (Reason.PIPELINE_SPOILT, Reason.SERVED)[s.pipeline] for s in service.job.seats
    }
    assert reported(service)[1] == due | {liar: Reason.WRONG_ANSWER}


def test_pending_samples_and_convictions_survive_a_restart(service):
    service.submit(lies={1: nudged})
    service.restart()
    assert service.audits.pending()
    service.audits.run_pending()
    before = service.audits.report(service.job.current)
    service.restart()
    assert (len(service.audits.convictions), service.audits.pending()) == (1, False)
    assert service.audits.report(service.job.current) == before


def test_enrolling_again_does_not_put_earlier_answers_beyond_audit(service):
    replica = service.replicas[0]
    sample, payload = replica.answer(columns(), lies={0: nudged})
    for threads in (2, 3):
        profile = structs.replace(replica.numerics[0].profile, threads=threads)
        replica.numerics[0] = structs.replace(replica.numerics[0], profile=profile)
        service.enrol(replica, 0)
    service.restart()
    service.audits.submit(sample, [payload])
    service.audits.run_pending()
    assert service.audits.convictions == (Conviction(replica.trainers[0], 7),)


def test_an_owner_cannot_frame_a_replica_with_answers_that_it_did_sign(service):
    replica, submit = service.replicas[0], service.audits.submit
    sample, payload = replica.answer(columns())
    other, other_payload = replica.answer(columns(seed=1))
    renumbered = replica.answer(columns(), number=8)[0].request
    first, last = sample.answers
    altered = structs.replace(last, answer=structs.replace(last.answer, output=None))
    forgeries = {
        "not the columns": (sample, other_payload),
        "stage 0 answered another": (structs.replace(other, answers=sample.answers), other_payload),
        "0 answered another request": (structs.replace(sample, request=renumbered), payload),
        "stage 1 answered": (structs.replace(sample, answers=(first, other.answers[1])), payload),
        "0 answered another": (structs.replace(sample, answers=(last, first)), payload),
        "never enrolled": (structs.replace(sample, answers=(first, altered)), payload),
        "from another job": replica.answer(columns(), job=2),
        "one answer for each": (structs.replace(sample, answers=()), payload),
        "signer never": Pipeline(service.model, "stranger").answer(columns()),
    }
    for complaint, (forged, data) in forgeries.items():
        with pytest.raises(RefusedError, match=complaint):
            submit(forged, [data])
    with pytest.raises(FormatError, match="over its limit"):
        submit(sample, [packed(columns(4))])
    assert not service.audits.pending()


def test_a_sample_of_a_replica_that_has_left_is_refused(service):
    service.job = structs.replace(service.job, pipelines=service.job.pipelines[1:])
    with pytest.raises(RefusedError, match="has left"):
        service.submit()


def test_the_queue_is_bounded_and_a_repeat_takes_no_room(service, monkeypatch):
    monkeypatch.setattr(sample_queue, "MAX_SAMPLES", 2)
    for number in (1, 2, 2):
        service.submit(number=number)
    with pytest.raises(NotYetError):
        service.submit(number=3)
    service.audits.run_pending()
    service.submit(number=3)
    assert reported(service)[0].replayed == 2


def test_each_replica_has_a_quota_of_rows_in_each_window(service, monkeypatch):
    monkeypatch.setattr(audits, "SPARE_BATCHES", 0)  # which leaves twice a tenth of 60 rows
    for number in range(3):
        service.submit(columns(4), number=number)
    with pytest.raises(RefusedError, match="At most 12 rows"):
        service.submit(columns(1))
    service.submit(replica=1)
    service.job = structs.replace(service.job, rounds_done=1)
    service.submit(columns(1))


@pytest.mark.parametrize("fault", [WorkerDiedError, OutOfMemoryError])
def test_a_fault_of_the_validators_worker_convicts_nobody(service, fault):
    class Failing(InlineExecutor):
        def run(self, *arguments, profile=None):
            raise fault("It failed.")

    service.restart(Failing())
    service.submit()
    service.audits.run_pending()
    assert (reported(service)[0], service.audits.convictions) == (WindowReport(dropped=1), ())


def test_a_full_disk_delays_a_conviction_and_does_not_lose_it(service, monkeypatch):
    def full(*_):
        raise StorageError("No space is left.")

    service.submit(lies={0: nudged})
    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "write", full)
        with pytest.raises(StorageError):
            service.audits.run_pending()
    assert (service.audits.convictions, service.audits.pending()) == ((), True)
    service.audits.run_pending()
    assert len(service.audits.convictions) == 1


def test_no_verdict_of_fraud_is_given_without_the_evidence(service):
    service.submit(lies={1: nudged})
    service.audits.run_pending()
    (claim,) = reported(service)[0].wrong_answers.values()
    service.held.vaults[REPORTS].delete(claim.signed.answer.input)
    assert set(reported(service)[1].values()) == {Reason.SERVED}
