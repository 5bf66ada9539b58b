"""The contract tests' cast on a chain behind JSON-RPC, and the API in a process of its own."""

import contextlib
import copy
import json
import subprocess
import sys

import httpx

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts, deploy
from tdml.chain.dev import fund
from tdml.chain.ledger import Ledger
from tdml.chain.sender import Sender
from tdml.chain.upgrades import upgrade
from tdml.core import encode
from tdml.protocol.commitment import hash_secret
from tdml.protocol.metadata import Hardware, Listing, Notice
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Role, Ruling
from tests.chain.fixtures import eventually
from tests.contracts.world import (
    ADDRESS,
    JOB,
    PANEL,
    REPORT,
    SECRET,
    SERVERS,
    TRAINERS,
    WALLETS,
    WITH_QUORUM,
    World,
    addresses,
    make_terms,
)

# No float can hold these, so a figure that passed through one is caught.
STAKE = 10**18 + 1
MONEY = {"bond": 10**17 + 3, "pipeline_wage": 10**17 + 7, "validator_fee": 10**16 + 9}
MARKUP = '<img src=x onerror="document.title=1"><b>&amp;'
WAITING = "No applicant offers 8 GiB. " + MARKUP

SCRIPT = """
import pathlib, sys
from tdml_node.api import serve
url, contract, folder, port, confirmations = sys.argv[1:]
serve(url, contract, pathlib.Path(folder), "127.0.0.1", int(port),
      lambda url: print(url, flush=True), confirmations=int(confirmations))
sys.exit("torch" in sys.modules)
"""


def notice(name, **later):
    rules = {"replay": "exact", "audit_rate": 0.1, "aggregator": "mean", "outer_momentum": 0.0}
    return encode(Notice(name=name, stages=None, memory_bytes=1 << 28, top_k=2, **rules | later))


def listing(device):
    return encode(Listing(bytes(32), Hardware(device, 8 << 30, 4, 120.0), portable="AMD" in device))


