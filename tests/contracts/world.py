"""One deployment with a cast of nodes, and the steps of a job, for every contract test."""

import copy
from contextlib import contextmanager
from functools import cache

import pytest

from tdml.chain.contracts import Contracts, deploy
from tdml.chain.ledger import Ledger
from tdml.chain.refusals import ContractError
from tdml.core import digest_of
from tdml.protocol.commitment import SERVER_STAGE, Commitment, hash_secret
from tdml.protocol.terms import Role, Ruling, Terms, Verdict
from tdml.wallet import Wallet
from tests.chain.erc20 import deploy_token, mint
from tests.contracts.books import check_books
from tests.contracts.tester import EthTesterChain, EthTesterSender

JOB = 1
STAKE = 1_000_000
RESERVE = 28_000
BOND, VALIDATOR_BOND, PANEL_BOND, APPEAL_BOND = 50_000, 70_000, 20_000, 900
FEE, PANEL_FEE = 500, 30
MIN_TIMEOUT = 300
"""What a chain with blocks of 12 seconds gets."""
SECRET = bytes(range(32))
LATE_SECRET = bytes(range(64, 96))
REPORT = digest_of(b"report")
SALT = bytes(range(32, 64))
POOL = digest_of(b"pool")

SERVERS = ("s0", "s1", "spare_server")
TRAINERS = ("t0", "t1", "t2", "spare")
PANEL = ("p0", "p1", "p2")
SPARE_JUDGES = ("standby", "p3", "p4")
"""Registered in version 2 alone."""
CAST = ("owner", "client", "stranger", "validator", *PANEL, *SERVERS, *TRAINERS, *SPARE_JUDGES)
WALLETS = {name: Wallet(bytes.fromhex(digest_of(name.encode()))) for name in CAST}
ADDRESS = {name: wallet.address for name, wallet in WALLETS.items()}
NAME = {address: name for name, address in ADDRESS.items()}

# Pipeline 0 is s0, t0 and t1; pipeline 1 is s1 and t2. The wage is prime, so shares leave dust.
WAGE = {"s0": 1000, "t0": 2702, "t1": 6304, "s1": 1000, "t2": 9007}


def addresses(*names):
    return tuple(ADDRESS[name] for name in names)


def by_address(**values):
    return {ADDRESS[name]: value for name, value in values.items()}


WITH_PANEL = {"panel": addresses(*PANEL)}
WITH_POOL = {"panel_pool": POOL}
WITH_STANDBY = {"standby": ADDRESS["standby"], "standby_fee": 200}
WITH_QUORUM = {"quorum": 1, "late_share_bps": 5000}


def make_terms(**changes):
    usual = {
        "validator": ADDRESS["validator"],
        "spec": digest_of(b"spec"),
        "model": digest_of(b"model 0"),
        "rounds": 2,
        "pipelines": 2,
        "max_trainers": 3,
        "bond": BOND,
        "validator_bond": VALIDATOR_BOND,
        "validator_fee": FEE,
        "pipeline_wage": 10_007,
        "server_share_bps": 1000,
        "panel_fee": PANEL_FEE,
        "appeal_bond": APPEAL_BOND,
        "max_attempts": 3,
        "hire_timeout": 1000,
        "round_timeout": 2000,
        "judge_timeout": 3000,
        "challenge_timeout": 400,
        "appeal_window": 5000,
        "hearing_timeout": 6000,
    }
    return Terms(**usual | changes)


@contextmanager
def refused(name):
    with pytest.raises(ContractError) as caught:
        yield caught
    assert caught.value.name == name, str(caught.value)


