"""A job's rounds in memory: the product's round code and judge, with no chain and no sockets.

The robustness benchmark and tests/judging both play here. The judge gets what a validator gets:
commitments, traces, updates, and through `Trainers` the blobs that it asks for.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache

from msgspec import structs
from torch import Tensor

from tdml.core import Digest, derive_seed, digest_of, encode
from tdml.core.blobs import Blobs, JoinedBlobs, MemoryBlobs
from tdml.core.versions import EXECUTION_VERSIONS
from tdml.graph.planning.plan import Machine, split_shares
from tdml.judging.context import RoundContext, Stores
from tdml.judging.judge import Judge
from tdml.judging.report import Report
from tdml.judging.sources import ClosedRound, History
from tdml.modes import mode_of
from tdml.modes.placement import plan_for
from tdml.proof.executor import InlineExecutor
from tdml.proof.pipeline import record_pipeline, replay_pipeline
from tdml.proof.probe import Probe, run_probe
from tdml.proof.replay import Mismatch, replay, replay_sample, screen_sample
from tdml.proof.trace import Delivery, Envelope, Numerics
from tdml.protocol.commitment import Domain, SignedCommitment, hash_secret
from tdml.protocol.continuity import previous_updates
from tdml.protocol.metadata import StagePlan
from tdml.protocol.state import (
    AttemptState,
    Challenge,
    Outcome,
    PipelineState,
    Rollback,
    Seat,
    Stamp,
)
from tdml.protocol.terms import Verdict
from tdml.services.job_vaults import FOLDS, MODELS, shard_name
from tdml.training.data import ShardWriter
from tdml.training.spec import Assignment, Task
from tdml.training.stage_round import StageRound
from tdml.training.updates import decode_part
from tdml.training.work import Tensors
from tdml.wallet import Address, Wallet
from tdml_client import Job
from tdml_client.preparation import Target, prepare
from tdml_node.adversaries.rounds import ROUNDS

DOMAIN = Domain(1, "0x" + "11" * 20)
STAMP = Stamp(0, 0, "")


@cache
def wallet_of(*name: int | str) -> Wallet:
    return Wallet(bytes.fromhex(digest_of(repr(name).encode())))


class MeteredExecutor(InlineExecutor):
    """Counts the segments that audits run again, a second replay before a conviction included."""

    segments = 0

    def run(self, function: Callable, *arguments: object, **options: object):
        result = super().run(function, *arguments, **options)
        with self._turn:
            if function in (replay_sample, screen_sample):
                self.segments += 1
            elif function is replay:
                asked = arguments[2]
                stop = result.segment + 1 if isinstance(result, Mismatch) else asked.stop
                self.segments += stop - asked.start
            elif function is replay_pipeline:
                self.segments += sum(task.spec.recipe.segments for task in arguments[0])
        return result


@dataclass(frozen=True)
class Work:
    """What one pipeline's trainers hold at the end of a round."""

    deliveries: Sequence[Delivery]
    blobs: Blobs


class Arena:
    """One prepared job, and the validator's bench."""

    def __init__(self, job: Job, execution_version: int = EXECUTION_VERSIONS[-1]) -> None:
        vaults: dict[str, MemoryBlobs] = defaultdict(MemoryBlobs)
        target = Target(job.pipelines, execution_version=execution_version)
        prepared = prepare(job, target, vaults.__getitem__)
        self.spec, self.notice, self.start = prepared.spec, prepared.notice, prepared.model_digest
        self.pipelines = range(job.pipelines)
        self.models, self.folds = vaults[MODELS], vaults[FOLDS]
        self.shards = {pipeline: vaults[shard_name(pipeline)] for pipeline in self.pipelines}
        plan = plan_for(self.spec, job.stages, [Machine(2**60, 1)] * job.stages)
        self.cuts = tuple(stage.stop for stage in plan.stages)
        self.executor = MeteredExecutor()
        self._numerics: dict[Probe, Numerics] = {}

    def task(self, round: int, model: Digest, pipeline: int, stage: int, work: Blobs) -> Task:
        """For a stage that starts the round with a fresh optimizer."""
        assignment = Assignment(round, pipeline, stage, self.cuts, model)
        return Task(self.spec, assignment, self.models, self.shards[pipeline], work)

    def numerics(self, pipeline: int, stage: int) -> Numerics:
        """What a trainer on this machine declares when it is hired."""
        probe = mode_of(self.spec).placement.probe(Seat("", pipeline, stage), self.cuts)
        if probe not in self._numerics:
            digest = self.executor.run(run_probe, self.spec, probe, "cpu")
            self._numerics[probe] = Numerics(self.executor.profile, digest)
        return self._numerics[probe]

    def change(self, parts: Mapping[int, Digest], blobs: Blobs) -> Tensors:
        """An update's tensors."""
        spec = self.spec
        decoded = (
            decode_part(spec.parts[number], digest, blobs, spec.recipe.compression)
            for number, digest in parts.items()
        )
        return {name: tensor for part in decoded for name, tensor in part.items()}

    def deal(self, rows: Sequence[Sequence[Tensor]]) -> None:
        """Give each pipeline these columns, in place of its even share of the job's rows."""
        names, shards = [column.name for column in self.spec.program.columns], []
        self.shards = {pipeline: MemoryBlobs() for pipeline in self.pipelines}
        for pipeline, columns in zip(self.pipelines, rows, strict=True):
            writer = ShardWriter(self.shards[pipeline])
            writer.add(dict(zip(names, columns, strict=True)))
            shards.append(writer.finish())
        self.spec = structs.replace(self.spec, shards=tuple(shards))


