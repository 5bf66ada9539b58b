"""A replica's real relay, stages and link on loopback. Each stage adds one to its input."""

import asyncio
import itertools
import threading
from contextlib import ExitStack, suppress

import torch

from benchmarks.byzantine.arena import DOMAIN
from tdml.core import TdmlError, digest_of
from tdml.core.tensors import TensorSpec, pack, unpack
from tdml.crypto.keys import Identity
from tdml.protocol.state import PipelineState
from tdml.rpc import Listener, Peer
from tdml.services.messages import JobId
from tdml.services.serving import BATCH_STREAM, BatchFrame
from tdml.serving.answers import Replica, Request
from tdml.serving.signature import Signature
from tdml.storage.folder import FolderStore
from tdml.storage.vault import Vault
from tdml_client.serving.answer_log import AnswerLog
from tdml_client.serving.backend import Batch
from tdml_client.serving.pipeline_account import PipelineAccount
from tdml_client.serving.replica_link import Owner, ReplicaLink
from tdml_client.serving.sampling import Sampler
from tdml_node.compute.serving.credit import Credit
from tdml_node.compute.serving.stage_stream import StageSeat, StageStream
from tdml_node.server.batch_relay import BatchRelay
from tests.rpc.calls import MIB, wait_until
from tests.wallets import seeded_wallet

JOB, BATCH_ROWS, CREDIT_ROWS, LIMIT_BYTES, SECONDS = 1, 4, 100, 2 * MIB, 20
ROW = {"x": TensorSpec("float32", (3,))}


def packed(rows, value=0.0):
    return b"".join(pack({"x": torch.full((rows, 3), value)}))


def add_one(request, payload):
    return b"".join(pack({"x": unpack(payload)["x"] + 1}))


class Gateway(set):
    remove = set.discard


class Uploads(list):
    def put(self, drawn, *, always=False):
        self.append(drawn)
        return True


class Stage:
    """A test may replace `forward`, or clear `running` to hold its batches."""

    def __init__(self, seat):
        self.seat, self.credit, self.forward = seat, Credit(), add_one
        self.credit.open_window(0, 10**6, CREDIT_ROWS)
        self.running, self.begun = threading.Event(), 0
        self.running.set()

    def serve(self, stream):
        with suppress(TdmlError):
            StageStream(stream, self.seat, self.credit, self._forward).serve()

    def _forward(self, request, payload):
        self.begun += 1
        self.running.wait(SECONDS)
        return self.forward(request, payload)


class Loopback(ExitStack):
    def __init__(self, folder, stages=2, relay=BatchRelay):
        super().__init__()
        self.folder, self.owner, server = folder, seeded_wallet(), seeded_wallet()
        self.wallets = [seeded_wallet() for _ in range(stages)]
        trainers, cuts = tuple(w.address for w in self.wallets), tuple(range(1, stages + 1))
        self.replica = Replica(0, server.address, trainers, cuts, (digest_of(b""),) * stages)
        self.vault, self.numbers = Vault(FolderStore(folder), bytes(32)), itertools.count(1)
        line_up = PipelineState(0, server.address, trainers=trainers)
        self.relay = relay(JOB, self.owner.address, line_up, DOMAIN, LIMIT_BYTES)
        self._identity = Identity(server)
        listener = Listener(self._identity, "127.0.0.1:0")
        listener.serve_duplex(BATCH_STREAM, lambda caller, _, s: self.relay.serve(caller, s))
        self._port = listener.start()
        self.callback(listener.stop)
        self.stages, self._peers = [Stage(self._seat(n)) for n in range(stages)], {}

    def dial(self, wallet):
        """A stream that the relay has taken up."""
        hop = [*self.wallets, self.owner].index(wallet)
        before = self.relay._streams.get(hop)
        stream = self.enter_context(self._open(wallet))
        wait_until(lambda: self.relay._streams.get(hop) not in (None, before))
        return stream

    def connect(self, *numbers):
        """Start those stages, or all. Returns the last one's stream."""
        for number in numbers or range(len(self.stages)):
            stage, stream = self.stages[number], self.dial(self.wallets[number])
            threading.Thread(target=stage.serve, args=(stream,), daemon=True).start()
            self.callback(stage.running.set)
        return stream

    def link(self, *, audit_rate=0.0, payable_rows=10**6, answer_seconds=60):
        self.gateway, self.samples, self.account = Gateway(), Uploads(), PipelineAccount()
        self.account.open_window(payable_rows, 30)
        self.log = AnswerLog(self.folder / "answers.jsonl")
        owner = Owner(
            job=JOB,
            domain=DOMAIN,
            wallet=self.owner,
            vault=self.vault,
            signature=Signature(ROW, ROW, BATCH_ROWS),
            numbers=self.numbers,
            answer_seconds=answer_seconds,
            dial=lambda _: self._open(self.owner),
            backends=self.gateway,
        )
        sampler = Sampler(audit_rate, self.samples)
        link = ReplicaLink(owner, self.replica, LIMIT_BYTES, self.account, sampler, self.log)
        link.start()
        self.callback(link.close)
        return link

    def ready_link(self, **settings):
        self.connect()
        link = self.link(**settings)
        wait_until(lambda: link in self.gateway)
        return link

    def batch(self, rows=1, accepted_rows=0, *, signer=None, columns=None, **changes):
        """A frame and its payload, as an owner would send them."""
        columns = packed(rows) if columns is None else columns
        fields = {"job": JOB, "pipeline": 0, "number": next(self.numbers)} | changes
        request = Request(
            **fields, rows=rows, input=digest_of(columns), accepted_rows=accepted_rows
        )
        return BatchFrame(request.sign(DOMAIN, signer or self.owner)), self.vault.encrypt([columns])

    def _open(self, wallet):
        if wallet not in self._peers:
            peer = Peer(wallet, f"127.0.0.1:{self._port}", self._identity.certificate)
            self._peers[wallet] = self.enter_context(peer)
        return self._peers[wallet].open(BATCH_STREAM, JobId(JOB), timeout=SECONDS)

    def _seat(self, stage):
        return StageSeat(
            job=JOB,
            owner=self.owner.address,
            pipeline=0,
            trainers=self.replica.trainers,
            cuts=self.replica.cuts,
            stage=stage,
            numerics=self.replica.numerics[stage],
            domain=DOMAIN,
            wallet=self.wallets[stage],
            vault=self.vault,
            batch_rows=BATCH_ROWS,
            limit_bytes=LIMIT_BYTES,
        )


def receive(stream):
    return stream.receive(limit_bytes=LIMIT_BYTES, timeout=SECONDS)


def exchange(stream, frame, payload=b""):
    stream.send(frame, payload)
    return receive(stream)[0]


def infer(link, rows=1, value=0.0, ids=("a",), meanwhile=lambda task: None):
    """`meanwhile` runs once the batch has been handed to the link."""

    async def run():
        task = asyncio.ensure_future(link.infer(Batch(rows, packed(rows, value), ids)))
        await asyncio.sleep(0)
        meanwhile(task)
        return await asyncio.wait_for(task, SECONDS)

    return asyncio.run(run())
