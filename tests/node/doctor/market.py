"""Nodes and jobs on real contracts, with no daemon behind them."""

import contextlib
import re
from functools import cache

from msgspec.structs import replace

from benchmarks.byzantine.arena import wallet_of
from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts, deploy
from tdml.chain.dev import fund
from tdml.chain.sender import Sender
from tdml.core import encode
from tdml.crypto import keys
from tdml.proof.profile import detect_profile
from tdml.protocol.metadata import ListedProfile, StagePlan, listing_of
from tdml.protocol.terms import BPS, Role
from tdml.rpc import Listener
from tests.scheduling import postings
from tests.scheduling.postings import ETHER, terms_for
from tests.scheduling.test_admission import NOTICE

STAKE = 10 * ETHER


@cache
def this_machine():
    found = detect_profile("cpu", 1)
    return ListedProfile(found.build, found.device, found.instructions)


def address(name):
    return wallet_of(name).address


class Market(contextlib.ExitStack):
    """The node that tests examine is called `own`."""

    def __init__(self, url, version=None):
        super().__init__()
        self.url, self.connection, self.senders, self.folder = url, Connection(url), {}, None
        self.contract = deploy(self._sender("owner"), version=version, min_timeout=1)
        self.endpoints = {}
        for name, role in (("validator", Role.VALIDATOR), ("server", Role.SERVER)):
            self.register(name, role, **self.listen(name))
        self["owner"].admit(address("validator"))

    def __getitem__(self, name):
        return Contracts(self.connection, self.contract, self._sender(name))

    def _sender(self, name):
        if name not in self.senders:
            fund(self.connection, address(name), 100 * ETHER)
            self.senders[name] = Sender(self.connection, wallet_of(name))
        return self.senders[name]

    def listen(self, name):
        identity = keys.Identity(wallet_of(name))
        listener = Listener(identity, "127.0.0.1:0")
        self.endpoints[name] = f"127.0.0.1:{listener.start()}"
        self.callback(listener.stop)
        return {"endpoint": self.endpoints[name], "certificate": identity.certificate}

    def register(self, name, role=Role.TRAINER, stake=STAKE, memory_bytes=2**34, **listed):
        listed = {"profiles": (this_machine(),), "portable": True, "max_jobs": 1} | listed
        state = postings.trainer(name, memory_bytes, listed=listed)
        self[name].register(role, encode(listing_of(state)), stake)
        if name == "own":
            self.make_key()

    def make_key(self, password="a secret"):
        """Quick to open, though not so quick as to pass for a dev key."""
        usual, keys._SCRYPT_COST = keys._SCRYPT_COST, 32
        try:
            keys.save_keystore(self.folder / "own/keystore.json", wallet_of("own"), password)
        finally:
            keys._SCRYPT_COST = usual

    def set_balance(self, name, wei):
        self.connection.request("anvil_setBalance", [address(name), hex(wei)])

    def post(self, notice=(), **changes):
        terms = terms_for(bond=ETHER, contracts_version=2, round_timeout=600, hire_timeout=6000)
        terms = replace(terms, **changes)
        return self["client"].post(terms, ETHER, encode(replace(NOTICE, **dict(notice))))[0]

    def open_job(self, notice=(), server="server", **changes):
        """One that looks for a trainer."""
        job = self.post(notice, **changes)
        self["validator"].accept(job)
        self[server].apply(job)
        self["validator"].hire_servers(job, [(0, address(server))])
        self[server].request_trainers(job, 0)
        return job

    def hire(self, job, trainer):
        self[trainer].apply(job)
        self["server"].staff(job, 0, [address(trainer)], [BPS], encode(StagePlan((1,))))


class Findings:
    def __init__(self, answer, exit_code):
        self.all, self.exit_code, self.role = answer["findings"], exit_code, answer["role"]
        assert answer["ok"] == (exit_code == 0)
        assert all(each["way_out"] for each in self.all if each["status"] in ("failed", "warning"))
        crashed = [each for each in self.all if "could not finish" in each["text"]]
        assert not crashed, crashed

    @property
    def faults(self):
        return [each for each in self.all if each["status"] != "ok"]

    def named(self, status):
        return {each["check"] for each in self.all if each["status"] == status}

    def expect(self, check, status, pattern="", job=None):
        """The pattern is for its subject, its text and its way out together."""
        found = [each for each in self.all if (each["check"], each["job"]) == (check, job)]
        said = [f"{e['about']}: {e['text']} {e['way_out']}" for e in found if e["status"] == status]
        assert any(re.search(pattern, each) for each in said), found or self.faults
        assert status != "failed" or self.exit_code == 1
