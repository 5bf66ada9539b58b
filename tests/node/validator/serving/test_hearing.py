"""A panel member hears a service's appeals, fetching from the validator's own store."""

from types import SimpleNamespace

import pytest
from msgspec import structs

from benchmarks.byzantine.arena import STAMP, wallet_of
from tdml.core import digest_of, encode
from tdml.crypto.keys import Identity
from tdml.protocol.state import AppealState
from tdml.protocol.terms import Ruling, Verdict
from tdml.services.job_vaults import REPORTS, WORK
from tdml.services.messages import EncryptedKeys
from tdml.serving.evidence import WindowReport
from tdml.storage.folder import FolderStore
from tdml_node.runtime.seat_appeals import SeatAppeals
from tdml_node.validator import hearing
from tdml_node.validator.panel_access import panel_keys
from tdml_node.validator.serving.hearing import ServiceHearing
from tests.node.validator.serving.audited import AuditedService
from tests.serving.replicas import DOMAIN, OWNER, columns, failure, nudged, unknown_word

MEMBER = wallet_of("member")


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setattr(hearing, "_REFUSAL_SECONDS", 0)
    return AuditedService(tmp_path / "validator")


def appeal_by(appellant, subject, round=1):
    return AppealState(1, appellant, round, round, subject, 0, 0, STAMP, panel=(MEMBER.address,))


def hear(service, report, seat):
    appeal, held = appeal_by(seat, seat), service.held
    job = structs.replace(service.close(report, {seat: Verdict.FRAUD}), appeals=(appeal,))
    names = panel_keys(job, MEMBER.address, held.spec)
    assert WORK not in names
    assert ServiceHearing.opinion_from_chain(job, appeal, DOMAIN) is None

    def keys(_method, request, timeout):
        return EncryptedKeys(held.vaults.encrypt(request.recipient, job.terms.spec, names))

    def download(scope, digests, target, limit_bytes, _timeout):
        for digest in digests:
            source = held.vaults[scope.partition("/")[2]]
            target.ingest(digest, source.ciphertext(digest), limit_bytes)

    validator = SimpleNamespace(call=keys, download=download)
    node = SimpleNamespace(
        watch=SimpleNamespace(now=lambda: 0, notify=list),
        contracts=SimpleNamespace(domain=DOMAIN),
        identity=Identity(MEMBER),
        directory=SimpleNamespace(peer=lambda _: validator, blobs=lambda _: validator),
        settings=SimpleNamespace(memory_bytes=2**30),
    )
    store = FolderStore(service.store.path.parent / "member", synced=False)
    (heard := ServiceHearing(node, service.model.executor, job, appeal, store))._work()
    return heard._opinion


def accuse(service, claim, data, stage=0):
    """As a validator would that convicts on whatever it likes."""
    seat, reports = service.replicas[0].trainers[stage], service.held.vaults[REPORTS]
    reports.put(data)
    return hear(service, reports.put(encode(WindowReport({seat: claim} if claim else {}))), seat)


@pytest.mark.parametrize(("stage", "lie"), [(0, failure), (1, nudged)])
def test_a_true_conviction_is_upheld(service, stage, lie):
    service.submit(lies={stage: lie})
    service.audits.run_pending()
    report, _ = service.audits.report(service.job.current)
    opinion = hear(service, report, service.replicas[0].trainers[stage])
    assert (opinion.ruling, opinion.grounds) == (
        Ruling.UPHELD,
        "its answer to batch 7 does not replay",
    )


@pytest.mark.parametrize("batch", [columns(), unknown_word()], ids=["output", "failure"])
def test_a_conviction_for_a_true_answer_is_overturned(service, batch):
    sample, payload = (replica := service.replicas[0]).answer(batch)
    assert accuse(service, replica.claims(sample)[0], payload).ruling is Ruling.OVERTURNED


def test_a_conviction_without_the_seats_own_answer_and_its_input_is_restored(service):
    own, other = service.replicas
    sample, payload = own.answer(columns())
    claim = own.claims(sample)[0]
    altered = structs.replace(claim.signed.answer, output=digest_of(b"a lie"))
    threads = structs.replace(claim.numerics.profile, threads=2)
    evidence = {
        "no answer to show": None,
        "did not sign": structs.replace(
            claim, signed=structs.replace(claim.signed, answer=altered)
        ),
        "seat did not": other.claims(other.answer(columns(), lies={0: nudged})[0])[0],
        "another job": own.claims(own.answer(columns(), lies={0: nudged}, job=2)[0])[0],
        "other numerics": structs.replace(
            claim, numerics=structs.replace(claim.numerics, profile=threads)
        ),
        "did not show the evidence": own.claims(own.answer(columns(seed=1))[0])[0],
    }
    for grounds, shown in evidence.items():
        opinion = accuse(service, shown, payload)
        assert (opinion.ruling, grounds in opinion.grounds) == (Ruling.RESTORED, True), opinion
    unreadable = service.held.vaults[REPORTS].put(b"no report")
    assert hear(service, unreadable, own.trainers[0]).ruling is Ruling.RESTORED


def test_a_member_whose_probe_differs_cannot_tell(service):
    replica = service.replicas[0]
    replica.numerics[0] = structs.replace(replica.numerics[0], probe="0" * 64)
    sample, payload = replica.answer(columns(), lies={0: nudged})
    opinion = accuse(service, replica.claims(sample)[0], payload)
    assert (opinion.ruling, "probe differs" in opinion.grounds) == (Ruling.DISMISSED, True)


def ruling_from_chain(job, appeal):
    return ServiceHearing.opinion_from_chain(job, appeal, DOMAIN).ruling


def test_no_appeal_of_the_owners_can_be_won_against_an_honest_party(service):
    seats = [seat.address for seat in service.job.seats]
    job = service.close("0" * 64, dict.fromkeys(seats, Verdict.ACCEPTED))
    assert ruling_from_chain(job, appeal_by(OWNER.address, None)) is Ruling.UPHELD
    assert ruling_from_chain(job, appeal_by(OWNER.address, None, round=0)) is Ruling.DISMISSED
    assert {ruling_from_chain(job, appeal_by(OWNER.address, s)) for s in seats} == {
        Ruling.DISMISSED
    }


def test_the_owner_wins_if_the_validator_changes_the_model(service):
    job = service.close("0" * 64, {}, model=digest_of(b"another"))
    assert ruling_from_chain(job, appeal_by(OWNER.address, None)) is Ruling.OVERTURNED


@pytest.mark.parametrize(
    ("place", "verdict"), [(0, Verdict.FRAUD), (1, Verdict.ABSENT), (1, Verdict.UNVERIFIED)]
)
def test_a_seat_appeals_and_wins_any_verdict_that_no_answer_could_support(service, place, verdict):
    seat = service.job.seats[place].address
    job = service.close("0" * 64, {seat: verdict})
    job = structs.replace(job, terms=structs.replace(job.terms, panel=(MEMBER.address,)))
    node = SimpleNamespace(address=seat, contracts=SimpleNamespace(domain=DOMAIN))
    assert SeatAppeals(node).can_win(job, job.history[0], b"")
    assert ruling_from_chain(job, appeal_by(seat, seat)) is Ruling.OVERTURNED