class LiveWorld(World):
    def __init__(self, rpc_url):
        self.rpc_url, self.connection = rpc_url, Connection(rpc_url)
        for address in ADDRESS.values():
            fund(self.connection, address, 10**20)
        self.turn_to(deploy(Sender(self.connection, WALLETS["owner"]), version=1))

    def turn_to(self, address):
        self.reader = Contracts(self.connection, address)
        for name, wallet in WALLETS.items():
            party = copy.copy(self.reader)
            party.sender = Sender(self.connection, wallet)
            setattr(self, name, party)

    @property
    def logs(self):
        return self.connection.logs(self.reader.addresses, 0, self.connection.head().number)

    @property
    def ledger(self):
        ledger = Ledger()
        for log in self.logs:
            ledger.apply(log)
        return ledger

    def pass_deadline(self, deadline=None):
        seconds = (deadline or self.job.deadline) + 1 - self.connection.head().timestamp
        self.connection.request("evm_increaseTime", [seconds])
        self.connection.request("evm_mine")

    def enlist(self):
        """t1's device is markup, and the spares' listings are junk."""
        for name in ("validator", *PANEL):
            self.owner.admit(ADDRESS[name])
            self[name].register(Role.VALIDATOR, listing("AMD EPYC 7763"), STAKE)
        for name in SERVERS + TRAINERS:
            said = b"\xff{" if "spare" in name else listing(MARKUP if name == "t1" else "Apple M2")
            self[name].register(Role.SERVER if name in SERVERS else Role.TRAINER, said, STAKE)

    def post(self, said=b"junk", **changes):
        terms = make_terms(**MONEY | changes)
        return self.client.post(terms, terms.min_budget + 5 * 10**17, said)

    def judge(self, loss, advance=True, rollback=None, **reasons):
        seats = [seat.address for seat in self.job.current.seats]
        given = dict.fromkeys(seats, Reason.AGGREGATED)
        given |= {ADDRESS[name]: reason for name, reason in reasons.items()}
        verdicts = {seat: reason.verdict for seat, reason in given.items()}
        return self.acting_validator.close_round(
            self.job.id, SECRET, REPORT, REPORT, advance, loss, verdicts, given, rollback=rollback
        )

    def start_job(self, name="digits", **terms):
        """Leaves job 1 with its first round sealed."""
        self.enlist()
        self.post(notice(name), **terms)
        for step in (self.accept, self.apply, self.staff, self.open, self.commit):
            step()

    def play_history(self):
        """Job 1 has every verdict and every event, and settles. 2 waits; 3 has a junk notice."""
        self.start_job(MARKUP, panel=addresses(*PANEL), rounds=4)
        self.validator.challenge(JOB, ADDRESS["t0"], [1, 5])
        self.t0.answer(JOB, REPORT)
        self.judge(
            0.75, t0=Reason.PIPELINE_SPOILT, t1=Reason.REPLAY_MISMATCH, t2=Reason.NO_EXACT_REPLAY
        )
        self.t2.appeal(JOB, 1, 1, ADDRESS["t2"])
        self.p0.vote(JOB, 1, Ruling.RESTORED)
        self.p1.vote(JOB, 1, Ruling.RESTORED)
        self.s0.request_trainers(JOB, 0)
        self.s0.announce(JOB, ADDRESS["stranger"])
        self.s0.staff(JOB, 0, addresses("t0", "spare"), [4000, 6000])
        self.spare_server.withdraw_application(JOB)
        self.open()
        self.s0.commit(JOB, [self.signed("t0"), self.signed("spare")])
        self.seal()
        self.judge(None, advance=False, s1=Reason.NO_COMMITMENT, t2=Reason.NO_COMMITMENT)
        self.validator.dismiss(JOB, addresses("s1"), "Silent. " + MARKUP)
        self.validator.open_round(JOB, hash_secret(SECRET), [0])
        self.commit()
        self.judge(0.5)
        self.open()
        self.commit()
        self.stranger.commit(JOB, [self.signed("spare", b"second")])
        self.client.cancel(JOB)
        self.pass_deadline()
        self.stranger.settle(JOB)
        self.t2.withdraw()
        self.post(notice("waits", execution_version=2, arithmetic="portable", mode="local-steps"))
        self.validator.accept(2)
        self.validator.announce(2, WAITING)
        self.post()

    def check(self, api):
        """The API's figures equal the contracts' getters, to the wei."""
        for node in api.every("/v1/nodes"):
            funds = self.reader.funds(node["address"])
            assert [node[name] for name in funds._fields] == list(map(str, funds))
        for job in (api.get(f"/v1/jobs/{each['id']}") for each in api.every("/v1/jobs")):
            summary = self.reader.read("summary", job["id"])
            for field in ("client", "status", "rounds_done", "budget", "reserve", "model"):
                assert str(job[field]) == str(summary[field]), field
            lines = {line["address"]: line for line in api.every("/v1/rewards", job=job["id"])}
            for member in summary["members"]:
                earned = self.reader.read("seat", job["id"], member)["earned"]
                assert lines.get(member, {"earned": "0"})["earned"] == str(earned)
        totals = api.get("/v1/overview")
        assert totals["escrow"] == str(self.connection.balance(self.reader.address))
        assert totals["burnt"] == str(self.connection.balance(self.reader.read("BURN_ADDRESS")))
        entries = api.every("/v1/ledger", order="asc")
        logs = self.logs
        assert [e["source"]["transaction"] for e in entries] == [log.transaction for log in logs]


