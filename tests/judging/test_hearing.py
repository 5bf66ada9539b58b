"""How a panel member votes on version 2 of the contracts, from what a validator must keep."""

from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import pytest
from msgspec import structs

from benchmarks.byzantine.arena import DOMAIN, STAMP, Arena, Attempt, wallet_of
from tdml.core import encode
from tdml.judging.hearing import (
    check_deliveries,
    evidence_due,
    opinion_from_chain,
    opinion_from_evidence,
    seats_to_replay,
)
from tdml.judging.judge import Judge
from tdml.judging.report import Audit, Enrolment, FraudProof, UpdateNorms
from tdml.judging.review import Review, hear
from tdml.judging.sources import History
from tdml.proof.executor import InlineExecutor
from tdml.protocol.acknowledgement import Acknowledgement
from tdml.protocol.metadata import ListedProfile, pool_of
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AppealState, Challenge
from tdml.protocol.terms import Ruling, Verdict
from tdml.training.evaluation import Score
from tests.end_to_end.jobs import small_job
from tests.judging.arenas import after, foreign, judge_unfinished, play
from tests.scheduling.postings import job_for

CLIENT, VALIDATOR = wallet_of("client").address, wallet_of("validator")


@cache
def arena(pipelines=2, **settings):
    return Arena(small_job(pipelines=pipelines, **{"rounds": 4, "audit_rate": 0.25} | settings))


class OtherMachine(InlineExecutor):
    def __init__(self):
        super().__init__()
        self.profile = structs.replace(self.profile, instructions="riscv64")


class Case:
    """An attempt, closed with the judge's report or with another."""

    def __init__(self, attempt, report=None):
        self.attempt, self.report = attempt, report or attempt.judge()
        self.context = attempt.close(self.report).context
        self.state = state = self.context.attempt
        earlier = [each.context.attempt for each in attempt.trainers.past.standing]
        more = {"history": (*earlier, state), "contracts_version": 2}
        job, own = job_for(self.context.notice, state.pipelines, (), **more), attempt.arena.executor
        machine = ListedProfile(own.profile.build, own.profile.device, own.profile.instructions)
        pool = pool_of(self.context.notice.execution_version, machine)
        self.job = structs.replace(job, terms=structs.replace(job.terms, panel_pool=pool))

    def appeal(self, seat=None, evidence=b"", **changes):
        """By the seat if it went unpaid, and otherwise by the client."""
        subject, state = seat and seat.address, self.state
        own = subject and not state.outcome.verdicts[subject].paid
        disputed = subject if own else CLIENT, state.round, state.attempt, subject
        return AppealState(1, *disputed, 0, 0, STAMP, evidence=evidence, **changes)

    def ruling(self, seat=None, evidence=b"", *, convicted=None, executor=None):
        appeal, job = self.appeal(seat, evidence), self.job
        if convicted:
            earlier = self.appeal(convicted, ruling=Ruling.OVERTURNED, resolved=STAMP)
            job = structs.replace(job, appeals=(earlier,))
        shown = self.context, self.report, executor or self.attempt.arena.executor
        opinion = opinion_from_chain(job, appeal, DOMAIN) or opinion_from_evidence(
            job, appeal, *shown, self.attempt.trainers.earlier_round
        )
        return opinion.ruling

    def client_rulings(self, **options):
        paid = [s for s in self.state.seats if self.state.outcome.verdicts[s.address].paid]
        return {self.ruling(seat, **options) for seat in (None, *paid)}

    def acknowledgement(self, seat, wallet=VALIDATOR, **changes):
        state = structs.replace(self.state, **changes)
        return Acknowledgement.sign(DOMAIN, self.job.id, state, seat.address, wallet).signature


def with_finding(report, seat, **changes):
    findings = (
        structs.replace(each, **changes) if each.address == seat.address else each
        for each in report.findings
    )
    return structs.replace(report, findings=tuple(findings))


def blamed(reason, where=None, **changes):
    """A case in which a sound first trainer has that reason, and that trainer."""
    attempt = play(Attempt(where or arena()))
    seat = attempt.seat(0)
    return Case(attempt, with_finding(attempt.judge(), seat, reason=reason, **changes)), seat


