"""Gradient mode against peers that crash or cheat: the real round code and judge, in memory."""

import contextlib
from dataclasses import replace

import pytest
import torch
from msgspec import structs

from benchmarks.byzantine.arena import DOMAIN, STAMP, Trainers, wallet_of
from tdml.core import encode
from tdml.core.blobs import MemoryBlobs
from tdml.core.tensors import pack, unpack
from tdml.judging.audit import Auditor, StoredEvidence
from tdml.judging.context import RoundContext, Stores
from tdml.judging.judge import Judge
from tdml.modes import work_for
from tdml.modes.parameter_server.server import GradientServer
from tdml.modes.parameter_server.trainer import GradientTrainer
from tdml.proof.executor import InlineExecutor
from tdml.proof.pipeline import record_pipeline
from tdml.proof.probe import run_probe
from tdml.proof.trace import Envelope, Numerics
from tdml.protocol.commitment import hash_secret
from tdml.protocol.metadata import StagePlan
from tdml.protocol.reasons import Reason
from tdml.protocol.state import AttemptState, PipelineState
from tdml_client.preparation import Target, prepare
from tests.end_to_end.jobs import small_job

TRAINERS = 3


class Round:
    """Three trainers, at places 0 to 2, and then the servers. `kinds` replaces some by place."""

    def __init__(self, kinds=None, servers=1, **settings):
        self.held, self.executor = MemoryBlobs(), InlineExecutor()
        job = small_job(mode="gradient", pipelines=TRAINERS, servers=servers, **settings)
        shared = MemoryBlobs()
        prepared = prepare(job, Target(TRAINERS), lambda _: shared)
        self.wallets = [wallet_of("peer", place) for place in range(TRAINERS + servers)]
        pipelines = tuple(self._pipeline(n, servers, prepared.spec) for n in range(servers))
        attempt = AttemptState(
            1, 1, pipelines, prepared.model_digest, hash_secret(bytes(32)), 0, 0, STAMP
        )
        stores = Stores(shared, self.held, dict.fromkeys(range(TRAINERS), shared), shared)
        self.context = context = RoundContext(
            DOMAIN, 1, prepared.notice, prepared.spec, attempt, stores
        )
        self.seats = context.group(0)
        probe = self.executor.run(run_probe, context.spec, context.probe(self.seats[0]), "cpu")
        works = [
            (kinds or {}).get(n, work_for)(context.task(s), "cpu") for n, s in enumerate(self.seats)
        ]
        self.deliveries = record_pipeline(
            works,
            [Numerics(self.executor.profile, probe)] * len(works),
            lambda sent: Envelope.sign(sent, context.scope(0), self.wallets[sent.sender]),
        )

    def _pipeline(self, number, servers, spec):
        trainers = tuple(each.address for each in self.wallets[number:TRAINERS:servers])
        return PipelineState(
            number,
            server=self.wallets[TRAINERS + number].address,
            trainers=trainers,
            shares_bps=(1,) * len(trainers),
            plan=encode(StagePlan((spec.blocks[-1].stop,) * len(trainers))),
        )

    def judge(self, absent=(), secret=bytes(32)):
        context, inbox, commitments, self.handed_in = self.context, MemoryBlobs(), {}, {}
        evidence_source = Trainers(inbox)
        for place, (seat, delivery) in enumerate(zip(self.seats, self.deliveries, strict=True)):
            if place not in absent:
                signed = context.commitment(seat, delivery).sign(DOMAIN, self.wallets[place])
                commitments[seat.address], self.handed_in[seat.address] = signed, delivery
                evidence_source.held[seat.address] = self.held
                evidence_source.request(seat, delivery.update.digests)
        servers = frozenset(commitments) & {each.server for each in context.attempt.pipelines}
        sealed = structs.replace(
            context.attempt, commitments=commitments, delivered=servers, sealed=STAMP
        )
        context = replace(context, attempt=sealed, stores=replace(context.stores, artifacts=inbox))
        with contextlib.closing(Judge(context, secret, self.executor)) as judge:
            return judge.decide(sealed, self.handed_in, evidence_source, {})

    def reasons(self, report):
        return [report.finding(seat.address).reason for seat in self.seats]


class Tapped:
    """A line on which some calls are replaced."""

    def __init__(self, line, **calls):
        self._line = line
        self.__dict__.update(calls)

    def __getattr__(self, name):
        return getattr(self._line, name)


class CrowdingTrainer(GradientTrainer):
    """It pushes zeros for the whole round in its first segment, so that the others replay."""

    def run_segment(self, segment, link):
        def send(receiver, message):
            link.send(receiver, {k: 0 * v if k.startswith("g/") else v for k, v in message.items()})

        super().run_segment(self.task.spec.recipe.segments - 1, Tapped(link, send=send))


def test_forging_every_gradient_is_caught_whichever_segment_is_drawn():
    played, drawn = Round({0: CrowdingTrainer}, steps_per_round=10), set()
    for number in range(4):
        report = played.judge(secret=bytes([number]) * 32)
        drawn.update(report.finding(played.seats[0].address).sampled)
        assert played.reasons(report) == [Reason.REPLAY_MISMATCH, *[Reason.PIPELINE_SPOILT] * 3]
    assert drawn - {0}


class FinishedTrainer(GradientTrainer):
    """It claims that the round was over in its first segment, so that the rest are empty."""

    def run_segment(self, segment, link):
        self._finished = True


