"""One deployment with a cast of nodes, and the steps of a job, for every contract test."""

import copy
from contextlib import contextmanager
from functools import cache

import pytest

from tdml.chain.abi import NOBODY
from tdml.chain.contracts import Contracts, deploy
from tdml.chain.ledger import Ledger
from tdml.chain.refusals import ContractError
from tdml.core import digest_of
from tdml.protocol.commitment import SERVER_STAGE, Commitment, hash_secret
from tdml.protocol.state import JobStatus
from tdml.protocol.terms import Role, Terms, Verdict
from tdml.wallet import Wallet
from tests.contracts.tester import EthTesterChain, EthTesterSender

JOB = 1
STAKE = 1_000_000
RESERVE = 30_000
SECRET = bytes(range(32))
REPORT = digest_of(b"report")
BURN_ADDRESS = "0x000000000000000000000000000000000000dEaD"

SERVERS = ("s0", "s1", "spare_server")
TRAINERS = ("t0", "t1", "t2", "spare")
PANEL = ("p0", "p1", "p2")
CAST = ("owner", "client", "stranger", "validator", *PANEL, *SERVERS, *TRAINERS)
WALLETS = {name: Wallet(bytes.fromhex(digest_of(name.encode()))) for name in CAST}
ADDRESS = {name: wallet.address for name, wallet in WALLETS.items()}

# Pipeline 0 is s0, t0 and t1; pipeline 1 is s1 and t2. The wage is prime, so shares leave dust.
WAGE = {"s0": 1000, "t0": 2702, "t1": 6304, "s1": 1000, "t2": 9007}


def addresses(*names):
    return tuple(ADDRESS[name] for name in names)


def by_address(**values):
    return {ADDRESS[name]: value for name, value in values.items()}


