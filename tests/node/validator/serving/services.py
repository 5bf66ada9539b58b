"""A service on real contracts, whose validator is taken one step at a time by the chain's clock.

The coordinator, its calls and its store are real. The owner and the seats are played here.
"""

import math
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import torch
from msgspec.structs import replace

from tdml.core import digest_of, encode
from tdml.core.blobs import MemoryBlobs
from tdml.crypto.keys import Identity
from tdml.judging.report import Enrolment
from tdml.proof.profile import Profile
from tdml.proof.trace import Numerics
from tdml.protocol.metadata import ServiceNotice, StagePlan, cuts_of
from tdml.protocol.terms import BPS
from tdml.scheduling.admission import Admission
from tdml.services.job_vaults import MODELS, SPEC, JobVaults
from tdml.services.messages import JobOffer
from tdml.services.serving import OwnerNews, OwnerPoll, SeatPoll
from tdml.serving.answers import Answer, Request
from tdml.serving.evidence import Claim
from tdml.serving.replay import WrongAnswer
from tdml.serving.windows import commitment_to, next_window, round_interval_for
from tdml.storage.folder import FolderStore
from tdml.training.parts import Snapshot
from tdml_client.serving import preparation
from tdml_client.serving.served_model import ServedModel
from tdml_client.serving.settings import ServiceSettings
from tdml_node.validator.job_store import Enrolled, JobStore
from tdml_node.validator.service import ValidatorService
from tdml_node.validator.serving import membership, owner_link, roster, seat_polls
from tdml_node.validator.serving.audits import ServiceAudits
from tdml_node.validator.serving.calls import ServiceCalls
from tdml_node.validator.serving.coordinator import ServiceCoordinator
from tests.contracts.world import ADDRESS, JOB, NAME, SERVERS, TRAINERS, WALLETS, make_terms
from tests.scheduling import postings

WINDOW, ROWS, WINDOWS = 100, 1000, 8
NUMERICS = Numerics(Profile("build", "cpu", "x86_64 AVX2", 1), digest_of(b"probe"))
IDENTITY = Identity(WALLETS["validator"])


@cache
def written():
    """Two replicas of one stage, with room for a third."""
    model, blobs = torch.nn.Linear(2, 2), defaultdict(MemoryBlobs)
    settings = ServiceSettings.of(model, 2, {"max_replicas": 3, "stages": 1})
    served = ServedModel.of_module(model, torch.ones(2, 2))
    return preparation._write(served, settings, blobs.__getitem__), blobs


def accepted(world):
    """The chain once the service is accepted, and every node has applied."""
    prepared, _ = written()
    world.go_to()
    for name in SERVERS + TRAINERS:
        world[name].register(world.node(name).role, postings.trainer(name).listing)
    money = {"pipeline_wage": 2000, "validator_fee": 100, "metered_bps": 9000}
    shape = {"rounds": WINDOWS, "pipelines": 3, "servers_commit": True, "judge_timeout": 600}
    shape |= {"round_interval": round_interval_for(WINDOW)}
    terms = make_terms(spec=prepared.spec_digest, model=prepared.model_digest, **money, **shape)
    service = ServiceNotice(window_seconds=WINDOW, rows_per_window=ROWS, replicas=2)
    world.client.post(terms, terms.min_budget, encode(replace(prepared.notice, service=service)))
    world.accept()
    world.apply()
    return world.chain.snapshot()


class Watch:
    """Nothing happens while it waits."""

    def __init__(self, world):
        self._world, self._started = world, world.chain.now

    @property
    def ledger(self):
        return self._world.ledger

    @property
    def steady_seconds(self):
        return self.now() - self._started

    def now(self):
        return self._world.chain.now

    def passed(self, deadline, grace_seconds=5):
        return self.now() >= deadline and self.steady_seconds >= grace_seconds

    def wait(self, predicate, timeout=None, until=None):
        return predicate()

    def note_lapse(self):
        self._started = self.now()

    def notify(self):
        pass

    def catch_up(self):
        pass

    refresh = catch_up


class Audits(ServiceAudits):
    """The test says whose samples wait, and whose answer was wrong."""

    waiting_for = frozenset()

    def pending(self, seats=None):
        return any(seats is None or each in seats for each in self.waiting_for)

    def find_wrong(self, name):
        answer = Answer(JOB, 7, 1, (1,), 0, digest_of(b""), digest_of(b"rows"), digest_of(b"lie"))
        claim = Claim(answer.sign(self._node.contracts.domain, WALLETS[name]), NUMERICS)
        self._convict(ADDRESS[name], WrongAnswer(claim, b"rows"))


class Coordinator(ServiceCoordinator):
    def new_audits(self):
        return Audits(self.service, self.id, executor=None)


