"""Several ranks as one worker. Rank 0 has the files and the network, and all ranks run each call.

`torch.distributed` has no authentication, and calls travel between ranks as pickles. So ranks
belong on one owner's machines, on a network that nobody else can reach.
"""

import io
import itertools
import os
import pickle
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar, TypeVarTuple

import torch
import torch.distributed as dist
from torch.distributed import FileStore, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from tdml.core import Bytes, Digest, TdmlError, digest_of
from tdml.core.temporary import TemporaryFolder
from tdml.graph.runtime.distributed import Parallelism, spread_stages
from tdml.proof.probe import Probe
from tdml.proof.profile import Profile, pin_numerics
from tdml.proof.trace import Numerics
from tdml.storage.vault import Vault
from tdml.training.spec import JobSpec
from tdml_node.settings import NodeSettings
from tdml_node.workers import cards, pool
from tdml_node.workers.forkserver import Forks, ForkServer

T = TypeVar("T")
Args = TypeVarTuple("Args")

MAX_AUDITED_RANKS = 8
"""The most ranks that a validator starts, on its own machine, to replay a cluster's work."""
_FOLLOW = f"{__name__}:follow"
_JOIN_TIME = timedelta(minutes=2)
_IDLE_TIME = timedelta(days=30)

_folders: dict[str, TemporaryFolder] = {}


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of one group find each other."""

    location: str
    """A file's path, or the name of the group in torchrun's store."""
    size: int
    parallelism: Parallelism
    device: str
    rank: int = 0

    def join(self) -> None:
        store: Store
        if self.location.startswith("/"):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
            store = FileStore(self.location, self.size)
        else:
            store = PrefixStore(self.location, _torchrun_store())
        store.set(f"here/{self.rank}", "")
        store.wait([f"here/{rank}" for rank in range(self.size)], _JOIN_TIME)
        if self.device != "cpu":  # so that "cuda" means each rank's own card
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", self.rank)))
        backend = "gloo" if self.device == "cpu" else "cpu:gloo,cuda:nccl"
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.size, timeout=_IDLE_TIME
        )
        spread_stages(self.parallelism)


class DistributedWorker(pool.Worker):
    """A worker that is rank 0 of a group. After any failure the group is formed afresh."""

    def __init__(
        self, forks: Forks, settings: NodeSettings, new_rendezvous: Callable[[], Rendezvous]
    ) -> None:
        super().__init__(forks, settings)
        self._new_rendezvous = new_rendezvous
        self._rendezvous: Rendezvous | None = None

    def call(self, function: Callable[..., T], *arguments: object, **options: Any) -> T:
        try:
            return super().call(function, *arguments, **options)
        except BaseException:
            self.close()  # the ranks may no longer be at the same collective
            raise

    def close(self) -> None:
        self._rendezvous = None
        super().close()

    def _wrap(self, function: Callable[..., T]) -> Callable[..., T]:
        self._rendezvous = self._rendezvous or self._new_rendezvous()
        return partial(_lead, self._rendezvous, function)


class DistributedExecutor(pool.ProcessPool):
    """Replays a cluster's work with as many ranks, all on this machine."""

    max_ranks = MAX_AUDITED_RANKS

    def __init__(self, forks: Forks, settings: NodeSettings) -> None:
        super().__init__(forks, settings)
        self._forks, self._settings = forks, settings
        self._cards = 0 if self.device == "cpu" else self.run(cards.count, self.device)

    def why_not_replayable(self, spec: JobSpec, probe: Probe, numerics: Numerics) -> str | None:
        """A rank without a card would die, and leave the others waiting for it."""
        ranks = numerics.profile.ranks
        if self.device_for(numerics.profile) != "cpu" and ranks > self._cards:
            return f"its {ranks} ranks need a card each, and {self._cards} can be used here"
        return super().why_not_replayable(spec, probe, numerics)

    def run_while(
        self,
        wanted: Callable[[], bool],
        function: Callable[[*Args], T],
        *arguments: *Args,
        profile: Profile | None = None,
    ) -> T:
        if profile is None or profile.ranks == 1:
            return super().run_while(wanted, function, *arguments, profile=profile)
        with self.borrowed() as spare:
            call = partial(self._run_on_ranks, spare, wanted, profile, function, *arguments)
            return pool.retry_crashes(call)

    def _run_on_ranks(
        self,
        spare: pool.Worker,
        wanted: Callable[[], bool],
        profile: Profile,
        function: Callable[..., T],
        *arguments: object,
    ) -> T:
        forks, settings, parallelism = self._forks, self._settings, profile.parallelism or "data"
        with ExitStack() as stack:
            location = stack.enter_context(_folder_beside(spare)) + "/rendezvous"
            first = Rendezvous(location, profile.ranks, parallelism, self.device_for(profile))
            for rank in range(1, profile.ranks):
                follower = pool.start_worker(forks, settings, _FOLLOW, replace(first, rank=rank))
                stack.callback(follower.stop)
            worker = stack.enter_context(closing(DistributedWorker(forks, settings, lambda: first)))
            return worker.call(function, *arguments, threads=profile.threads, wanted=wanted)