def make_terms(**changes):
    usual = {
        "validator": ADDRESS["validator"],
        "spec": digest_of(b"spec"),
        "model": digest_of(b"model 0"),
        "rounds": 2,
        "pipelines": 2,
        "max_trainers": 3,
        "bond": 50_000,
        "validator_bond": 70_000,
        "validator_fee": 500,
        "pipeline_wage": 10_007,
        "server_share_bps": 1000,
        "panel_fee": 30,
        "appeal_bond": 900,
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

    def __init__(self):
        self.chain = EthTesterChain(list(WALLETS.values()))
        address = deploy(EthTesterSender(self.chain, WALLETS["owner"]), version=1)
        self.reader = Contracts(self.chain, address)
        for name, wallet in WALLETS.items():
            party = copy.copy(self.reader)
            party.sender = EthTesterSender(self.chain, wallet)
            setattr(self, name, party)
        for name in ("validator", *PANEL):
            self.owner.admit(ADDRESS[name])
            self[name].register(Role.VALIDATOR, name.encode(), STAKE)
        for name in SERVERS + TRAINERS:
            role = Role.SERVER if name in SERVERS else Role.TRAINER
            self[name].register(role, name.encode(), STAKE)
        self._stages = {(): self.chain.snapshot()}
        self._ledger, self._applied = Ledger(), 0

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
        self._ledger, self._applied = Ledger(), 0
        return self

    @property
    def ledger(self):
        for log in self.chain.logs[self._applied :]:
            self._ledger.apply(log)
        self._applied = len(self.chain.logs)
        return self._ledger

    @property
    def job(self):
        return self.ledger.jobs[JOB]

    def node(self, name):
        return self.ledger.nodes[ADDRESS[name]]

    def pass_deadline(self, deadline=None):
        self.chain.now = (deadline or self.job.deadline) + 1

    def post(self, reserve=RESERVE, **changes):
        terms = make_terms(**changes)
        return self.client.post(terms, terms.min_budget + reserve, b"notice")

    def accept(self):
        self.validator.accept(JOB)

    def apply(self):
        for name in SERVERS + TRAINERS:
            self[name].apply(JOB)

    def staff(self):
        self.validator.hire_servers(JOB, enumerate(addresses("s0", "s1")))
        self.s0.staff(JOB, 0, addresses("t0", "t1"), [3000, 7000], b"plan 0")
        self.s1.staff(JOB, 1, addresses("t2"), [10_000], b"plan 1")

    def open(self):
        staffed = [pipeline.index for pipeline in self.job.pipelines if pipeline.staffed]
        return self.validator.open_round(JOB, hash_secret(SECRET), staffed)

    def signed(self, name, work=b"", domain=None, signer=None, **changes):
        attempt = self.job.attempts[-1]
        seat = attempt.seat(ADDRESS[name])
        fields = {
            "job": JOB,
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

    def commit(self):
        """Each server posts its pipeline's commitments."""
        name_of = {address: name for name, address in ADDRESS.items()}
        receipts = []
        for pipeline in self.job.current.pipelines:
            signed = [
                self.signed(name_of[seat.address])
                for seat in pipeline.seats
                if seat.stage != SERVER_STAGE or self.job.terms.servers_commit
            ]
            receipts.append(self[name_of[pipeline.server]].commit(JOB, signed))
        return receipts

    def seal(self):
        self.pass_deadline(self.job.current.commit_deadline)
        self.stranger.seal_round(JOB)

    def close(self, advance=True, loss=0.25, **verdicts):
        """Seats without a verdict are accepted if they committed, and absent if not."""
        attempt = self.job.current
        usual = {
            seat.address: "accepted" if attempt.has_committed(seat.address) else "absent"
            for seat in attempt.seats
        }
        given = {seat: Verdict(word) for seat, word in (usual | by_address(**verdicts)).items()}
        model = digest_of(b"model %d" % attempt.round)
        return self.validator.close_round(JOB, SECRET, model, REPORT, advance, loss, given)

    def play_round(self, advance=True, **verdicts):
        self.open()
        self.commit()
        self.close(advance, **verdicts)

    def check_ledger(self):
        """The ledger equals the contracts' getters, and every wei is where it should be."""
        ledger, escrow = self.ledger, 0
        for job in ledger.jobs.values():
            self._check_job(job)
            escrow += sum(appeal.bond for appeal in job.open_appeals)
            if job.status is JobStatus.SETTLED:
                assert sum(job.payouts.values()) + job.refund == job.budget
                assert set(job.slashed) == job.convicted
            else:
                escrow += job.budget
        held = sum(node.stake for node in ledger.nodes.values()) + sum(ledger.balances.values())
        assert self.chain.balance(self.reader.address) == escrow
        assert self.chain.balance(self.reader.registry) == held
        assert self.chain.balance(BURN_ADDRESS) == ledger.burnt

    def _check_job(self, job):
        summary = self.reader.read("summary", job.id)
        for field in ("client", "status", "deadline", "rounds_done", "budget", "reserve", "model"):
            assert summary[field] == getattr(job, field), field
        assert summary["fees_forfeited"] == job.fees_forfeited
        assert summary["validator_convicted"] == (job.terms.validator in job.convicted)
        assert summary["appeal_count"] == len(job.appeals)
        assert summary["open_appeals"] == len(job.open_appeals)
        in_round = job.current.pipelines if job.current else ()
        assert summary["open_pipelines"] == sum(1 << pipeline.index for pipeline in in_round)
        for pipeline in job.pipelines:
            assert self.reader.read("lineUp", job.id, pipeline.index) == {
                "server": pipeline.server or NOBODY,
                "trainers": tuple(trainer or NOBODY for trainer in pipeline.trainers),
            }
        for member in summary["members"]:
            seat = self.reader.read("seat", job.id, member)
            guilty = seat["accused"] or seat["convicted"] or seat["equivocated"]
            assert seat["earned"] == job.earned.get(member, 0)
            assert guilty == (member in job.convicted)


@cache
def shared_world():
    return World()


POSTED = ("post",)
ACCEPTED = (*POSTED, "accept")
APPLIED = (*ACCEPTED, "apply")
STAFFED = (*APPLIED, "staff")
OPENED = (*STAFFED, "open")
SEALED = (*OPENED, "commit")
CLOSED = (*SEALED, "close")