class World:
    """Each name in `CAST` is an attribute: the contracts, as that party calls them."""

    job_id = JOB
    """The job that the steps act on."""

    def __init__(self, version=1, pays_in_token=False):
        self.chain = EthTesterChain(list(WALLETS.values()))
        owner = EthTesterSender(self.chain, WALLETS["owner"])
        token = deploy_token(owner) if pays_in_token else None
        for address in ADDRESS.values() if token else ():
            mint(owner, token, address, 10 * STAKE)
        chosen = {"token": token, "min_timeout": MIN_TIMEOUT, "panel_bond": PANEL_BOND}
        address = deploy(owner, version=version, **chosen)
        self.reader = Contracts(self.chain, address)
        for name, wallet in WALLETS.items():
            party = copy.copy(self.reader)
            party.sender = EthTesterSender(self.chain, wallet)
            setattr(self, name, party)
        for name in ("validator", *PANEL, *(SPARE_JUDGES if version > 1 else ())):
            self.owner.admit(ADDRESS[name])
            self[name].register(Role.VALIDATOR, name.encode(), STAKE)
        for name in SERVERS + TRAINERS:
            role = Role.SERVER if name in SERVERS else Role.TRAINER
            self[name].register(role, name.encode(), STAKE)
        self._stages = {(): self.chain.snapshot()}
        self.go_to()

    def __getitem__(self, name):
        return getattr(self, name)

    def go_to(self, *steps, **terms):
        """Start afresh and take the steps, which are replayed from a snapshot where possible."""
        key = (tuple(terms.items()), *steps) if steps else ()
        if key not in self._stages:
            self.go_to(*steps[:-1], **terms)
            self[steps[-1]](**terms if steps[-1] == "post" else {})
            self._stages[key] = self.chain.snapshot()
        self.chain.restore(self._stages[key])
        self._ledger, self._applied = Ledger(self.reader.deployment, self.reader.currency), 0
        return self

    @property
    def version(self):
        return self.reader.version

    @property
    def acting_validator(self):
        return self[NAME[self.job.validator]]

    @property
    def ledger(self):
        for log in self.chain.logs[self._applied :]:
            if log.address in self.reader.addresses:
                self._ledger.apply(log)
        self._applied = len(self.chain.logs)
        return self._ledger

    @property
    def job(self):
        return self.ledger.jobs[self.job_id]

    @property
    def ready(self):
        job = self.job
        return [e.index for e in job.pipelines if e.staffed and not job.attempt_of(e.server)]

    def node(self, name):
        return self.ledger.nodes[ADDRESS[name]]

    def pass_deadline(self, deadline=None):
        self.chain.now = (deadline or self.job.deadline) + 1

    def volunteer(self):
        for name in ("validator", *PANEL, *SPARE_JUDGES):
            self[name].volunteer([POOL])

    def post(self, reserve=RESERVE, **changes):
        terms = make_terms(**changes)
        return self.client.post(terms, terms.min_budget + reserve, b"notice")

    def accept(self):
        self.validator.accept(self.job_id)
        if self.job.standby:
            self.standby.accept(self.job_id)

    def apply(self):
        for name in SERVERS + TRAINERS:
            self[name].apply(self.job_id)

    def staff(self):
        self.validator.hire_servers(self.job_id, enumerate(addresses("s0", "s1")))
        self.s0.staff(self.job_id, 0, addresses("t0", "t1"), [3000, 7000], b"plan 0")
        self.s1.staff(self.job_id, 1, addresses("t2"), [10_000], b"plan 1")

    def dismiss(self):
        """Leaves a vacancy in pipeline 0."""
        self.validator.dismiss(self.job_id, addresses("t1"), "")

    def open(self):
        return self.acting_validator.open_round(self.job_id, hash_secret(SECRET), self.ready)

    def signed(self, name, work=b"", domain=None, signer=None, **changes):
        attempt = self.job.attempt_of(ADDRESS[name]) or self.job.attempts[-1]
        seat = attempt.seat(ADDRESS[name])
        fields = {
            "job": self.job_id,
            "round": attempt.round,
            "attempt": attempt.attempt,
            "pipeline": seat.pipeline,
            "stage": seat.stage,
            "model": attempt.start_model,
            "update": digest_of(b"update" + name.encode() + work),
            "trace": digest_of(b"trace" + name.encode()),
        }
        commitment = Commitment(**fields | changes)
        return commitment.sign(domain or self.reader.domain, WALLETS[signer or name])

    def commit(self, pipelines=None):
        """Each server posts its pipeline's commitments."""
        receipts = []
        for pipeline in pipelines or self.job.current.pipelines:
            signed = [
                self.signed(NAME[seat.address])
                for seat in pipeline.seats
                if seat.stage != SERVER_STAGE or self.job.terms.servers_commit
            ]
            receipts.append(self[NAME[pipeline.server]].commit(self.job_id, signed))
        return receipts

    def commit_in_time(self):
        self.commit(self.job.current.pipelines[1:])

    def leave_behind(self, *pipelines):
        secrets = dict.fromkeys(pipelines or [0], hash_secret(LATE_SECRET))
        return self.acting_validator.declare_quorum(self.job_id, secrets)

    def commit_late(self):
        self.commit(self.job.open_late[0].pipelines)

    def close_late(self, secret=LATE_SECRET, usage=None, **verdicts):
        """Seats without a verdict are late if they committed, and absent if not."""
        work = self.job.open_late[0]
        given = _verdicts(work, "late", verdicts)
        return self.acting_validator.close_late(
            self.job_id,
            work.pipelines[0].index,
            secret,
            REPORT,
            given,
            usage_bps=by_address(**usage or {}),
        )

    def seal(self):
        self.pass_deadline(self.job.current.commit_deadline)
        self.stranger.seal_round(self.job_id)

    def close(self, advance=True, loss=0.25, rollback=None, audited=True, usage=None, **verdicts):
        """Seats without a verdict are accepted if they committed, and absent if not."""
        attempt = self.job.current
        given = _verdicts(attempt, "accepted", verdicts)
        model = digest_of(b"model %d" % attempt.round)
        said = (SECRET, model, REPORT, advance, loss, given)
        rollback = rollback and (rollback[0], ADDRESS[rollback[1]])
        more = {"rollback": rollback, "audited": audited, "usage_bps": by_address(**usage or {})}
        return self.acting_validator.close_round(self.job_id, *said, **more)

    def play_round(self, advance=True, **verdicts):
        self.open()
        self.commit()
        self.close(advance, **verdicts)

    def appeal(self, name, round=1, subject=None, attempt=1):
        """A seat appeals its own verdict. The client appeals `subject`'s, or the aggregate."""
        self[name].appeal(
            self.job_id, round, attempt, ADDRESS.get(subject if name == "client" else name)
        )

    def hear(self, *rulings, appeal=None):
        """The first members of the panel vote, by default on the latest appeal; None is silence."""
        appeal = appeal or len(self.job.appeals)
        if self.version > 1 and self.job.appeals[appeal - 1].ballot_deadline is None:
            self.stranger.resolve(self.job_id, appeal)
        hearing = self.job.appeals[appeal - 1]
        members = (self[NAME[member]] for member in hearing.panel)
        votes = [(m, Ruling(word)) for m, word in zip(members, rulings, strict=False) if word]
        if self.version == 1:
            for member, ruling in votes:
                member.vote(self.job_id, appeal, ruling)
            return
        for member, ruling in votes:
            member.commit_vote(self.job_id, appeal, ruling, SALT)
        if len(votes) < len(hearing.panel):
            self.pass_deadline(hearing.ballot_deadline if votes else hearing.deadline)
        for member, ruling in votes:
            member.reveal_vote(self.job_id, appeal, ruling, SALT)
        if not votes:
            self.stranger.resolve(self.job_id, appeal)

    def settle(self):
        """Cancels the job first, if it still runs."""
        if self.job.running:
            self.client.cancel(self.job_id)
        if not self.job.settled:
            self.pass_deadline()
            self.stranger.settle(self.job_id)
        return self.job

    def check_ledger(self):
        check_books(self.reader, self.ledger)


def _verdicts(attempt, usual, others):
    words = {
        seat.address: usual if attempt.has_committed(seat.address) else "absent"
        for seat in attempt.seats
    }
    return {seat: Verdict(word) for seat, word in (words | by_address(**others)).items()}


@cache
def shared_world(kind=1):
    """`kind` is a version of the contracts, or "token" for version 2 with a token."""
    return World(2, pays_in_token=True) if kind == "token" else World(kind)


def only(*kinds):
    """Runs a test on these kinds of world, in place of both versions."""
    return pytest.mark.parametrize("world", kinds, indirect=True, ids=str)


POSTED = ("post",)
ACCEPTED = (*POSTED, "accept")
APPLIED = (*ACCEPTED, "apply")
STAFFED = (*APPLIED, "staff")
OPENED = (*STAFFED, "open")
SEALED = (*OPENED, "commit")
CLOSED = (*SEALED, "close")
LATE = (*OPENED, "commit_in_time", "leave_behind")
"""With `WITH_QUORUM`: round 1 is sealed, and has left pipeline 0 behind."""