def screened(attacks=None, **settings):
    attempt = Attempt(where := arena(replay="screen", **settings))
    for pipeline in where.pipelines:
        work = attempt.train(pipeline, (attacks or {}).get(pipeline), numerics=foreign(where))
        attempt.hand_in(pipeline, work)
    return attempt


def rolled_back():
    attempt = play(after(play(Attempt(arena(audit_rate=0)), {0: "false-profile"})))
    seat, other = attempt.seat(0), attempt.deliveries[attempt.seat(1).address]
    attempt.amend(equivocated={seat.address: attempt.sign(seat, other)})
    return attempt


def out_of_time():
    attempt = play(Attempt(arena()))
    attempt.judge = partial(judge_unfinished, attempt, {attempt.seat(1).address})
    return attempt


HONEST = {
    "out of time": out_of_time,
    "plain": lambda: play(Attempt(arena())),
    "outranked": lambda: play(Attempt(arena(top_k=1))),
    "with carried state": lambda: play(after(play(Attempt(arena())))),
    "with a conviction": lambda: play(Attempt(arena()), {0: "zero"}),
    "not advanced": lambda: play(Attempt(arena(1, stages=2)), {0: "zero"}, stage=1),
    "beyond the bound": lambda: play(Attempt(arena(max_update_norm=1e-3))),
    "screened": screened,
    "clipped": lambda: screened(max_update_norm=1e-3),
    "rolled back": rolled_back,
}


@pytest.mark.parametrize("name", HONEST)
def test_no_appeal_of_the_clients_convicts_an_honest_validator(name):
    case = Case(HONEST[name]())
    assert bool(case.report.scales) == (name == "clipped")
    assert case.ruling() is Ruling.UPHELD
    unreplayable = {Ruling.DISMISSED} if name in ("screened", "clipped") else set()
    assert case.client_rulings() == {Ruling.UPHELD} | unreplayable
    assert case.client_rulings(executor=OtherMachine()) <= {Ruling.UPHELD, Ruling.DISMISSED}


def test_a_member_that_cannot_replay_dismisses_what_version_1_restores():
    case, elsewhere = Case(play(Attempt(arena()), {0: "zero"})), OtherMachine()
    cheat, sound = case.attempt.seat(0), case.attempt.seat(1)
    assert case.ruling(cheat) is Ruling.UPHELD
    for seat in (cheat, sound):
        assert case.ruling(seat, executor=elsewhere) is Ruling.DISMISSED
        assert hear(case.context, case.appeal(seat), case.report, elsewhere) is Ruling.RESTORED


@pytest.mark.parametrize("reason", [Reason.REPLAY_MISMATCH, Reason.NO_EXACT_REPLAY])
def test_a_verdict_against_sound_work_is_overturned(reason):
    case, seat = blamed(reason)
    assert case.ruling(seat) is Ruling.OVERTURNED


@pytest.mark.parametrize("reason", [Reason.REPLAY_MISMATCH, Reason.NOT_SELECTED])
def test_a_verdict_with_no_update_to_show_is_restored(reason):
    case, seat = blamed(reason, delivery=None)
    assert case.ruling(seat) is Ruling.RESTORED


def test_a_report_that_shows_one_seats_update_for_anothers_is_restored():
    attempt = play(Attempt(arena()))
    report = attempt.judge()
    other = report.finding(attempt.seat(1).address).delivery
    case = Case(attempt, with_finding(report, attempt.seat(0), delivery=other))
    assert case.ruling() is Ruling.RESTORED


def doctored(report):
    """Reports that are meant to make a panel member fail, and so dismiss."""
    norms, first = report.norms, report.findings[-1]
    yield {"norms": UpdateNorms({0: 0.0, 1: 0.0}, -1.0, (0, 1))}
    yield {"norms": structs.replace(norms, by_pipeline={7: 1.0}, bound=0.0, clipped=(7,))}
    yield {"norms": None}
    yield {"scores": report.scores | {7: Score(0.0)}}
    yield {"scores": {}}
    yield {"eligible": (7,)}
    yield {"aggregated": (0, 1, 7)}
    yield {"findings": (*report.findings, first)}
    yield {"replayed_through": {first.address: -5}, "median_norm": -1.0}
    for number in (-1, 0, 9):
        audit = Audit(forged_round=number, replayed=(-1, 99), exact=True)
        yield {"findings": tuple(structs.replace(each, audit=audit) for each in report.findings)}


