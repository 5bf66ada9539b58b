"""Playing a whole job under one defence, with seats lost and refilled as the validator would."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from benchmarks.byzantine.arena import Attempt, Past, Work
from benchmarks.byzantine.scenario import ROUNDS, Scenario
from tdml.core import Digest, Record
from tdml.core.blobs import DiscardedBlobs
from tdml.judging.sources import ClosedRound
from tdml.proof.trace import Numerics
from tdml.protocol.terms import Verdict
from tdml_node.validator.membership import ABSENCES

WHOLE = (
    *("zero", "mean-shift", "gaussian", "sign-flip", "scale", "nan", "label-flip", "backdoor"),
    *("alie", "ipm", "copy", "false-profile"),
)
"""Attacks that forge every segment."""
PARTIAL = {"lazy": 5, "one-segment": 1, "one-segment-alie": 1, "last-segment": 1}
"""How many of a trace's 10 segments each of these forges."""
ONE_SEGMENT = tuple(attack for attack, forged in PARTIAL.items() if forged == 1)
ABSENT = ("silent", "slow")
"""Neither has a commitment on the chain at the deadline, so a defence cannot tell them apart."""
ATTACKS = (*WHOLE, *PARTIAL, *ABSENT)


@dataclass(frozen=True)
class Tenant:
    hire: int = 0
    attack: str | None = None


@dataclass(frozen=True)
class Outcome:
    model: Digest
    verdicts: tuple[Verdict, ...]
    """By pipeline."""
    suspects: frozenset[int] = frozenset()
    replayed_segments: int = 0
    closed: ClosedRound | None = None


class Tally(Record, frozen=True):
    """Honest seat-rounds. A round that several runs share is counted in the first of them only."""

    seat_rounds: int = 0
    suspected: int = 0
    unpaid: int = 0
    slashed: int = 0


class Run(Record, frozen=True, tag=True):
    defence: str
    split: str
    seed: int
    attack: str | None
    hostile: int
    accuracy: float
    backdoor: float
    peak_backdoor: float | None
    """The highest after any round. It is measured for TDML's partial forgeries and clean runs."""
    convicted_in: tuple[int, ...]
    """The round of each hostile seat's conviction, for those that were convicted."""
    hostile_seat_rounds: int
    hostile_aggregated: int
    """Those that were later rolled back included."""
    rounds_undone: int
    honest_slashed: int
    audit_cost: float
    """Segments replayed over segments that were claimed."""
    fresh: Tally


class Defence(ABC):
    name: str

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self._played: dict[Hashable, Outcome] = {}

    @abstractmethod
    def round(self, number: int, model: Digest, tenants: Sequence[Tenant]) -> Outcome:
        """Train and close one round. `tenants` steers the trainers, and is hidden from the rest."""

    def begin(self) -> None:  # noqa: B027
        """Forget the job that was played before."""

    def memory(self, number: int) -> Hashable:
        """What, of the earlier rounds, decides that round apart from its model and its seats."""
        return None

    def advance(self, number: int, outcome: Outcome) -> tuple[int, Digest]:
        """The round that comes next, and its starting model."""
        return number + 1, outcome.model

    def line_up(self, attack: str | None, hostile: int) -> list[Tenant]:
        seats = self.scenario.hostile_order[:hostile]
        conduct = ABSENT[0] if attack in ABSENT else attack
        return [Tenant(0, conduct if p in seats else None) for p in self.scenario.pipelines]

    def play(self, attack: str | None, hostile: int) -> Run:
        scenario, tenants = self.scenario, self.line_up(attack, hostile)
        number, model, outcomes = 1, scenario.start, []
        convicted_in, cheated, honest, fresh = [], [], [], []
        self.begin()
        while number <= ROUNDS:
            # A round is a pure function, so runs that reach the same state can share the rest.
            key = number, model, tuple(tenants), self.memory(number)
            if new := key not in self._played:
                self._played[key] = self.round(number, model, tenants)
            outcomes.append(outcome := self._played[key])
            for pipeline, verdict in enumerate(outcome.verdicts):
                tenant = tenants[pipeline]
                (cheated if tenant.attack else honest).append(verdict)
                if new and not tenant.attack:
                    fresh.append((verdict, pipeline in outcome.suspects))
                if tenant.attack and verdict is Verdict.FRAUD:
                    convicted_in.append(number)
                if verdict is Verdict.FRAUD or (verdict is Verdict.ABSENT and number == ABSENCES):
                    tenants[pipeline] = Tenant(tenant.hire + 1)
            number, model = self.advance(number, outcome)
        present = sum(verdict is not Verdict.ABSENT for verdict in cheated + honest)
        watched = isinstance(self, Tdml) and attack in (None, *PARTIAL)
        return Run(
            self.name,
            scenario.setting.split,
            scenario.setting.seed,
            attack,
            hostile,
            scenario.accuracy(model),
            scenario.backdoor(model),
            max(scenario.backdoor(each.model) for each in outcomes) if watched else None,
            tuple(convicted_in),
            len(cheated),
            cheated.count(Verdict.ACCEPTED),
            sum(each.closed.report.advanced if each.closed else 1 for each in outcomes) - ROUNDS,
            honest.count(Verdict.FRAUD),
            sum(o.replayed_segments for o in outcomes) / (present * scenario.spec.recipe.segments),
            tally(fresh),
        )


