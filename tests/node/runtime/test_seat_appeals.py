"""A stock seat files the appeals that it can win, and leaves a job that will not pay."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec import structs

from benchmarks.byzantine.arena import DOMAIN, STAMP, wallet_of
from tdml.chain.v2.calls import Contracts as ContractsV2
from tdml.protocol.acknowledgement import Acknowledgement
from tdml.protocol.commitment import Commitment
from tdml.protocol.metadata import Notice
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, Challenge, Outcome, PipelineState
from tdml.storage.folder import FolderStore
from tdml_node.runtime.resignations import Resignations
from tdml_node.runtime.seat_appeals import SeatAppeals, keep_acknowledgement
from tests.scheduling.postings import job_for, terms_for

SEAT, DIGEST = wallet_of("seat"), "00" * 32
PIPELINE = PipelineState(0, wallet_of("server").address, trainers=(SEAT.address,))
ANSWERED, MISSED = Challenge((), 0, STAMP, DIGEST), Challenge((), 0, STAMP)


def judged(reason, round=1, challenge=None):
    signed = Commitment(1, round, 1, 0, 0, DIGEST, DIGEST, DIGEST).sign(DOMAIN, SEAT)
    said = {SEAT.address: reason.verdict}, {SEAT.address: reason}
    return AttemptState(
        *(round, 1, (PIPELINE,), DIGEST, DIGEST, 0, 0, structs.replace(STAMP, block=round)),
        commitments={SEAT.address: signed},
        challenges={SEAT.address: challenge} if challenge else {},
        outcome=Outcome(b"", DIGEST, DIGEST, True, None, *said, STAMP),
    )


def calls_made(folder, attempts, *, acknowledged=False, version=2, free_stake=10**18, **notice):
    """The contract calls of a seat that has seen those attempts close."""
    usual = {"name": "", "stages": 1, "memory_bytes": 0, "replay": "exact", "audit_rate": 0.1}
    usual |= {"aggregator": "top-k", "top_k": 1, "outer_momentum": 0}
    terms = terms_for(panel=(wallet_of("member").address,))
    more = {"terms": terms, "history": tuple(attempts), "contracts_version": version}
    job, calls = job_for(Notice(**usual | notice), [PIPELINE], (), **more), []
    own = SimpleNamespace(free_stake=free_stake)
    node = SimpleNamespace(
        address=SEAT.address,
        store=FolderStore(folder),
        contracts=Mock(ContractsV2, domain=DOMAIN, appeal="appeal", resign="resign"),
        job=lambda _: job,
        watch=SimpleNamespace(now=lambda: 0, ledger=SimpleNamespace(nodes={SEAT.address: own})),
        send=lambda call, *_: calls.append(call),
    )
    for attempt in attempts if acknowledged else ():
        signed = Acknowledgement.sign(DOMAIN, 1, attempt, SEAT.address, wallet_of("validator"))
        keep_acknowledgement(node, SimpleNamespace(call=lambda *_, s=signed: s), 1, attempt)
    appeals = SeatAppeals(node)
    resignations = Resignations(node, None, appeals)
    while not calls and (due := list(appeals.duties(job)) or list(resignations.duties(job))):
        due[0][1]()
    return calls


@pytest.mark.parametrize(
    ("attempt", "options", "appeals"),
    [
        (judged(Reason.REPLAY_MISMATCH), {}, True),
        (judged(Reason.MISSED_CHALLENGE, challenge=MISSED), {}, False),
        (judged(Reason.NOT_SELECTED), {}, False),
        (judged(Reason.NOT_DELIVERED), {}, False),
        (judged(Reason.NOT_DELIVERED), {"acknowledged": True}, True),
        (judged(Reason.NOT_DELIVERED), {"version": 1}, True),
        (judged(Reason.NOT_OPENED, challenge=ANSWERED), {"acknowledged": True}, False),
        (judged(Reason.NO_EXACT_REPLAY), {}, True),
        (judged(Reason.NO_EXACT_REPLAY), {"free_stake": 0}, False),
        (judged(Reason.REPLAY_MISMATCH), {"free_stake": 0}, True),
        (judged(Reason.NO_EXACT_REPLAY), {"replay": "screen"}, False),
        (judged(Reason.NO_EXACT_REPLAY), {"dataset": "scans"}, False),
        (judged(Reason.NO_EXACT_REPLAY), {"dataset": "scans", "version": 1}, True),
    ],
)
def test_a_seat_files_only_the_appeals_that_it_can_win(tmp_path, attempt, options, appeals):
    assert calls_made(tmp_path, [attempt], **options) == ["appeal"] * appeals


@pytest.mark.parametrize(("lost", "paid", "resigns"), [(2, 0, False), (3, 9, True), (3, 10, False)])
def test_a_seat_resigns_from_a_validator_that_takes_its_work_unpaid(tmp_path, lost, paid, resigns):
    reasons = [Reason.NOT_DELIVERED] * lost + [Reason.AGGREGATED] * paid
    attempts = [judged(reason, number) for number, reason in enumerate(reasons, 1)]
    assert calls_made(tmp_path, attempts) == ["resign"] * resigns
