"""How often partial forgeries are caught: by the draw alone, and with every segment replayed."""

import math
from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from benchmarks.byzantine.league import PARTIAL, Tdml
from benchmarks.byzantine.scenario import Scenario
from tdml.core import Record, digest_of
from tdml.judging.audit import Auditor
from tdml.proof.sampling import audit_count
from tdml.protocol.terms import Verdict

TRIALS = {0.1: 1000, 0.3: 300}
"""By audit rate."""


class Catch(Record, frozen=True, tag=True):
    attack: str
    audit_rate: float
    predicted: float
    trials: int
    caught: int


def catch_chance(segments: int, forged: int, audit_rate: float) -> float:
    audited = audit_count(audit_rate, segments)
    return 1 - math.comb(segments - forged, audited) / math.comb(segments, audited)


def by_draw(scenario: Scenario) -> Iterator[Catch]:
    """Audit six forged traces under fresh secrets, with no statistics to point at them."""
    defence, segments = Tdml(scenario), scenario.spec.recipe.segments
    for attack, forged in PARTIAL.items():
        tenants = defence.line_up(attack, 6)
        attempt = defence.train(1, scenario.start, tenants)
        cheats = [attempt.seat(p) for p, tenant in enumerate(tenants) if tenant.attack]
        for rate, trials in TRIALS.items():
            context = replace(
                attempt.context, notice=structs.replace(scenario.notice, audit_rate=rate)
            )
            auditor = Auditor(context, attempt.deliveries, scenario.executor, attempt.trainers)
            caught, verdicts = 0, {}
            for trial in range(trials):
                seat, secret = cheats[trial % len(cheats)], digest_of(f"trial {trial}".encode())
                drawn = context.sample(bytes.fromhex(secret), seat)
                if (seat, drawn) not in verdicts:  # an audit is a pure function of these two
                    failure = auditor.audit(seat, drawn).failure
                    verdicts[seat, drawn] = failure and failure.verdict
                caught += verdicts[seat, drawn] is Verdict.FRAUD
            yield Catch(attack, rate, catch_chance(segments, forged, rate), trials, caught)


def in_full(scenario: Scenario, hostile: int) -> Iterator[Catch]:
    """The first round of a job whose audit rate is 1."""
    defence, rate = Tdml(scenario), scenario.notice.audit_rate
    for attack, forged in PARTIAL.items():
        tenants = defence.line_up(attack, hostile)
        verdicts = defence.round(1, scenario.start, tenants).verdicts
        cheats = [verdict for verdict, t in zip(verdicts, tenants, strict=True) if t.attack]
        chance = catch_chance(scenario.spec.recipe.segments, forged, rate)
        yield Catch(attack, rate, chance, len(cheats), cheats.count(Verdict.FRAUD))