class UpgradedWorld(LiveWorld):
    """Job 1 is on version 2, and has every event that is new there. Version 1 has a job 1 too."""

    def __init__(self, rpc_url):
        super().__init__(rpc_url)
        self.enlist()
        self.old = self.client

    def play_history(self):
        self.turn_to(upgrade(self.owner).address)
        self.enlist()
        self.owner.admit(ADDRESS["standby"])
        self.standby.register(Role.VALIDATOR, b"", 2 * STAKE)
        self.validator.stake(STAKE)
        for name in PANEL:
            self[name].volunteer([REPORT])
        drawn = {"panel_pool": REPORT, "standby": ADDRESS["standby"], "standby_fee": 5}
        drawn |= {"panel_fee": 10**14, "appeal_bond": 3 * 10**14}
        self.post(notice("new"), rounds=4, validator_bond=2 * STAKE, **drawn)
        for step in (self.accept, self.apply, self.staff, self.open, self.commit):
            step()
        self.judge(0.75)
        self.open()
        self.commit()
        self.validator.extend_deadline(JOB)
        self.judge(None, False, (1, ADDRESS["t2"]), t2=Reason.REPLAY_MISMATCH)
        self.t2.appeal(JOB, 2, 1, ADDRESS["t2"])
        self.t2.resolve(JOB, 1)
        for vote in ("commit_vote", "reveal_vote"):
            for name in PANEL:
                getattr(self[name], vote)(JOB, 1, Ruling.UPHELD, SECRET)
        self.s1.resign(JOB)
        self.open()
        self.commit()
        self.standby.query_validator(JOB)
        self.pass_deadline(self.job.left[ADDRESS["s1"]] + self.job.terms.appeal_window)
        self.s1.release_bond(JOB)
        self.standby.take_over(JOB)
        self.open()
        self.commit()
        self.client.cancel(JOB)
        self.judge(0.5)
        self.pass_deadline()
        self.client.settle(JOB)
        self.owner.revoke(ADDRESS["validator"])
        self.old.post(make_terms(), 10**6, notice("old"))


class LateWorld(UpgradedWorld):
    """Pipeline 0 is late in round 1, which is judged after round 2, and in 3, which never is."""

    def play_history(self):
        self.turn_to(upgrade(self.owner).address)
        self.start_job(rounds=3, validator_bond=STAKE, **WITH_QUORUM)
        self.leave_behind(0)
        self.judge(0.75)
        self.play_round()
        self.close_late()
        self.open()
        self.commit_in_time()
        self.leave_behind(0)
        self.judge(0.5)
        self.commit_late()
        self.pass_deadline(self.job.open_late[0].judge_deadline)
        self.t0.drop_late(JOB, 0)


class Api:
    def __init__(self, world, folder, confirmations=0, rpc_url=None):
        self.world, self.folder, self.confirmations = world, folder, confirmations
        self.rpc_url = rpc_url or world.rpc_url
        self.port = 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """A restart keeps the port."""
        where = [self.rpc_url, self.world.reader.address.lower(), self.folder, self.port]
        command = [sys.executable, "-c", SCRIPT, *map(str, [*where, self.confirmations])]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        with self.process.stdout as output:
            self.url = output.readline().strip()
        assert self.url, "the API did not start"
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, timeout=30, trust_env=False)

    def kill(self):
        self.http.close()
        self.process.kill()
        self.process.wait()

    def get(self, path, **params):
        response = self.http.get(path, params=params or None)
        assert response.status_code == 200, response.text
        return response.json()

    def every(self, path, **params):
        items = []
        while True:
            page = self.get(path, **params)
            items += page["items"]
            if page["next_cursor"] is None:
                return items
            params["cursor"] = page["next_cursor"]

    def health(self):
        return self.http.get("/healthz").json()

    def synced(self):
        wanted = ("live", self.world.connection.head().number - self.confirmations)
        eventually(lambda: ((now := self.health())["health"], now["block"]) == wanted)
        return self

    @contextlib.contextmanager
    def stream(self, headers=None, **params):
        """Yields an iterator of (event, id, data)."""
        with self.http.stream("GET", "/v1/stream", params=params, headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            yield _messages(response.iter_lines())


def _messages(lines):
    fields = {}
    for line in lines:
        name, _, value = line.partition(": ")
        fields[name] = value
        if name == "data":
            yield fields["event"], fields.get("id"), json.loads(value)
            fields = {}