@dataclass(frozen=True)
class Past:
    """What a chain and a validator remember of a job's closed attempts."""

    standing: tuple[ClosedRound, ...] = ()
    last_report: Report | None = None
    convicted: frozenset[Address] = frozenset()
    attempts: tuple[int, ...] = ()
    """The round of each."""
    model: Digest | None = None

    def after(self, closed: ClosedRound) -> "Past":
        report, standing, model = closed.report, self.standing, closed.report.model
        if report.advanced:
            standing += (closed,)
        elif report.rollback:
            model = self.round(report.rollback.round).context.attempt.start_model
            standing = tuple(c for c in standing if c.context.attempt.round < report.rollback.round)
        convicts = {each.address for each in report.findings if each.verdict is Verdict.FRAUD}
        attempts = (*self.attempts, closed.context.attempt.round)
        return Past(standing, report, self.convicted | convicts, attempts, model)

    @property
    def next_round(self) -> int:
        report, last = self.last_report, self.attempts[-1]
        return report.rollback.round if report.rollback else last + report.advanced

    def round(self, number: int) -> ClosedRound | None:
        return next((each for each in self.standing if each.context.attempt.round == number), None)


class Trainers:
    """The judge's `EvidenceSource`. A blob reaches the validator only when it is asked for."""

    def __init__(self, inbox: Blobs, past: Past | None = None) -> None:
        self.held: dict[Address, Blobs] = {}
        self.quiet: set[Address] = set()
        """These are awake and answer a challenge, but open nothing."""
        self.offline: set[Address] = set()
        """These hear nothing."""
        self.challenged: list[Address] = []
        self.past = past or Past()
        self.can_roll_back = True
        self.rounds_of_time = math.inf
        """How many earlier rounds the judge has the time to replay."""
        self._inbox = inbox

    def request(self, seat: Seat, digests: Collection[Digest]) -> bool:
        if seat.address not in self.quiet | self.offline:
            held = self.held[seat.address]
            for digest in digests:
                if digest in held:
                    self._inbox.put(held.get(digest))
        return all(digest in self._inbox for digest in digests)

    def refused(self, seat: Seat) -> bool:
        return seat.address not in self.offline

    def challenge(self, seat: Seat, digests: Collection[Digest]) -> bool:
        if seat.address not in self.challenged:
            self.challenged.append(seat.address)
        self.request(seat, digests)
        return seat.address not in self.offline

    def retain(self, digests: Collection[Digest]) -> None:
        pass

    def earlier_round(self, number: int) -> ClosedRound | None:
        return self.past.round(number)

    def history(self) -> History:
        past = self.past
        standing = tuple(each.context.attempt for each in past.standing)
        median = past.standing[-1].report.median_norm if standing else None
        return History(standing, past.last_report, past.convicted, self.can_roll_back, median)

    def has_time(self) -> bool:
        self.rounds_of_time -= 1
        return self.rounds_of_time >= 0