def test_no_doctored_report_gets_a_false_model_or_a_paid_cheat_dismissed():
    attempt = play(Attempt(arena(audit_rate=0)), {0: "false-profile"})
    report = attempt.judge()
    case = Case(attempt, structs.replace(report, model=attempt.context.attempt.start_model))
    honest = case.report
    for changes in doctored(honest):
        case.report = structs.replace(honest, **changes)
        rulings = {case.ruling(), case.ruling(attempt.seat(0))}
        assert rulings <= {Ruling.OVERTURNED, Ruling.RESTORED}, changes


@pytest.mark.parametrize("name", ["with a conviction", "not advanced", "rolled back"])
def test_a_panel_fetches_all_of_an_honest_reports_evidence_and_none_that_pads_it(name):
    case = Case(HONEST[name]())

    def fetched(report):
        due, deliveries = evidence_due(case.context, report), case.attempt.deliveries
        return [blob for each in due.findings for blob in each.evidence(deliveries[each.address])]

    check_deliveries(case.context, case.report)
    own = (each for each in case.report.findings if each.delivery)
    honest = [blob for each in own for blob in each.evidence(case.attempt.deliveries[each.address])]
    assert sorted(fetched(case.report)) == sorted(honest)
    assert evidence_due(case.context, case.report).rollback == case.report.rollback
    padding = tuple(f"{number:064x}" for number in range(1000))
    audit = Audit(fraud_proof=FraudProof(0, "", (), padding), orphans=padding, carried=padding)
    paid = next(s for s in case.context.workers if case.state.outcome.verdicts[s.address].paid)
    padded = with_finding(case.report, paid, audit=audit)
    assert len(fetched(structs.replace(padded, findings=padded.findings * 9))) <= len(honest) + 4


def test_a_conviction_for_an_earlier_round_is_never_overturned_on_this_ones_replay():
    attempt = play(after(play(Attempt(arena(audit_rate=0)), {0: "false-profile"})))
    seat, forged = attempt.seat(0), Audit(Reason.FORGED_STATE, forged_round=1)
    report = with_finding(attempt.judge(), seat, reason=Reason.FORGED_STATE, audit=forged)
    case = Case(attempt, report)
    assert case.ruling(seat) is Ruling.UPHELD
    assert case.ruling(seat, executor=OtherMachine()) is Ruling.DISMISSED


def test_a_cheat_gains_nothing_by_being_beyond_replay():
    case = Case(screened({0: "gaussian"}))
    cheat = case.attempt.seat(0)
    assert case.state.outcome.verdicts[cheat.address] is Verdict.UNVERIFIED
    assert case.ruling(cheat) is Ruling.UPHELD


def test_only_its_validators_acknowledgement_of_that_very_work_undoes_an_absence():
    case, seat = blamed(Reason.NOT_DELIVERED, delivery=None)
    assert case.ruling(seat, case.acknowledgement(seat)) is Ruling.RESTORED
    for useless in (
        b"",
        b"\xff" * 65,
        case.acknowledgement(seat, wallet_of("stranger")),
        case.acknowledgement(seat, attempt=2),
        case.acknowledgement(case.attempt.seat(1)),
    ):
        assert case.ruling(seat, useless) is Ruling.UPHELD


def test_a_seat_that_opens_nothing_loses_its_appeal_unless_it_was_never_warned():
    attempt = play(Attempt(arena(audit_rate=0.5)))
    attempt.trainers.quiet.add((seat := attempt.seat(0)).address)
    case = Case(attempt)
    assert case.state.outcome.reasons[seat.address] is Reason.NOT_OPENED
    assert isinstance(case.state.challenges[seat.address], Challenge)
    assert case.ruling(seat, case.acknowledgement(seat)) is Ruling.UPHELD
    case, seat = blamed(Reason.NOT_OPENED)
    assert case.ruling(seat, case.acknowledgement(seat)) is Ruling.RESTORED


def test_a_server_that_only_relays_cannot_be_convicted():
    attempt = play(Attempt(arena()))
    server = attempt.context.attempt.seats[0]
    case = Case(attempt, with_finding(attempt.judge(), server, reason=Reason.FORGED_INPUT))
    assert case.ruling(server) is Ruling.OVERTURNED


