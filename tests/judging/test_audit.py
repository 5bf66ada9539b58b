"""Signed work that no honest trainer could have produced, and the draw that exposes the rest."""

from collections import Counter

import pytest
import torch
from msgspec import structs

from benchmarks.byzantine.arena import Attempt, Work
from tdml.core import digest_of, digest_record
from tdml.core.tensors import pack, unpack
from tdml.judging.audit import Auditor
from tdml.proof.sampling import audit_count, draw_seed, draw_segments
from tdml.proof.trace import Envelope, Leaf
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Verdict
from tests.judging.arenas import arena, played, reasons, three_stages

SOUND = [Reason.AGGREGATED] * 3
ELSE = digest_of(b"something else")
SEAT = "0x" + "ab" * 20

TRACES = {
    "no leaves": lambda leaves: (),
    "a leaf short": lambda leaves: (leaves[0], *leaves[2:]),
    "a leaf over": lambda leaves: (*leaves, leaves[-1]),
    "another start": lambda leaves: (Leaf(ELSE), *leaves[1:]),
    "another end": lambda leaves: (*leaves[:-1], Leaf(ELSE)),
}
BLOBS = {
    "not tensors": lambda tensors: b"not tensors",
    "no tensors": lambda tensors: pack({}),
    "a tensor over": lambda tensors: pack(tensors | {"extra": torch.zeros(1)}),
    "other shapes": lambda tensors: pack({name: v[None] for name, v in tensors.items()}),
    "other dtypes": lambda tensors: pack({name: v.double() for name, v in tensors.items()}),
    "infinite": lambda tensors: pack({name: v + torch.inf for name, v in tensors.items()}),
}


def tampered(where, change, stage=0):
    """An honest round, but that one seat of pipeline 0 signs `change(delivery, blobs)`."""
    attempt = played(where, absent=[0])
    work = attempt.train(0)
    deliveries = list(work.deliveries)
    deliveries[stage] = change(deliveries[stage], work.blobs)
    attempt.hand_in(0, Work(deliveries, work.blobs))
    return attempt


def ending_in(delivery, parts):
    update = structs.replace(delivery.update, parts=parts)
    leaves = (*delivery.leaves[:-1], Leaf(digest_record(update)))
    return structs.replace(delivery, leaves=leaves, update=update)


def with_leaf(delivery, index, **changes):
    leaves = list(delivery.leaves)
    leaves[index] = structs.replace(leaves[index], **changes)
    return structs.replace(delivery, leaves=tuple(leaves))


@pytest.mark.parametrize("flaw", TRACES)
def test_a_malformed_trace_is_fraud_without_a_replay(flaw):
    def change(delivery, blobs):
        return structs.replace(delivery, leaves=TRACES[flaw](delivery.leaves))

    assert reasons(tampered(arena(audit_rate=0), change)) == [Reason.MALFORMED_TRACE, *SOUND]


@pytest.mark.parametrize("flaw", [*BLOBS, "no parts", "another part"])
def test_a_malformed_update_is_fraud_whatever_the_draw(flaw):
    def change(delivery, blobs):
        [(number, digest)] = delivery.update.parts.items()
        if flaw in BLOBS:
            return ending_in(delivery, {number: blobs.put(BLOBS[flaw](unpack(blobs.get(digest))))})
        return ending_in(delivery, {} if flaw == "no parts" else {number + 7: digest})

    assert reasons(tampered(arena(audit_rate=0), change)) == [Reason.REPLAY_MISMATCH, *SOUND]


@pytest.mark.parametrize("flaw", BLOBS)
def test_a_malformed_checkpoint_is_fraud_once_it_is_opened(flaw):
    def change(delivery, blobs):
        tensors = unpack(blobs.get(delivery.leaves[2].state))
        return with_leaf(delivery, 2, state=blobs.put(BLOBS[flaw](tensors)))

    attempt = tampered(arena(), change)
    auditor = Auditor(attempt.context, attempt.deliveries, attempt.arena.executor, attempt.trainers)
    assert auditor.audit(attempt.seat(0), [1]).failure is Reason.REPLAY_MISMATCH
    if flaw != "a tensor over":  # which a restore passes over, so that the segment is sound
        assert auditor.audit(attempt.seat(0), [2]).failure is Reason.REPLAY_MISMATCH


def test_an_update_that_binds_no_state_is_a_malformed_trace():
    def change(delivery, blobs):
        bare = structs.replace(delivery, update=structs.replace(delivery.update, carried=None))
        return ending_in(bare, delivery.update.parts)

    assert reasons(tampered(arena(audit_rate=0), change)) == [Reason.MALFORMED_TRACE, *SOUND]


