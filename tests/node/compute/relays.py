"""Real transports and relays on loopback, with stand-ins for the chain and the job."""

import random
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

from tdml.core import digest_of
from tdml.crypto.encryption import encrypted_size
from tdml.crypto.keys import Identity
from tdml.proof.trace import Message
from tdml.protocol.terms import Role
from tdml.rpc import Listener, Peer
from tdml.services import messages
from tdml.services.relay_frames import RELAY_STREAM
from tdml.storage.folder import FolderStore
from tdml.storage.vault import Vault
from tdml_node.compute.relay_transport import RelayTransport
from tdml_node.server import relay_calls
from tdml_node.server.mailboxes import Mailboxes, Quota, routes_between
from tdml_node.server.relay import Relay
from tests.rpc.calls import MIB, FirstReleaseListener
from tests.rpc.proxy import Proxy
from tests.wallets import seeded_wallet

KEY, SCOPE, LIMIT_BYTES = bytes(range(32)), "a test", 4 * MIB
ATTEMPT = messages.AttemptId(1, 1, 1)


def payload(*name, size_bytes=3000):
    return random.Random(repr(name)).randbytes(size_bytes)


class Server(Relay):
    """A relay that admits the seats of `group`, behind a proxy."""

    def __init__(self, group, wallet, folder, memory_bytes, disk_bytes, first_release):
        self.identity, self.folder, self.port = Identity(wallet), folder, 0
        self.address, self._group = self.identity.wallet.address, group
        self._limits, self._first_release = (memory_bytes, disk_bytes), first_release
        self._heartbeats = {}
        self.start()
        self.proxy = group.enter_context(Proxy(self.port))

    def start(self):
        self.memory, self.disk = map(Quota, self._limits)
        limit_bytes = encrypted_size(LIMIT_BYTES)
        seats = {rank: wallet.address for rank, wallet in enumerate(self._group.wallets)}
        routes, folder = routes_between(seats, self.address), FolderStore(self.folder)
        self.mailboxes = Mailboxes(routes, folder, self.memory, self.disk, limit_bytes)
        kind = FirstReleaseListener if self._first_release else Listener
        self.listener = listener = kind(self.identity, f"127.0.0.1:{self.port}")
        listener.serve_duplex(RELAY_STREAM, self.serve)
        listener.serve(messages.HEARTBEAT, self.heartbeat)
        listener.serve_stream(messages.SEND_MESSAGE, partial(relay_calls.post, self))
        listener.serve_stream(messages.RECEIVE_MESSAGE, partial(relay_calls.collect, self))
        self.port = listener.start()
        self._group.callback(listener.stop)

    def restart(self):
        self.listener.stop()
        self.start()

    def admit(self, caller, wanted):
        ranks = {seat.address: rank for rank, seat in self._group.seats.items()}
        return ranks[caller], self.mailboxes


class Group(ExitStack):
    """Trainers take the first ranks. With `servers_compute`, the servers take the next."""

    def __init__(
        self,
        folder,
        trainers=2,
        servers=1,
        *,
        servers_compute=False,
        memory_bytes=64 * MIB,
        disk_bytes=64 * MIB,
        first_release=False,
    ):
        super().__init__()
        self.folder, self.open = folder, True
        limits = memory_bytes, disk_bytes, first_release
        wallets = [seeded_wallet() for _ in range(trainers + servers)]
        self.wallets = wallets if servers_compute else wallets[:trainers]
        self.servers = [
            Server(self, wallet, folder / f"relay-{n}", *limits)
            for n, wallet in enumerate(wallets[trainers:])
        ]
        self.server = self.servers[0]
        self.seats = {
            rank: SimpleNamespace(
                address=wallet.address,
                role=Role.TRAINER if rank < trainers else Role.SERVER,
                pipeline=max(0, rank - trainers),
                rank=rank,
            )
            for rank, wallet in enumerate(self.wallets)
        }
        pipelines = [SimpleNamespace(index=n, server=s.address) for n, s in enumerate(self.servers)]
        self.context = SimpleNamespace(
            job=1,
            attempt=SimpleNamespace(round=1, attempt=1, pipelines=pipelines),
            scope=lambda _: SCOPE,
            peers=lambda _: self.seats,
            rank=lambda seat: seat.rank,
        )

    def __exit__(self, *error):
        self.open = False
        return super().__exit__(*error)

    def vault(self, rank):
        return Vault(FolderStore(self.folder / f"seat-{rank}"), KEY, name="work/1-1")

    def peer(self, rank, server=None):
        server = server or self.server
        peer = Peer(self.wallets[rank], server.proxy.endpoint, server.identity.certificate)
        return self.enter_context(peer)

    def node(self, rank):
        wallet, vaults = self.wallets[rank], {"work/1-1": self.vault(rank)}
        remote = SimpleNamespace(vaults=vaults, blob_limit_bytes=LIMIT_BYTES, call=lambda *_: None)
        relays = {
            each.address: each if each.address == wallet.address else self.peer(rank, each)
            for each in self.servers
        }
        job = SimpleNamespace(terms=SimpleNamespace(round_timeout=600))
        return SimpleNamespace(
            wallet=wallet, job=lambda _: job, remote=lambda _: remote, relay_of=relays.get
        )

    def stage(self, rank, kind=RelayTransport):
        transport = kind(self.node(rank), self.context, self.seats[rank], lambda: self.open)
        return Stage(self.enter_context(closing(transport)), rank, self.vault(rank))


class Stage:
    """Uses a transport as a worker would."""

    def __init__(self, transport, rank, vault):
        self.transport, self.rank, self.vault = transport, rank, vault

    def send(self, receiver, sequence, data):
        self.transport.send(
            message := Message(self.rank, receiver, sequence, digest_of(data)), [data]
        )
        return message

    def receive(self, sender, sequence):
        envelope = self.transport.receive_any({sender: sequence})
        return self.transport.take_payload() or self.vault.get(envelope.message.payload)