def test_a_forgery_that_the_draw_missed_convicts_its_trainer_and_not_the_validator():
    outcomes = set()
    for seed in range(8):
        attempt = play(Attempt(arena(), seed=seed), {0: "one-segment"})
        case, cheat = Case(attempt), attempt.seat(0)
        if paid := case.report.finding(cheat.address).verdict.paid:
            assert case.ruling(cheat) is Ruling.OVERTURNED
            assert case.ruling(convicted=cheat) is Ruling.UPHELD
        outcomes.add(paid)
    assert True in outcomes


@pytest.mark.parametrize("claimed", [(), (0, 1, 2, 3)], ids=["admitted", "denied"])
def test_an_audit_that_was_skipped_costs_the_validator_once_the_seat_is_convicted(claimed):
    attempt = play(Attempt(arena(audit_rate=0)), {0: "false-profile"})
    cheat, audit = attempt.seat(0), Audit(replayed=claimed, exact=bool(claimed))
    report = with_finding(attempt.judge(), cheat, audit=audit)
    attempt.context = replace(
        attempt.context, notice=structs.replace(attempt.context.notice, audit_rate=1)
    )
    case = Case(attempt, report)
    assert case.ruling(cheat) is Ruling.OVERTURNED
    assert case.ruling(convicted=cheat) is Ruling.OVERTURNED


def test_a_rollback_without_grounds_is_overturned():
    attempt = rolled_back()
    report, innocent = attempt.judge(), attempt.seat(1).address
    framed = structs.replace(report.rollback, seat=innocent, forger=innocent)
    case = Case(attempt, structs.replace(report, rollback=framed))
    assert case.ruling() is Ruling.OVERTURNED
    assert seats_to_replay(case.job, case.appeal()) == [attempt.seat(1)]


def test_a_validator_answers_for_a_paid_seat_that_is_outside_the_panels_pool():
    case = Case(screened({0: "zero", 1: "zero"}, audit_rate=0))
    seat, exact = case.attempt.seat(0), structs.replace(case.context.notice, replay="exact")
    assert case.ruling(seat) is Ruling.DISMISSED
    case.context = replace(case.context, notice=exact)
    case.job = structs.replace(case.job, notice=encode(exact))
    assert case.ruling(seat) is Ruling.RESTORED


@pytest.mark.parametrize("audit_rate", [0, 0.25])
def test_an_honest_validator_never_pays_such_a_seat(audit_rate):
    attempt = Attempt(where := arena(audit_rate=audit_rate))
    attempt.hand_in(0, attempt.train(0, numerics=foreign(where)))
    attempt.hand_in(1, attempt.train(1))
    case = Case(attempt)
    assert case.state.outcome.verdicts[attempt.seat(0).address] is Verdict.UNVERIFIED
    assert case.client_rulings() == {Ruling.UPHELD}


@pytest.mark.parametrize("changed", ["profile", "probe"])
def test_a_seat_that_switches_its_numerics_wins_no_wage_from_the_validators_bond(changed):
    attempt = Attempt(where := arena())
    seat, own = attempt.seat(0), where.numerics(0, 0)
    other = foreign(where) if changed == "profile" else structs.replace(own, probe="00" * 32)
    attempt.hand_in(0, attempt.train(0, "zero", numerics=other))
    attempt.amend(sealed=STAMP)
    context, wallet = attempt.context, attempt.wallets[seat.address]
    enrolled = {seat.address: Enrolment.sign(own, DOMAIN, context.job, wallet)}
    with closing(Judge(context, attempt.secret, where.executor)) as judge:
        report = judge.decide(context.attempt, attempt.deliveries, attempt.trainers, enrolled)
    case = Case(attempt, report)
    assert case.ruling(seat) is Ruling.UPHELD
    forged = Enrolment.sign(own, DOMAIN, context.job, VALIDATOR)
    case.report = with_finding(report, seat, enrolment=forged)
    assert case.ruling(seat) is Ruling.DISMISSED


def test_a_member_whose_machine_rounds_otherwise_does_not_convict_the_validator():
    class SameProfile(InlineExecutor):
        def run(self, function, *arguments, profile=None):
            return "00" * 32  # all that it gets to run is the probe

    case = Case(play(Attempt(arena())))
    assert case.ruling(case.attempt.seat(0), executor=SameProfile()) is Ruling.DISMISSED


