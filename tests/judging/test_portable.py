"""Nothing that a trainer claims of its machine keeps a portable job from being replayed."""

import math
from unittest.mock import Mock

import pytest
from msgspec import structs

from benchmarks.byzantine.arena import Attempt
from tdml.arithmetic.portable.errors import SelfTestError
from tdml.arithmetic.portable.kernel import allow_compiled
from tdml.judging.audit import Auditor
from tdml.judging.review import Review
from tdml.modes.parameter_server import assembly
from tdml.proof.executor import InlineExecutor
from tdml.proof.profile import PORTABLE_PROFILE, Profile
from tdml.proof.trace import Numerics
from tdml.protocol.metadata import portable_pool
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Ruling
from tests.judging.arenas import reasons
from tests.judging.test_hearing import Case, OtherMachine, arena

CLAIMS = {
    "probe": Numerics(PORTABLE_PROFILE, "00" * 32),
    "machine": Numerics(Profile("9.9", "cuda X", "riscv64", 256, 64, "tensor"), "00" * 32),
}


@pytest.fixture(autouse=True)
def _nothing_compiles():
    allow_compiled(False)
    yield
    allow_compiled(True)


def played(audit_rate, numerics=None):
    """Pipeline 0 cheats, and pipeline 1 does not."""
    attempt = Attempt(arena(arithmetic="portable", audit_rate=audit_rate))
    for pipeline, attack in enumerate(["false-profile", None]):
        attempt.hand_in(pipeline, attempt.train(pipeline, attack, numerics=numerics))
    return attempt


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_false_claim_is_no_escape_from_the_validator(claim):
    cheat, sound = reasons(played(1, CLAIMS[claim]))
    assert cheat is Reason.REPLAY_MISMATCH
    assert sound.verdict.paid


@pytest.mark.parametrize("claim", CLAIMS)
def test_nor_from_a_panel_member_on_another_machine(claim):
    case = Case(attempt := played(0, CLAIMS[claim]))
    terms = structs.replace(case.job.terms, panel_pool=portable_pool(2))
    case.job = structs.replace(case.job, terms=terms)
    rulings = [case.ruling(attempt.seat(n), executor=OtherMachine()) for n in range(2)]
    assert rulings == [Ruling.OVERTURNED, Ruling.UPHELD]


def test_scores_must_hold_to_the_bit():
    case = Case(played(0))

    def flaw(**changes):
        report = structs.replace(case.report, **changes)
        return Review(case.context, report, OtherMachine()).score_flaw()

    def nudged(score, name):
        return structs.replace(score, **{name: math.nextafter(getattr(score, name), 2**10)})

    score, scores = case.report.score, case.report.scores
    assert flaw() is None
    assert "the model has a loss" in flaw(score=nudged(score, "loss"))
    assert "the model has an accuracy" in flaw(score=nudged(score, "accuracy"))
    assert "pipeline 1 has a loss" in flaw(scores=scores | {1: nudged(scores[1], "loss")})


@pytest.mark.parametrize("fault", [SelfTestError("It flushes denormal numbers."), MemoryError()])
def test_a_judges_own_fault_is_no_flaw_in_a_servers_state(fault, monkeypatch):
    monkeypatch.setattr(assembly.StageOptimizer, "step", Mock(side_effect=fault))
    spec = arena(arithmetic="portable", audit_rate=0).spec
    with pytest.raises(type(fault)):
        assembly._try_a_step(spec, {}, {})


def test_only_the_one_true_claim_is_hired():
    attempt = played(1)
    spec, probe = attempt.context.spec, attempt.context.probe(attempt.seat(0))
    true = Numerics(PORTABLE_PROFILE, attempt.arena.numerics(0, 0).probe)
    judge = OtherMachine()
    assert judge.why_probe_fails(spec, probe, true) is None
    for false in (*CLAIMS.values(), Numerics(judge.profile, true.probe)):
        assert "probe" in judge.why_probe_fails(spec, probe, false)


@pytest.mark.parametrize("segments", [[1], range(4)])
def test_a_failed_self_test_is_no_verdict(segments):
    class Failing(InlineExecutor):
        def run(self, function, *arguments, profile=None):
            raise SelfTestError("It flushes denormal numbers.")

    attempt = played(1)
    auditor = Auditor(attempt.context, attempt.deliveries, Failing(), attempt.trainers)
    with pytest.raises(SelfTestError):
        auditor.audit(attempt.seat(1), segments)
