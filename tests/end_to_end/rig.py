"""A local network whose every connection and process a test can harm. The nodes are unchanged."""

import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import psutil

from tdml.chain import v1, v2
from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.dev import dev_wallet
from tdml.chain.sender import Sender
from tdml.chain.watch import Watch
from tests.chain import proxy as chain_proxy
from tests.end_to_end.networks import QuickNetwork
from tests.rpc import proxy as wire_proxy

PATIENCE_SECONDS = 120


class Gate:
    """Holds back, or turns away, every node's calls of one contract function."""

    def __init__(self):
        self.reached = 0
        self._selectors, self._refusing = set(), False
        self._admitted = set()
        self._changed = threading.Condition()

    def hold(self, function, *, refusing=False):
        """Let go of what was held before. With None, hold nothing."""
        with self._changed:
            versions = (v1, v2) if function else ()
            found = (each.DEPLOYMENT.artifacts.function(function) for each in versions)
            self._selectors = {each.selector.hex() for each in found}
            self._refusing, self.reached = refusing, 0
            self._changed.notify_all()

    def admits(self, transaction):
        with self._changed:
            selectors = self._selectors
            # A job's number follows the selector, so that no signature or digest passes for it.
            held = any(each + "0" * 48 in transaction for each in selectors)
            # One whose answer was lost comes again, and would pass for the next round's.
            if held and transaction not in self._admitted:
                self.reached += 1
                if self._refusing:
                    return False
                self._changed.wait_for(lambda: self._selectors != selectors)
            self._admitted.add(transaction)
            return True


class _ChainLine(chain_proxy.Proxy):
    def __init__(self, upstream, gate):
        super().__init__(upstream)
        self.down, self._gate = False, gate
        self._server.handle_error = lambda *_: None  # a killed node hangs up

    def answer(self, request):
        self.methods.clear()
        if self.down:
            return None
        sends = request["method"] == "eth_sendRawTransaction"
        if sends and not self._gate.admits(request["params"][0]):
            return chain_proxy.error("not today")
        answer = super().answer(request)
        return None if self.down else answer