def test_the_median_in_a_failed_attempts_report_does_not_set_the_next_bound():
    second = after(play(Attempt(arena())))
    failed = second.judge()
    false = structs.replace(failed, median_norm=failed.median_norm * 1.01)
    assert not false.advanced
    assert Case(play(second.following(false))).ruling() is Ruling.UPHELD


@pytest.mark.parametrize("median", [-1.0, 0.0, 1e-300, 1e308])
def test_no_median_that_a_standby_inherits_gets_its_aggregate_overturned(median):
    first = play(Attempt(arena()))
    second = first.following(structs.replace(first.judge(), median_norm=median))
    assert Case(play(second)).ruling() is Ruling.UPHELD


def test_a_standby_takes_only_the_median_from_the_other_validators_report():
    case = Case(play(Attempt(arena())))
    terms = structs.replace(case.job.terms, standby=wallet_of("standby").address)
    job = structs.replace(case.job, terms=terms, rounds_done=1)
    own, inherited = (
        History.of(each, lambda _: case.report, can_roll_back=True)
        for each in (job, structs.replace(job, taken_over=STAMP))
    )
    assert (own.last_report, inherited.last_report) == (case.report, None)
    assert own.median_norm == inherited.median_norm == case.report.median_norm


def test_an_audit_that_was_pending_is_due_once_a_later_close_says_that_it_is_done():
    attempt = play(Attempt(arena(audit_rate=0)), {0: "false-profile"})
    cheat = attempt.seat(0)
    report = with_finding(attempt.judge(), cheat, audit=Audit())
    attempt.context = replace(
        attempt.context, notice=structs.replace(attempt.context.notice, audit_rate=1)
    )
    case = Case(attempt, report)

    def closed(round=1, **changes):
        outcome = structs.replace(case.state.outcome, **changes)
        return structs.replace(case.state, round=round, outcome=outcome)

    def ruling(*later):
        case.job = structs.replace(case.job, history=(case.context.attempt, *later))
        return case.ruling(convicted=cheat)

    case.context = replace(case.context, attempt=closed(audited=False))
    assert ruling() is ruling(closed(2, audited=False)) is Ruling.UPHELD
    assert ruling(closed(2, audited=False), closed(3)) is Ruling.OVERTURNED
    assert ruling(closed(2, verdicts={cheat.address: Verdict.FRAUD})) is Ruling.UPHELD
    assert ruling(closed(2, at=structs.replace(STAMP, block=STAMP.block + 1))) is Ruling.UPHELD


def test_when_time_is_up_only_work_that_passed_is_paid_and_sound_work_wins_its_appeal():
    attempt = Attempt(arena(5))
    for pipeline, attack in enumerate([None, None, "zero", None, None]):
        attempt.hand_in(pipeline, attempt.train(pipeline, attack))
    seats = passed, sound, cheat, empty, silent = [attempt.seat(n) for n in range(5)]
    del attempt.deliveries[empty.address]
    attempt.amend(challenges={silent.address: Challenge((), 0, STAMP)})
    stuck = {each.address for each in (sound, cheat, silent)}
    case = Case(attempt, judge_unfinished(attempt, stuck))
    assert not case.report.advanced
    assert [case.state.outcome.reasons[each.address] for each in seats] == [
        Reason.REPLAYS_PENDING,
        Reason.AUDIT_UNFINISHED,
        Reason.AUDIT_UNFINISHED,
        Reason.NOT_DELIVERED,
        Reason.MISSED_CHALLENGE,
    ]
    assert case.ruling(sound) is Ruling.OVERTURNED
    assert {case.ruling(each) for each in (None, passed, cheat, empty)} == {Ruling.UPHELD}


def test_an_attempt_that_is_closed_without_scores_is_not_blamed_for_a_false_one():
    attempt = play(Attempt(arena()))
    case = Case(attempt, judge_unfinished(attempt, {attempt.seat(1).address}))

    def flaw(report):
        review = Review(case.context, report, attempt.arena.executor)
        return review.aggregate_flaw() or review.score_flaw()

    assert case.report.scores == {} and flaw(case.report) is None
    assert "pipeline 0" in flaw(structs.replace(case.report, scores={0: Score(99.0)}))
    not_finite = with_finding(case.report, attempt.seat(0), reason=Reason.NON_FINITE)
    assert "pipeline 0" in flaw(not_finite)
