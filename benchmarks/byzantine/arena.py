"""A job's rounds in memory: the product's round code and judge, with no chain and no sockets.

The robustness benchmark and tests/judging both play here. The judge gets what a validator gets:
commitments, traces, updates, and through `Trainers` the blobs that it asks for.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache

from msgspec import structs
from torch import Tensor

from tdml.core import Digest, derive_seed, digest_of, encode
from tdml.core.blobs import Blobs, JoinedBlobs, MemoryBlobs
from tdml.graph.planning.plan import Machine, split_shares
from tdml.judging.context import RoundContext, Stores
from tdml.judging.judge import Judge
from tdml.judging.report import Report
from tdml.judging.sources import ClosedRound
from tdml.modes import mode_of
from tdml.modes.placement import plan_for
from tdml.proof.executor import InlineExecutor
from tdml.proof.pipeline import record_pipeline
from tdml.proof.probe import Probe, run_probe
from tdml.proof.replay import Mismatch, drift, replay
from tdml.proof.trace import Delivery, Envelope, Numerics
from tdml.protocol.commitment import Domain, SignedCommitment, hash_secret
from tdml.protocol.continuity import previous_updates
from tdml.protocol.metadata import StagePlan
from tdml.protocol.state import AttemptState, Outcome, PipelineState, Seat, Stamp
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
            if function is drift:
                self.segments += 1
            elif function is replay:
                asked = arguments[2]
                stop = result.segment + 1 if isinstance(result, Mismatch) else asked.stop
                self.segments += stop - asked.start
        return result


@dataclass(frozen=True)
class Work:
    """What one pipeline's trainers hold at the end of a round."""

    deliveries: Sequence[Delivery]
    blobs: Blobs


class Arena:
    """One prepared job, and the validator's bench."""

    def __init__(self, job: Job) -> None:
        vaults: dict[str, MemoryBlobs] = defaultdict(MemoryBlobs)
        prepared = prepare(job, Target(job.pipelines), vaults.__getitem__)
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


class Trainers:
    """The judge's `EvidenceSource`. A blob reaches the validator only when it is asked for."""

    def __init__(self, inbox: Blobs) -> None:
        self.held: dict[Address, Blobs] = {}
        self.quiet: set[Address] = set()
        """These open nothing and answer nothing."""
        self.challenged: list[Address] = []
        self.closed: dict[int, ClosedRound] = {}
        self._inbox = inbox

    def request(self, seat: Seat, digests: Collection[Digest]) -> bool:
        if seat.address not in self.quiet:
            held = self.held[seat.address]
            for digest in digests:
                if digest in held:
                    self._inbox.put(held.get(digest))
        return all(digest in self._inbox for digest in digests)

    def challenge(self, seat: Seat, digests: Collection[Digest]) -> bool:
        self.challenged.append(seat.address)
        self.request(seat, digests)
        return seat.address not in self.quiet

    def earlier_round(self, number: int) -> ClosedRound | None:
        return self.closed.get(number)


class Attempt:
    """One attempt at a round: `train` each pipeline, `hand_in` its work, then `judge`.

    `hires` counts how often each pipeline has been staffed anew, which gives it new addresses.
    `seed` fixes the validator's secret and, apart from it, the cheats' own choices.
    """

    def __init__(
        self,
        arena: Arena,
        round: int = 1,
        model: Digest | None = None,
        hires: Sequence[int] = (),
        seed: int = 0,
    ) -> None:
        self.arena, self.seed = arena, seed
        self.secret = bytes.fromhex(digest_of(f"secret {seed} {round}".encode()))
        self.wallets: dict[Address, Wallet] = {}
        self.deliveries: dict[Address, Delivery] = {}
        pipelines = tuple(self._staff(p, hires[p] if hires else 0) for p in arena.pipelines)
        model, promise = model or arena.start, hash_secret(self.secret)
        state = AttemptState(round, 1, pipelines, model, promise, 0, 0, STAMP)
        inbox = MemoryBlobs()
        stores = Stores(
            arena.models, inbox, arena.shards, arena.folds, JoinedBlobs(MemoryBlobs(), inbox)
        )
        self.context = RoundContext(DOMAIN, 1, arena.notice, arena.spec, state, stores)
        self.trainers = Trainers(stores.artifacts)
        self._kept: dict[int, list[Blobs]] = {}

    def following(self, report: Report) -> "Attempt":
        """The next round, with the same trainers and the state that they hold."""
        closed, reasons = self.context, {each.address: each.reason for each in report.findings}
        self.amend(outcome=Outcome(self.secret, report.model, "", True, None, {}, reasons, STAMP))
        attempt = Attempt(self.arena, closed.attempt.round + 1, report.model, seed=self.seed)
        carried = previous_updates(self.context.attempt, attempt.context.attempt.pipelines)
        attempt.amend(previous_updates=carried)
        earlier = {closed.attempt.round: ClosedRound(self.context, self.deliveries, report)}
        attempt.trainers.closed = self.trainers.closed | earlier
        attempt._kept = {
            seat.pipeline: [self.trainers.held[seat.address]]
            for seat in closed.workers
            if seat.address in carried
        }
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
        blobs = JoinedBlobs(MemoryBlobs(), *self._kept.get(pipeline, ()))
        group, scope = self.context.group(pipeline), self.context.scope(pipeline)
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

    def _staff(self, pipeline: int, hire: int) -> PipelineState:
        cuts = self.arena.cuts
        wallets = [wallet_of("trainer", pipeline, stage, hire) for stage in range(len(cuts))]
        self.wallets |= {wallet.address: wallet for wallet in wallets}
        return PipelineState(
            pipeline,
            server=wallet_of("server", pipeline).address,
            trainers=tuple(wallet.address for wallet in wallets),
            shares_bps=split_shares([1] * len(cuts)),
            plan=encode(StagePlan(cuts)),
        )