def test_a_claim_to_outweigh_the_others_is_replayed_whatever_the_draw():
    def change(delivery, blobs):
        heavy = structs.replace(delivery.update, count=2 * delivery.update.count)
        return ending_in(structs.replace(delivery, update=heavy), heavy.parts)

    assert reasons(tampered(arena(audit_rate=0), change)) == [Reason.REPLAY_MISMATCH, *SOUND]


def test_messages_out_of_order_are_a_malformed_trace():
    def change(delivery, blobs):
        return with_leaf(delivery, 1, received=delivery.leaves[2].received)

    found = reasons(tampered(three_stages(audit_rate=0), change, stage=2))
    assert found == [Reason.PIPELINE_SPOILT, Reason.PIPELINE_SPOILT, Reason.MALFORMED_TRACE]


def test_an_input_that_nobody_signed_convicts_its_receiver():
    def change(delivery, blobs):
        [envelope] = delivery.leaves[1].received
        invented = Envelope(structs.replace(envelope.message, payload=ELSE), envelope.signature)
        return with_leaf(delivery, 1, received=(invented,))

    found = reasons(tampered(three_stages(audit_rate=0), change, stage=2))
    assert found == [Reason.PIPELINE_SPOILT, Reason.PIPELINE_SPOILT, Reason.FORGED_INPUT]


def test_a_signed_message_that_the_trace_denies_convicts_its_sender():
    def change(delivery, blobs):
        [message] = delivery.leaves[1].sent
        return with_leaf(delivery, 1, sent=(structs.replace(message, payload=ELSE),))

    found = reasons(tampered(three_stages(audit_rate=0), change))
    assert found == [Reason.FALSE_MESSAGE, Reason.PIPELINE_SPOILT, Reason.PIPELINE_SPOILT]


@pytest.mark.parametrize("attack", ["one-segment", "one-segment-alie", "last-segment"])
def test_one_forged_segment_is_caught_exactly_when_it_is_drawn(attack):
    attempt = played(where := arena(), {0: attack})
    auditor = Auditor(attempt.context, attempt.deliveries, where.executor, attempt.trainers)
    audits = [auditor.audit(attempt.seat(0), [segment]) for segment in range(4)]
    [(drawn, audit)] = [(n, each) for n, each in enumerate(audits) if each.failure]
    assert (audit.failure.verdict, audit.fraud_proof.segment) == (Verdict.FRAUD, drawn)


def test_a_sampled_audit_asks_for_one_checkpoint_at_most():
    attempt = played(arena())
    report = attempt.judge()
    for address, delivery in attempt.deliveries.items():
        opened = [
            d for d in delivery.checkpoints(range(5)) if d in attempt.context.stores.artifacts
        ]
        assert opened == delivery.checkpoints(report.finding(address).sampled)


@pytest.mark.parametrize(
    ("rate", "segments", "count"), [(0, 10, 0), (1e-6, 10, 1), (0.07, 100, 7), (0.25, 10, 3)]
)
def test_the_audit_count_is_the_rate_rounded_up(rate, segments, count):
    assert audit_count(rate, segments) == count
    assert len(set(draw_segments(ELSE, SEAT, segments, rate))) == count


def test_the_draw_is_uniform_and_independent_between_seats():
    seeds = [digest_of(str(trial).encode()) for trial in range(4000)]
    pairs = Counter(
        (*draw_segments(seed, SEAT, 4, 0.25), *draw_segments(seed, "0x" + "cd" * 20, 4, 0.25))
        for seed in seeds
    )
    assert len(pairs) == 16
    assert sum((count - 250) ** 2 / 250 for count in pairs.values()) < 37.7  # chi-squared, p=0.001


def test_the_draw_rests_on_the_secret_and_on_every_commitment_but_not_on_their_order():
    first, second = (SEAT, "aa" * 32, "bb" * 32), ("0x" + "cd" * 20, "cc" * 32, "dd" * 32)
    seed = draw_seed(ELSE, [first, second])
    assert seed == draw_seed(ELSE, [second, first])
    others = {
        draw_seed("00" * 32, [first, second]),
        draw_seed(ELSE, [first]),
        draw_seed(ELSE, [first, (second[0], ELSE, second[2])]),
        draw_seed(ELSE, [first, (*second[:2], ELSE)]),
    }
    assert len(others - {seed}) == 4


def test_work_from_another_round_is_a_malformed_trace():
    attempt = played(arena(), absent=[0])
    attempt.hand_in(0, Attempt(arena(), round=2).train(0))
    assert reasons(attempt) == [Reason.MALFORMED_TRACE, *SOUND]