@contextmanager
def _folder_beside(worker: pool.Worker) -> Iterator[str]:
    """A temporary one on the worker's machine, which need not be the daemon's."""
    folder = worker.call(_make_folder)
    try:
        yield folder
    finally:
        with suppress(TdmlError):
            worker.call(_remove_folder, folder)


def _make_folder() -> str:
    folder = TemporaryFolder("ranks")
    _folders[name := str(folder.path)] = folder
    return name


def _remove_folder(name: str) -> None:
    """A worker that has crashed since took its folder with it."""
    if folder := _folders.pop(name, None):
        folder.close()


def torchrun_worker(forks: ForkServer, settings: NodeSettings) -> DistributedWorker:
    """A worker whose other ranks are the processes that torchrun started beside this one."""

    def new_rendezvous() -> Rendezvous:
        store = _torchrun_store()
        number = store.add(_group_name("count"), 1)
        store.set(_group_name(f"{number}/called"), "")
        return Rendezvous(
            _group_name(number), settings.ranks, settings.parallelism, settings.device
        )

    return DistributedWorker(forks, settings, new_rendezvous)


def serve_rank(forks: ForkServer, settings: NodeSettings, rank: int) -> None:
    """The life of a rank above 0: it has no key, and starts a worker whenever rank 0 calls."""
    for stop in (signal.SIGTERM, signal.SIGINT):  # Python's handlers cannot run in PyTorch's wait
        signal.signal(stop, signal.SIG_DFL)
    store = _torchrun_store()
    for number in itertools.count(1):
        store.wait([_group_name(f"{number}/called")], _IDLE_TIME)
        rendezvous = Rendezvous(
            _group_name(number), settings.ranks, settings.parallelism, settings.device, rank
        )
        # It ends when its group does.
        pool.start_worker(forks, settings, _FOLLOW, rendezvous).connection.close()


def _torchrun_store() -> Store:
    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_JOIN_TIME)


def _group_name(suffix: object) -> str:
    # torchrun keeps its store when it restarts the ranks.
    return f"tdml/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{suffix}"


def _lead(rendezvous: Rendezvous, function: Callable[..., T], *arguments: object) -> T:
    if not dist.is_initialized():
        rendezvous.join()
    buffer, held = io.BytesIO(), []

    class Packer(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, Vault | pool.DaemonTransport):
                return None
            held.append(value)
            return len(held) - 1

    Packer(buffer).dump((function, arguments, torch.get_num_threads()))
    return _run_call(_from_rank_0(buffer.getvalue, "call"), held)  # type: ignore[no-any-return]


def follow(pipe: Connection, cap_bytes: int | None, rendezvous: Rendezvous) -> None:
    """A worker of a rank above 0. It ends when a collective fails, as all do without rank 0."""
    pool.cap_memory(cap_bytes)
    rendezvous.join()
    try:
        while True:
            _run_call(_from_rank_0(bytes, "call"), None)
    except (RuntimeError, TdmlError):
        return


def _run_call(packed: bytes, held: Sequence[object] | None) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return _Shared(held[number] if held else None)

    function, arguments, threads = Unpacker(io.BytesIO(packed)).load()
    pin_numerics(threads)
    return function(*arguments)


def _from_rank_0(call: Callable[[], T], purpose: str = "data") -> T:
    """What `call` returns or raises on rank 0, on every rank."""
    outcome: list[Any] = [None, None, purpose]
    if dist.get_rank() == 0:
        try:
            outcome[0] = call()
        except TdmlError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, 0)
    if outcome[2] != purpose:  # or a rank could unpickle a peer's blob as its next call
        raise RuntimeError("The ranks are out of step.")
    if outcome[1]:
        raise outcome[1]
    return outcome[0]  # type: ignore[no-any-return]


class _Shared:
    """A vault or a transport that only rank 0 has: it writes alone, and reads for all."""

    max_payload_bytes = pool.DaemonTransport.max_payload_bytes

    def __init__(self, real: Any) -> None:
        self._real = real

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        return digest_of(pieces) if self._real is None else self._real.put(pieces)

    def send(self, message: object, payload: Sequence[Bytes] = ()) -> None:
        if self._real is not None:
            self._real.send(message, payload)

    def note_progress(self, segments: int) -> None:
        if self._real is not None:
            self._real.note_progress(segments)

    def get(self, digest: Digest) -> Any:
        return _from_rank_0(lambda: self._real.get(digest))

    def __contains__(self, digest: Digest) -> bool:
        return _from_rank_0(lambda: digest in self._real)

    def receive_any(self, sequences: object) -> Any:
        return _from_rank_0(lambda: self._real.receive_any(sequences))

    def take_payload(self) -> Any:
        return _from_rank_0(lambda: self._real.take_payload())