class Attempt:
    """One attempt at a round: `train` each pipeline, `hand_in` its work, then `judge`.

    `hires` counts how often each seat, by pipeline and stage, has been filled anew, which gives it
    a new address. `seed` fixes the validator's secret and, apart from it, the cheats' own choices.
    """

    def __init__(
        self,
        arena: Arena,
        round: int = 1,
        model: Digest | None = None,
        hires: Mapping[tuple[int, int], int] = {},
        seed: int = 0,
        past: Past | None = None,
    ) -> None:
        self.arena, self.seed, self.hires = arena, seed, Counter(hires)
        number = past.attempts.count(round) + 1 if past else 1
        label = f"secret {seed} {round}" + f" {number}" * (number > 1)
        self.secret = bytes.fromhex(digest_of(label.encode()))
        self.wallets: dict[Address, Wallet] = {}
        self.deliveries: dict[Address, Delivery] = {}
        pipelines = tuple(map(self._staff, arena.pipelines))
        model, promise = model or arena.start, hash_secret(self.secret)
        state = AttemptState(round, number, pipelines, model, promise, 0, 0, STAMP)
        stores = self._stores(MemoryBlobs())
        self.context = RoundContext(DOMAIN, 1, arena.notice, arena.spec, state, stores)
        self.trainers = Trainers(stores.artifacts, past)
        if before := self.trainers.earlier_round(round - 1):
            self.amend(previous_updates=previous_updates(before.context.attempt, pipelines))
        self._kept: dict[int, dict[Address, Blobs]] = {}
        """By round, what each trainer held at its end."""

    def close(self, report: Report) -> ClosedRound:
        """The attempt as a validator keeps it: with only the evidence that an appeal needs."""
        verdicts = {each.address: each.verdict for each in report.findings}
        reasons = {each.address: each.reason for each in report.findings}
        loss = report.score.loss if report.score else None
        outcome = self.secret, report.model, "", report.advanced, loss, verdicts, reasons, STAMP
        challenges = {
            address: Challenge((), 0, STAMP, None if address in self.trainers.offline else "")
            for address in self.trainers.challenged
        }
        undoes = report.rollback and Rollback(report.rollback.round, report.rollback.seat)
        self.amend(outcome=Outcome(*outcome, undoes), challenges=challenges)
        kept, inbox = MemoryBlobs(), self.context.stores.artifacts
        digests = list(report.rollback.carried if report.rollback else ())
        for each in report.findings:
            if each.delivery:
                digests += [each.delivery, *each.evidence(self.deliveries[each.address])]
        for digest in digests:
            kept.put(inbox.get(digest))
        context = replace(self.context, stores=self._stores(kept))
        return ClosedRound(context, dict(self.deliveries), report)

    def following(self, report: Report) -> "Attempt":
        """The attempt that a network would open next, with a new trainer for each convict."""
        past, state = self.trainers.past.after(self.close(report)), self.context.attempt
        lost = Counter((s.pipeline, s.stage) for s in state.seats if s.address in past.convicted)
        attempt = Attempt(
            self.arena, past.next_round, past.model, self.hires + lost, self.seed, past
        )
        ended = {state.round: dict(self.trainers.held)} if report.advanced else {}
        attempt._kept = self._kept | ended
        return attempt

    def seat(self, pipeline: int, stage: int = 0) -> Seat:
        return self.context.group(pipeline)[stage]

    def train(
        self,
        pipeline: int,
        attack: str | None = None,
        *,
        stage: int = 0,
        peers: Sequence[Tensors] = (),
        numerics: Numerics | None = None,
    ) -> Work:
        """Run a pipeline, with the trainer of `stage` making `attack` if there is one."""
        arena, state = self.arena, self.context.attempt
        group, scope = self.context.group(pipeline), self.context.scope(pipeline)
        carried = [seat.address for seat in group if self.context.previous_update(seat)]
        blobs = JoinedBlobs(MemoryBlobs(), *(self._kept[state.round - 1][a] for a in carried[:1]))
        luck = derive_seed("cheat", self.seed, state.round, pipeline)
        rounds = []
        for seat in group:
            task = replace(self.context.task(seat), artifacts=blobs, carried=blobs)
            hostile = attack and seat.stage == stage
            rounds.append(ROUNDS[attack](task, "cpu", peers, luck) if hostile else StageRound(task))
        deliveries = record_pipeline(
            rounds,
            [numerics or arena.numerics(pipeline, seat.stage) for seat in group],
            lambda sent: Envelope.sign(sent, scope, self.wallets[group[sent.sender].address]),
        )
        return Work(deliveries, blobs)

    def hand_in(self, pipeline: int, work: Work) -> None:
        """Commit to a pipeline's work and upload its update, as its server and trainers would."""
        for seat, delivery in zip(self.context.group(pipeline), work.deliveries, strict=True):
            commitments = self.context.attempt.commitments | {
                seat.address: self.sign(seat, delivery)
            }
            self.amend(commitments=commitments)
            self.deliveries[seat.address] = delivery
            self.trainers.held[seat.address] = work.blobs
            for digest in delivery.update.digests:
                self.context.stores.artifacts.put(work.blobs.get(digest))
        server = self.context.attempt.pipelines[pipeline].server
        self.amend(delivered=self.context.attempt.delivered | {server})

    def sign(self, seat: Seat, delivery: Delivery) -> SignedCommitment:
        return self.context.commitment(seat, delivery).sign(DOMAIN, self.wallets[seat.address])

    def amend(self, **changes: object) -> None:
        """Change what the chain holds about the attempt."""
        self.context = replace(
            self.context, attempt=structs.replace(self.context.attempt, **changes)
        )

    def judge(self) -> Report:
        self.amend(sealed=STAMP)
        with closing(Judge(self.context, self.secret, self.arena.executor)) as judge:
            return judge.decide(self.context.attempt, self.deliveries, self.trainers, {})

    def _stores(self, inbox: Blobs) -> Stores:
        arena, carried = self.arena, JoinedBlobs(MemoryBlobs(), inbox)
        return Stores(arena.models, inbox, arena.shards, arena.folds, carried)

    def _staff(self, pipeline: int) -> PipelineState:
        cuts, hires = self.arena.cuts, self.hires
        wallets = [wallet_of("trainer", pipeline, n, hires[pipeline, n]) for n in range(len(cuts))]
        self.wallets |= {wallet.address: wallet for wallet in wallets}
        return PipelineState(
            pipeline,
            server=wallet_of("server", pipeline).address,
            trainers=tuple(wallet.address for wallet in wallets),
            shares_bps=split_shares([1] * len(cuts)),
            plan=encode(StagePlan(cuts)),
        )
