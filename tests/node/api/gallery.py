"""One chain with a job of each mode, each ruling and each ending."""

from tdml.chain.ledger import Ledger
from tdml.chain.upgrades import upgrade
from tdml.core import digest_of, encode
from tdml.protocol.metadata import GradientNotice, Notice, ServiceNotice
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Role
from tests.contracts.world import (
    ADDRESS,
    PANEL,
    REPORT,
    SECRET,
    SERVERS,
    TRAINERS,
    WITH_PANEL,
    WITH_QUORUM,
    addresses,
    make_terms,
)
from tests.node.api.live import MONEY, LiveWorld, listing

ETHER = 10**18
USUAL = MONEY | {"validator_bond": 6 * ETHER, "panel_fee": 10**14, "appeal_bond": 3 * 10**14}
ASK = 6 * 10**16
LONG_ROUNDS = 23
CODED = GradientNotice(
    trainers=3, replicas=2, synchronous=True, backup_workers=1, coding="coset:diagonal:2"
)
STALE = GradientNotice(trainers=3, replicas=2, synchronous=False, max_staleness=4)
SERVICE = ServiceNotice(window_seconds=60, rows_per_window=5000, replicas=1)

ALONE = {"s0": ("t0",)}
PAIR = {"s0": ("t0",), "s1": ("t2",)}
THREE = {"s0": ("t0", "t1"), "s1": ("t2",)}


def notice(name, **changes):
    """What a client writes by default, in execution version 2 if it names a mode."""
    usual = {"stages": 1, "memory_bytes": 1 << 28, "replay": "exact", "audit_rate": 0.1}
    usual |= {"aggregator": "top-k", "top_k": 1, "outer_momentum": 0.0}
    usual |= {"execution_version": 2} if "mode" in changes else {}
    return encode(Notice(name=name, **usual | changes))


