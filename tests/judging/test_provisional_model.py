"""The next model is offered before the audits, and that changes no report."""

from contextlib import closing
from unittest.mock import patch

import pytest
from msgspec import structs, to_builtins

from benchmarks.byzantine.arena import STAMP
from tdml.judging.judge import Judge, Offer
from tdml.modes.local_sgd.mode import LocalSgdCombiner
from tdml.protocol.state import Challenge
from tdml.protocol.terms import Verdict
from tests.judging.arenas import after, arena, findings, play, played


def judge_offering(attempt):
    """The report, and each offer with the number of segments that had been replayed by then."""
    attempt.amend(sealed=STAMP)
    context, executor, offers = attempt.context, attempt.arena.executor, []
    before = executor.segments

    def offer(_, combination):
        offers.append((combination.model, executor.segments - before))

    where = Offer(context.stores.models, offer)
    with closing(Judge(context, attempt.secret, executor, where)) as judge:
        return judge.decide(context.attempt, attempt.deliveries, attempt.trainers, {}), offers


def test_a_sound_round_offers_its_model_before_any_replay_and_builds_it_once():
    combine = LocalSgdCombiner.combine
    with patch.object(LocalSgdCombiner, "combine", autospec=True, side_effect=combine) as spy:
        report, offers = judge_offering(played(arena()))
    assert offers == [(report.model, 0)] and spy.call_count == 1
    assert report == played(arena()).judge()


def test_a_forgery_that_only_an_audit_finds_is_left_out_of_the_final_model():
    attempt = played(arena(audit_rate=1, top_k=4), {0: "alie"})
    report, [(offered, _)] = judge_offering(attempt)
    assert findings(attempt, report)[0].verdict is Verdict.FRAUD
    assert offered != report.model == played(arena(top_k=4), absent=[0]).judge().model


@pytest.mark.parametrize("doubt", ["suspect", "oversized", "equivocated", "challenged"])
def test_nothing_is_offered_while_any_seat_is_in_doubt(doubt):
    where = arena()
    if doubt == "oversized":
        config = structs.replace(played(where).context.mode.config, max_update_norm=1e-6)
        where.spec = structs.replace(where.spec, config=to_builtins(config))
    attempt = played(where, {0: "scale"} if doubt == "suspect" else {})
    address = attempt.seat(0).address
    if doubt == "equivocated":
        attempt.amend(equivocated={address: attempt.context.attempt.commitments[address]})
    if doubt == "challenged":
        attempt.amend(challenges={address: Challenge((), 0, STAMP)})
    report, offers = judge_offering(attempt)
    assert report.advanced and not offers


def test_the_last_round_offers_nothing():
    report, offers = judge_offering(play(after(played(arena()))))
    assert report.advanced and not offers