def test_a_trainer_that_sits_the_round_out_is_caught_whichever_segment_is_drawn():
    played = Round({0: FinishedTrainer}, steps_per_round=10, backup_workers=1)
    played.judge()
    auditor = Auditor(played.context, played.handed_in, played.executor, StoredEvidence())
    found = {auditor.audit(played.seats[0], [segment]).failure for segment in range(10)}
    assert found == {Reason.REPLAY_MISMATCH}


def test_every_leaf_of_a_trainer_and_of_a_server_binds_its_gradients():
    digests = [leaf.gradients for each in Round().deliveries for leaf in each.leaves[1:]]
    assert len(set(filter(None, digests))) == len(digests) == 4 * (TRAINERS + 1)


def test_honest_trainers_have_no_more_replayed_than_was_drawn():
    report = (played := Round(steps_per_round=10)).judge()
    assert report.advanced
    for finding in (report.finding(seat.address) for seat in played.seats[:TRAINERS]):
        assert len(finding.sampled) == 1 and finding.audit.replayed == finding.sampled


def spoiling(spoil, field, part=0):
    class SpoilingServer(GradientServer):
        def write_update(self, blobs):
            update = super().write_update(blobs)
            honest, number = getattr(update, field), part % len(self.task.spec.parts)
            spoilt = blobs.put(pack(spoil(unpack(self.task.artifacts.get(honest[number])))))
            return structs.replace(update, **{field: honest | {number: spoilt}})

    return SpoilingServer


@pytest.mark.parametrize(
    "server",
    [
        spoiling(lambda state: {k: v[:1] for k, v in state.items()}, "optimizer_state"),
        spoiling(lambda state: {k: v / 0 for k, v in state.items()}, "optimizer_state"),
        spoiling(lambda weights: {}, "parts"),
    ],
    ids=["misshapen state", "infinite state", "no weights"],
)
def test_a_spoilt_update_convicts_its_server_unsampled_and_though_a_trainer_is_missing(server):
    played = Round({TRAINERS: server}, audit_rate=0)
    report = played.judge(absent=[2])
    assert not report.advanced
    assert played.reasons(report)[TRAINERS] is Reason.REPLAY_MISMATCH


def test_weights_that_make_scoring_raise_convict_their_server():
    def loss(scores, labels):
        return torch.nn.functional.binary_cross_entropy(scores[:, 0] / 100 + 0.5, labels / 2)

    huge = spoiling(lambda held: {k: v + 1e6 for k, v in held.items()}, "parts", part=-1)
    played = Round({TRAINERS: huge}, audit_rate=0, loss=loss)
    assert played.reasons(played.judge())[TRAINERS] is Reason.REPLAY_MISMATCH


def test_a_round_that_lost_a_server_replays_from_its_evidence_alone():
    played = Round(servers=3)
    report, kept = played.judge(absent=[TRAINERS]), MemoryBlobs()
    assert report.advanced
    for address, delivery in played.handed_in.items():
        for digest in report.finding(address).evidence(delivery):
            kept.put(played.held.get(digest))
    context = replace(played.context, stores=replace(played.context.stores, artifacts=kept))
    auditor = Auditor(context, played.handed_in, played.executor, StoredEvidence())
    for seat in (played.seats[0], played.seats[-1]):
        found = auditor.audit(seat, range(4))
        assert (found.failure, found.replayed) == (None, (0, 1, 2, 3))


class CutOffServer(GradientServer):
    """It cannot reach the leader, which all the others can."""

    def run_segment(self, segment, link):
        def receive_any(senders):
            return (TRAINERS, None) if TRAINERS in senders else link.receive_any(senders)

        super().run_segment(segment, Tapped(link, receive_any=receive_any))


def test_a_server_that_alone_loses_the_leader_learns_the_log_from_the_next():
    cut, whole = Round({TRAINERS + 2: CutOffServer}, servers=3), Round(servers=3)
    assert cut.deliveries[-1].update == whole.deliveries[-1].update


class PaddingTrainer(GradientTrainer):
    def run_segment(self, segment, link):
        def send(receiver, message):
            junk = {"g/junk": torch.zeros(1), "rows/0.bias": torch.zeros(0, dtype=torch.int64)}
            link.send(receiver, message | junk | {"junk": torch.zeros(1)})

        super().run_segment(segment, Tapped(link, send=send))


def test_a_server_keeps_nothing_of_a_message_that_it_has_not_checked():
    padded, plain = Round({0: PaddingTrainer}), Round()
    states = [[leaf.state for leaf in each.deliveries[-1].leaves[1:]] for each in (padded, plain)]
    assert states[0] == states[1]


@pytest.mark.parametrize("pushes", [0, 10**6], ids=["pulls", "stale pushes"])
def test_a_server_gives_up_on_a_trainer_that_floods_it(pushes):
    class FloodingTrainer(GradientTrainer):
        def run_segment(self, segment, link):
            def send(receiver, message):
                for _ in range(50):
                    link.send(receiver, message | {"header": torch.tensor([pushes, -1, 1])})

            if segment == 0:
                with contextlib.suppress(StopIteration):
                    super().run_segment(
                        0, Tapped(link, send=send, receive_any=lambda _: next(iter(())))
                    )

    server = Round({0: FloodingTrainer}).deliveries[-1]
    assert 0 < sum(each.message.sender == 0 for each in server.received) <= 6