class Gallery(LiveWorld):
    """`numbers` has each job by its name."""

    def __init__(self, rpc_url):
        super().__init__(rpc_url)
        self.turn_to(upgrade(self.owner).address)
        self.numbers, self._ledger, self._next_block = {}, Ledger(self.reader.deployment), 0
        for name in ("validator", "standby", *PANEL):
            self.owner.admit(ADDRESS[name])
            self[name].register(Role.VALIDATOR, listing("AMD EPYC 7763"), 99 * ETHER)
        for name in SERVERS[:2] + TRAINERS[:3]:
            role = Role.SERVER if name in SERVERS else Role.TRAINER
            self[name].register(role, listing("Apple M2"), 9 * ETHER)
        for play in (self.modes, self.endings, self.rulings):
            play()

    @property
    def ledger(self):
        head = self.connection.head().number
        if head >= self._next_block:
            for log in self.connection.logs(self.reader.addresses, self._next_block, head):
                self._ledger.apply(log)
            self._next_block = head + 1
        return self._ledger

    def begin(self, name, seats=None, said=None, **changes):
        """Post a job. With `seats`, which gives each server's trainers, accept and staff it."""
        shape = {"rounds": 4, "pipelines": len(seats or ALONE), "validator_bond": ETHER * 2}
        terms = make_terms(**USUAL | shape | changes)
        said = said if isinstance(said, bytes) else notice(name, **said or {"mode": "local-steps"})
        self.client.post(terms, terms.min_budget + ETHER // 2, said)
        self.job_id = self.numbers[name] = max(self.ledger.jobs)
        if not seats:
            return
        self.accept()
        for server, trainers in seats.items():
            self[server].apply(self.job_id)
            for trainer in trainers:
                self[trainer].apply(self.job_id, ASK)
        self.validator.hire_servers(self.job_id, enumerate(addresses(*seats)))
        for index, (server, trainers) in enumerate(seats.items()):
            shares = [10_000 // len(trainers)] * len(trainers)
            self[server].staff(self.job_id, index, addresses(*trainers), shares)

    def play(self, loss=0.5, *, model=None, usual=Reason.AGGREGATED, rollback=None, **reasons):
        """One round. As the validator does, it fails where no pipeline is left to count."""
        self.open()
        self.commit()
        attempt = self.job.current
        given = {seat.address: usual for seat in attempt.seats}
        given |= {ADDRESS[name]: reason for name, reason in reasons.items()}
        verdicts = {seat: reason.verdict for seat, reason in given.items()}
        advance = usual in (Reason.AGGREGATED, Reason.SERVED)
        model = model or digest_of(b"model %d" % attempt.round)
        said = (SECRET, model, REPORT, advance, loss, verdicts, given)
        self.acting_validator.close_round(self.job_id, *said, rollback=rollback)

    def keep_model(self, **given):
        self.play(None, model=self.job.model, **given)

    def modes(self):
        staged = {"mode": "local-steps", "stages": None, "memory_bytes": 0, "extends": 1}
        self.begin("staged", THREE, staged, **WITH_QUORUM)
        self.play(0.9, s1=Reason.NOT_SELECTED, t2=Reason.NOT_SELECTED)
        self.open()
        self.commit_in_time()
        self.leave_behind(0)
        self.validator.extend_deadline(self.job_id)
        self.begin("coded", THREE, {"mode": "gradient", "gradient": CODED}, servers_commit=True)
        self.play()
        self.begin("async", None, {"mode": "gradient", "gradient": STALE}, servers_commit=True)
        self.begin("map", PAIR, {"mode": "predict"})
        self.keep_model()
        self.open()
        private = {"dataset": "visits", "audit_rate": 0.0, "epsilon": 3.0, "delta": 1e-5}
        self.begin("federated", PAIR, {"mode": "federated", **private})
        self.play()
        metered = {
            "pipelines": 3,
            "servers_commit": True,
            "metered_bps": 9000,
            "round_interval": 30,
        }
        self.begin("service", ALONE, {"mode": "serve", "service": SERVICE}, **metered)
        self.keep_model(usual=Reason.SERVED)
        self.open()
        self.commit()
        self.begin("old map", ALONE, notice("old map"))
        self.keep_model()
        self.begin("old gradient", None, notice("old gradient"), servers_commit=True)
        self.begin("old and new", None, notice("old and new"))
        self.begin("future", None, {"mode": "distil"})
        self.begin("junk", None, b"junk")

    def endings(self):
        unsized = {"mode": "local-steps", "stages": 2, "memory_bytes": 0}
        self.begin("cancelled", None, unsized)
        self.accept()
        self.s0.apply(self.job_id)
        self.validator.hire_servers(self.job_id, [(0, ADDRESS["s0"])])
        self.s0.request_trainers(self.job_id, 0)
        self.t0.apply(self.job_id)
        self.settle()
        self.begin("closed", None, {"mode": "serve", "service": SERVICE})
        self.client.cancel(self.job_id)
        self.begin("expired", ALONE)
        self.open()
        self.commit()
        self.pass_deadline()
        self.stranger.wind_up(self.job_id)
        self.begin("failed", ALONE, max_attempts=1, **WITH_PANEL)
        self.play(None, usual=Reason.NON_FINITE)
        self.begin("taken over", ALONE, standby=ADDRESS["standby"], standby_fee=10**15)
        self.pass_deadline()
        self.standby.take_over(self.job_id)

    def rulings(self):
        cheats = {"t2": Reason.REPLAY_MISMATCH, "s1": Reason.PIPELINE_SPOILT}
        self.begin("long", PAIR, rounds=LONG_ROUNDS, validator_bond=6 * ETHER)
        self.play(1.0, **cheats)
        for done in range(1, LONG_ROUNDS):
            self.play(1 / (1 + done))

        self.begin("rolled back", PAIR)
        self.play(0.9)
        self.play(0.7)
        forged = {"rollback": (1, ADDRESS["t2"]), "t2": Reason.FORGED_ROUND}
        self.play(None, usual=Reason.ROLLED_BACK, **forged)
        self.play(0.8)

        self.begin("three convictions", THREE, **WITH_PANEL)
        self.play(None, usual=Reason.PIPELINE_SPOILT, **dict.fromkeys(TRAINERS[:3], cheats["t2"]))
        for name, votes in (("t0", ["upheld"] * 3), ("t1", [None] * 3), ("t2", None)):
            self[name].appeal(self.job_id, 1, 1, ADDRESS[name])
            if votes:
                self.hear(*votes)

        # Last, since a convicted validator can take no more jobs.
        self.begin("overturned", PAIR, **WITH_PANEL)
        self.play(**cheats)
        self.t2.appeal(self.job_id, 1, 1, ADDRESS["t2"])
        self.hear(*["overturned"] * 3)