class Rig(QuickNetwork):
    """`settings` change every daemon's. The client and `ledger` reach the chain directly."""

    def __init__(self, servers=2, trainers=4, adversaries=(), validators=1, **settings):
        super().__init__(servers, trainers, validators, adversaries)
        self.gate, self._changes = Gate(), settings
        self._chain_lines, self._wires, self._paused, self._killed = {}, {}, [], []

    def __enter__(self):
        super().__enter__()
        psutil.Process(self.nodes.pop().pid).kill()  # the API: nothing here reads it
        self.chain, self.validator = self.nodes[0], self.of_role("validator")[0]
        self.connection = Connection(self.rpc_url)
        self.watch = Watch(self.connection, Contracts(self.connection, self.contract)).start()
        self._cleanup.callback(self.watch.stop)
        self._cleanup.callback(self.gate.hold, None)
        self._cleanup.callback(self.resume)
        self.mend()
        self.user = self.client()
        return self

    def _meanwhile(self):
        super()._meanwhile()
        # A port that is ours and refuses every connection.
        self._nowhere = self._cleanup.enter_context(socket.socket())
        self._nowhere.bind(("127.0.0.1", 0))

    def _settings(self, role, number):
        settings, enter = super()._settings(role, number), self._cleanup.enter_context
        line = self._chain_lines[settings.home] = enter(_ChainLine(settings.rpc_url, self.gate))
        if role != "trainer":
            port = self._nowhere.getsockname()[1]
            wire = self._wires[settings.home] = enter(wire_proxy.Proxy(port, record=False))
            settings = replace(settings, advertise=wire.endpoint)
        return replace(settings, rpc_url=line.url, **self._changes)

    # Looking

    def job(self, run):
        self.watch.wait(lambda: run.id in self.watch.ledger.jobs, PATIENCE_SECONDS)
        return self.watch.ledger.jobs[run.id]

    def until(self, condition):
        give_up = time.monotonic() + PATIENCE_SECONDS
        while not (value := condition()):
            assert time.monotonic() < give_up, f"Still waiting. The logs end:\n{self.logs()}"
            time.sleep(0.02)
        return value

    def log(self, node):
        return (node.home / "log").read_text(errors="replace")

    def logs(self):
        return "\n".join(f"{node}\n{self.log(node)[-1200:]}" for node in self.nodes)

    def node(self, address):
        return next(node for node in self.nodes[1:] if node.address == address)

    def seated(self, run, role):
        return [self.node(seat.address) for seat in self.job(run).seats if seat.role == role]

    def files(self, node, pattern):
        while True:
            with suppress(FileNotFoundError):  # a folder went as it was read
                return [path for path in node.home.glob(pattern) if path.is_file()]

    def stored(self, node, pattern):
        """What matches in its store."""
        return set(self.files(node, f"blobs/{pattern}"))

    def wire(self, node):
        """The proxy in front of a node's listener."""
        return self._wires[node.home]

    def family(self, node):
        daemon = psutil.Process(node.pid)
        return [daemon, *daemon.children(recursive=True)]

    def workers(self, node):
        return [each for forks in psutil.Process(node.pid).children() for each in forks.children()]

    def contracts(self, wallet=None):
        sender = Sender(self.connection, wallet or dev_wallet(2))
        return Contracts(self.connection, self.contract, sender)

    def nonce(self, node):
        return int(self.connection.request("eth_getTransactionCount", [node.address, "latest"]), 16)

    # Harming

    def go_on_to(self, run, rounds):
        """From a stop at `openRound`, to the stop after so many rounds. That call is refused."""
        while self.job(run).rounds_done < rounds:
            self.gate.hold("closeRound")
            self.until(lambda: self.gate.reached)
            self.gate.hold("openRound", refusing=True)
            self.until(lambda: self.gate.reached)
            self.watch.catch_up()

    def skip_to(self, chain_time):
        self.connection.request("evm_increaseTime", [max(0, int(chain_time - self.watch.now()))])
        self.watch.catch_up()

    def kill(self, nodes):
        for node in nodes:
            self._unplug(node)
            psutil.Process(node.pid).kill()
            self._killed.append(node)

    def pause(self, processes):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                self._paused.append(process)

    def pause_workers(self, node):
        """Its fork server too, or it would start another."""
        self.pause(self.family(node)[1:])

    def cut(self, nodes):
        for node in nodes:
            lines = self._chain_lines
            for line in lines.values() if node is self.chain else [lines[node.home]]:
                line.down = True
            self._unplug(node)
            # A trainer's own connections cannot be told from the others'.
            for wire in self._wires.values() if node.role == "trainer" else []:
                wire.cut()

    @contextmanager
    def full_disk(self, node):
        """Every write to a file fails, in the daemon and in its workers."""

        def limit(size_bytes):
            for process in self.family(node):
                with suppress(psutil.NoSuchProcess):
                    process.rlimit(psutil.RLIMIT_FSIZE, (size_bytes, psutil.RLIM_INFINITY))

        limit(0)
        try:
            yield
        finally:
            limit(psutil.RLIM_INFINITY)

    # Healing

    def resume(self):
        while self._paused:
            with suppress(psutil.NoSuchProcess):
                self._paused.pop().resume()

    def mend(self):
        """Resume what is paused, restart what was killed, and join what was cut."""
        self.resume()
        for line in self._chain_lines.values():
            line.down = False
        for node in sorted(self._killed, key=self.nodes.index):
            node.restart()
        self._killed.clear()
        for node in self.nodes:
            if node.home in self._wires:
                sockets = psutil.Process(node.pid).net_connections()
                (port,) = {each.laddr.port for each in sockets if each.status == "LISTEN"}
                self.wire(node).port = port
                self.wire(node).thaw()

    def reset(self):
        """Leave nothing of one test to the next."""
        self.gate.hold(None)
        self.mend()
        self.watch.catch_up()
        for job in self.watch.ledger.jobs.values():
            if job.running and job.client == self.user.address:
                self.user.attach(job.id).cancel()

    def _unplug(self, node):
        if wire := self._wires.get(node.home):
            wire.port = self._nowhere.getsockname()[1]
            wire.cut()


class Version1Rig(Rig):
    _versions = (1,)


def assert_nobody_lost_anything(rig, run, result):
    """Every seat was paid once for every round, at the first attempt, and all bonds are free."""
    rig.watch.catch_up()
    job = rig.job(run)
    terms, due = job.terms, {job.terms.validator: job.terms.rounds * job.terms.validator_fee}
    for pipeline in job.pipelines:
        due[pipeline.server] = terms.rounds * job.asks.get(pipeline.server, terms.server_wage)
        for trainer, share_bps in zip(pipeline.trainers, pipeline.shares_bps, strict=True):
            ask = job.asks.get(trainer, terms.trainer_wage(10_000))
            due[trainer] = terms.rounds * (ask * share_bps // 10_000)
    assert (result.status, len(job.history), job.dismissals) == ("completed", terms.rounds, ())
    assert result.payouts == due
    assert result.refund == result.budget - sum(due.values())
    assert not result.slashed
    nodes, panel_bond = rig.watch.ledger.nodes, rig.contracts().panel_bond
    assert all(nodes[a].locked == (panel_bond if nodes[a].pools else 0) for a in due)