class Service:
    def __init__(self, world, snapshot, folder, monkeypatch):
        self.world, self.domain = world.go_to(), world.reader.domain
        world.chain.restore(snapshot)
        now = SimpleNamespace(monotonic=self._now, time_ns=lambda: self._now() * 10**9)
        for module in (membership, owner_link, roster, seat_polls):
            monkeypatch.setattr(module, "time", now)
        monkeypatch.setattr(Admission, "why_not", lambda *_: None)
        monkeypatch.setattr(world.chain, "is_dev_chain", True, raising=False)
        self.down = set()
        """The names of those who do not poll. The owner's is "client"."""
        self.wants, self.drains, self.failing, self.news = 2, True, (), OwnerNews(0)
        self.owner_tallies, self.seat_tallies, self.staffs = {}, {}, True
        self.sent, self.just_before_turns = [], []
        """The validator's calls that were mined; what comes ahead of each of its next turns."""
        self._store = FolderStore(folder, synced=False)
        self._upload()
        self.restart()

    @property
    def job(self):
        return self.world.job

    @property
    def audits(self):
        return self.coordinator.turns.roster.audits

    @property
    def serving(self):
        """The pipelines that the owner may send batches to."""
        return [replica.pipeline for replica in self.news.replicas]

    @property
    def window(self):
        """The open one's number and pipelines."""
        window = self.job.current
        return window and (window.round, [each.index for each in window.pipelines])

    def names(self, pipeline):
        return [NAME[seat.address] for seat in self.job.pipelines[pipeline].seats]

    def restart(self):
        world = self.world
        node = SimpleNamespace(
            address=ADDRESS["validator"],
            contracts=world.validator,
            watch=Watch(world),
            job=lambda _: world.job,
            send=self._send,
            identity=IDENTITY,
            deployment="",
            store=self._store,
            settings=SimpleNamespace(bind="", presigned_urls=False),
        )
        service = ValidatorService(node, JobStore(self._store, IDENTITY, 2**30), executor=None)
        self.coordinator = Coordinator(service, JOB)
        self.coordinator.take_up()
        self.calls = ServiceCalls(service, {JOB: self.coordinator})

    def tally(self, pipeline, rows, signer="client"):
        return Request(JOB, pipeline, 0, 0, digest_of(b""), rows).sign(self.domain, WALLETS[signer])

    def step(self, seconds=0):
        """So much time passes, those who are up poll, and the validator takes one step."""
        self.world.chain.now += seconds
        self._play_seats()
        self._play_owner()
        self.coordinator.step()
        self._play_owner()

    def run(self, until, seconds=1, most_steps=60):
        steps = 0
        while not until():
            assert (steps := steps + 1) <= most_steps, f"At {self.window}, after {self.sent}."
            self.step(seconds)

    def finish_window(self):
        left = self.job.current.opened.timestamp + WINDOW - self._now()
        self.step(max(0, math.ceil(left)))

    def _play_seats(self):
        for pipeline in self.job.pipelines if self.job.running else ():
            hired = [a for a, role in self.job.applicants.items() if role == "trainer"]
            if pipeline.server and not pipeline.staffed and hired and self.staffs:
                plan = encode(StagePlan((len(written()[0].spec.blocks),)))
                self.world[NAME[pipeline.server]].staff(JOB, pipeline.index, hired[:1], [BPS], plan)
        job = self.job
        held = self.coordinator.service.job_store.job(job)
        for seat in job.seats if job.running else ():
            pipeline, wallet = job.pipelines[seat.pipeline], WALLETS[NAME[seat.address]]
            if NAME[seat.address] in self.down or not pipeline.staffed:
                continue
            if seat.role == "trainer" and not held.is_enrolled(job, seat):
                enrolment = Enrolment.sign(NUMERICS, self.domain, JOB, wallet)
                held.enrol(seat.address, Enrolled(cuts_of(pipeline), seat.stage, enrolment))
            signed = commitment_to(job, seat, *next_window(job)).sign(self.domain, wallet)
            poll = SeatPoll(JOB, self.seat_tallies.get(seat.pipeline), signed)
            self.calls._poll_as_seat(seat.address, poll)

    def _play_owner(self):
        if "client" not in self.down and self.job.running:
            seen, tallies = self.news.version, tuple(self.owner_tallies.values())
            poll = OwnerPoll(JOB, self.wants, seen, seen * self.drains, tallies, self.failing)
            self.news = self.calls._poll_as_owner(ADDRESS["client"], poll)

    def _send(self, call, *arguments):
        if call.__name__ == "turn_window" and self.just_before_turns:
            self.just_before_turns.pop(0)()
        call(*arguments)
        self.sent.append(call.__name__)

    def _upload(self):
        (prepared, blobs), job = written(), self.job
        keys = JobVaults.create(self._store, 0).encrypt(IDENTITY.sealing_key, job.terms.spec)
        store = JobStore(self._store, IDENTITY, 2**30)
        store.receive(job.client, JobOffer(job.terms.spec, keys, 2**20))
        store.adopt(job, {})
        vaults = store.job(job).vaults
        vaults[SPEC].put(encode(prepared.spec))
        for digest in (job.model, *Snapshot.read(job.model, blobs[MODELS]).digests):
            vaults[MODELS].put(blobs[MODELS].get(digest))

    def _now(self):
        return self.world.chain.now