def tally(seats: Sequence[tuple[Verdict, bool]]) -> Tally:
    """From each honest seat's verdict, and whether it was a suspect."""
    return Tally(
        len(seats),
        sum(suspected for _, suspected in seats),
        sum(not verdict.paid for verdict, _ in seats),
        sum(verdict is Verdict.FRAUD for verdict, _ in seats),
    )


class Tdml(Defence):
    name = "tdml"

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self._latest: tuple[int, Digest] | None = None
        self._honest: dict[int, Work] = {}
        self._past = Past()

    def begin(self) -> None:
        self._past = Past()

    def memory(self, number: int) -> Hashable:
        last = self._past.last_report
        return self._past.attempts.count(number), last and last.median_norm

    def advance(self, number: int, outcome: Outcome) -> tuple[int, Digest]:
        self._past = self._past.after(outcome.closed)
        return self._past.next_round, self._past.model

    def round(self, number: int, model: Digest, tenants: Sequence[Tenant]) -> Outcome:
        attempt, executor = self.train(number, model, tenants), self.scenario.executor
        before = executor.segments
        report = attempt.judge()
        findings = [report.finding(seat.address) for seat in attempt.context.workers]
        closed = attempt.close(report)
        # To save memory: a replay of one stage needs its trace, and none of its update's tensors.
        stores = replace(
            closed.context.stores, artifacts=DiscardedBlobs(), carried=DiscardedBlobs()
        )
        return Outcome(
            report.model,
            tuple(finding.verdict for finding in findings),
            frozenset(pipeline for pipeline, each in enumerate(findings) if each.suspicion),
            executor.segments - before,
            replace(closed, context=replace(closed.context, stores=stores)),
        )

    def train(self, number: int, model: Digest, tenants: Sequence[Tenant]) -> Attempt:
        """The cheats go last, and see every honest update first."""
        scenario = self.scenario
        hires = {(pipeline, 0): tenant.hire for pipeline, tenant in enumerate(tenants)}
        attempt = Attempt(scenario, number, model, hires, scenario.setting.seed, self._past)
        if self._latest != (number, model):
            self._latest, self._honest = (number, model), {}
        peers = []
        for pipeline, tenant in enumerate(tenants):
            if not tenant.attack:
                if pipeline not in self._honest:
                    self._honest[pipeline] = self.work_honestly(attempt, pipeline)
                attempt.hand_in(pipeline, work := self._honest[pipeline])
                peers.append(scenario.change(work.deliveries[0].update.parts, work.blobs))
        for pipeline, tenant in enumerate(tenants):
            if tenant.attack not in (None, *ABSENT):
                numerics = self.declared(pipeline)
                work = attempt.train(pipeline, tenant.attack, peers=peers, numerics=numerics)
                attempt.hand_in(pipeline, work)
        return attempt

    def work_honestly(self, attempt: Attempt, pipeline: int) -> Work:
        return attempt.train(pipeline)

    def declared(self, pipeline: int) -> Numerics:
        """The arithmetic that a cheat claims to have."""
        return self.scenario.numerics(pipeline, 0)
