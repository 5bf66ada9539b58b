import pytest
from eth_keys.constants import SECPK1_N
from msgspec.structs import replace

from tdml.core import digest_of
from tdml.protocol.commitment import SERVER_STAGE, hash_secret
from tdml.protocol.state import JobStatus
from tests.contracts.world import (
    ADDRESS,
    CLOSED,
    JOB,
    OPENED,
    PANEL,
    SEALED,
    SECRET,
    STAFFED,
    WAGE,
    addresses,
    by_address,
    refused,
)

HASH = hash_secret(SECRET)


def test_a_round_takes_only_fully_staffed_pipelines(world):
    world.go_to(*STAFFED)
    with refused("NotValidator"):
        world.s0.open_round(JOB, HASH, [0])
    for pipelines in ([], [0, 2]):
        with refused("BadPipelines"):
            world.validator.open_round(JOB, HASH, pipelines)
    world.validator.dismiss(JOB, addresses("t1"), "")
    with refused("NotStaffed"):
        world.validator.open_round(JOB, HASH, [0, 1])
    world.validator.open_round(JOB, HASH, [1])
    with refused("WrongStatus"):
        world.validator.open_round(JOB, HASH, [1])
    with refused("NoSuchSeat"):
        world.s0.commit(JOB, [world.signed("t2", pipeline=0, signer="t0")])
    world.s0.staff(JOB, 0, addresses("t0", "spare"), [5000, 5000])
    assert [seat.address for seat in world.job.current.seats] == list(addresses("s1", "t2"))


def test_the_last_delivery_seals_the_round(world):
    attempt = world.go_to(*SEALED).job.current
    assert world.job.status is JobStatus.JUDGING
    assert attempt.judge_deadline == attempt.sealed.timestamp + world.job.terms.judge_timeout
    assert attempt.delivered == set(addresses("s0", "s1"))
    assert attempt.commitments == by_address(**{n: world.signed(n) for n in ("t0", "t1", "t2")})
    for address, signed in attempt.commitments.items():
        assert signed.recover(world.reader.domain) == address


def test_a_server_delivers_only_by_its_own_call_with_all_its_trainers_in(world):
    world.go_to(*OPENED)
    world.s0.commit(JOB, [world.signed("t0"), world.signed("t0"), world.signed("t2")])
    world.t1.commit(JOB, [world.signed("t1")])
    assert (world.job.current.delivered, world.job.current.sealed) == (frozenset(), None)
    world.s0.commit(JOB, [world.signed("t0")])
    world.s0.commit(JOB, [world.signed("t0")])
    assert (world.job.current.delivered, world.job.current.sealed) == ({ADDRESS["s0"]}, None)
    world.seal()
    world.s1.commit(JOB, [world.signed("t2")])
    world.close()
    assert set(world.job.attempts[0].wages) == set(addresses("s0", "t0", "t1", "t2"))


def test_with_servers_commit_a_server_signs_like_a_trainer(world):
    world.go_to(*OPENED, servers_commit=True)
    world.s1.commit(JOB, [world.signed("t2")])
    assert not world.job.current.has_committed(ADDRESS["s1"])
    world.stranger.commit(JOB, [world.signed(name) for name in WAGE])
    assert world.job.status is JobStatus.JUDGING
    world.close(s1="unverified")
    assert set(world.job.attempts[0].wages) == set(addresses("s0", "t0", "t1", "t2"))


def test_after_the_deadline_anyone_seals_and_nobody_joins(world):
    world.go_to(*OPENED)
    world.chain.now = world.job.current.commit_deadline
    with refused("TooEarly"):
        world.stranger.seal_round(JOB)
    world.chain.now += 1
    with refused("TooEarly"):
        world.stranger.wind_up(JOB)
    world.stranger.seal_round(JOB)
    with refused("WrongStatus"):
        world.stranger.seal_round(JOB)
    with refused("AlreadySealed"):
        world.t0.commit(JOB, [world.signed("t0")])


def test_a_signature_is_good_for_one_seat_chain_contract_job_and_model(world):
    world.go_to(*OPENED)
    domain = world.reader.domain
    for changes in (
        {"signer": "t1"},
        {"stage": 1},
        {"pipeline": 1},
        {"job": 2},
        {"model": digest_of(b"another model")},
        {"domain": replace(domain, chain_id=1)},
        {"domain": replace(domain, contract=world.reader.registry)},
    ):
        with refused("BadSignature"):
            world.s0.commit(JOB, [world.signed("t0", **changes)])
    for changes in ({"stage": 2}, {"stage": SERVER_STAGE, "signer": "s0"}, {"pipeline": 200}):
        with refused("NoSuchSeat"):
            world.s0.commit(JOB, [world.signed("t0", **changes)])


def test_an_earlier_attempts_signature_cannot_be_replayed(world):
    old = world.go_to(*SEALED).signed("t0")
    world.close(advance=False)
    with refused("WrongStatus"):
        world.s0.commit(JOB, [old])
    world.open()
    with refused("WrongAttempt"):
        world.s0.commit(JOB, [old])
    with refused("BadSignature"):
        world.s0.commit(JOB, [replace(old, commitment=replace(old.commitment, attempt=2))])


def test_python_and_solidity_both_refuse_a_mirrored_signature(world):
    signed = world.go_to(*OPENED).signed("t0")
    r, s, v = signed.signature[:32], int.from_bytes(signed.signature[32:64]), signed.signature[64]
    mirrored = replace(signed, signature=r + (SECPK1_N - s).to_bytes(32) + bytes([55 - v]))
    assert mirrored.recover(world.reader.domain) is None
    with refused("BadSignature"):
        world.s0.commit(JOB, [mirrored])


def test_two_commitments_force_fraud_even_after_sealing(world):
    world.go_to(*SEALED, panel=addresses(*PANEL))
    world.stranger.commit(JOB, [world.signed("t1", b"second"), world.signed("t1", b"third")])
    assert world.job.current.commitments[ADDRESS["t1"]] == world.signed("t1")
    assert world.job.current.equivocated == by_address(t1=world.signed("t1", b"second"))
    with refused("VerdictNotAllowed"):
        world.close()
    world.close(t1="fraud")
    with refused("NotAppealable"):
        world.t1.appeal(JOB, 1, 1, ADDRESS["t1"])


@pytest.mark.parametrize("panel", [(), addresses(*PANEL)], ids=["no panel", "panel"])
def test_a_round_costs_at_most_100_000_gas_a_seat(world, panel):
    world.go_to(*CLOSED, panel=panel, rounds=3)
    receipts = [world.open(), *world.commit(), world.close()]
    assert sum(receipt.gas_used for receipt in receipts) <= 100_000 * len(WAGE)
