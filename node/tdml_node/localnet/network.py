"""A whole network as processes on this machine's loopback, for demos, tests and trying things."""

import contextlib
import logging
import os
import signal
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

import psutil
from msgspec import msgpack

from tdml.core import DamagedFileError, FormatError, Record, TdmlError, encode
from tdml.core.files import write_atomically
from tdml.core.temporary import TemporaryFolder
from tdml.core.units import UNLIMITED_BYTES, parse_bytes
from tdml.protocol.terms import Role
from tdml.wallet import Address, parse_address
from tdml_node.adversaries import ADVERSARIES
from tdml_node.privacy import DEFAULT_DELTA
from tdml_node.settings import DEV_PASSWORD, DEV_STAKE, NodeSettings, check_privacy_limit
from tdml_node.workers import hardware
from tdml_node.workers.forkserver import Child, ForkServer, require_fork

if TYPE_CHECKING:
    from tdml.chain.connection import Connection
    from tdml.chain.sender import Sender

_LAUNCH = "tdml_node.localnet.entrypoints"
DAEMON_PRELOAD = (_LAUNCH, "tdml_node.daemons:preload", f"{_LAUNCH}:check_arithmetic")
_START_SECONDS = 180
NOT_RUNNING = "The network is not running. Call start(), or use it in a `with` block."

Size = int | str

_log = logging.getLogger(__name__)


class _Deployed(Record, frozen=True):
    contract: Address
    """The oldest deployment, which leads to any later one."""


def _read_deployed(path: Path, connection: "Connection") -> _Deployed | None:
    """If the file is damaged, it is written again from what the chain shows."""
    from tdml.chain.discovery import find_dev_deployment
    from tdml.storage.records import RecordFile

    with contextlib.suppress(DamagedFileError):
        if (deployed := RecordFile(path, _Deployed, "").read()) is None:
            return None
        with contextlib.suppress(FormatError):
            if connection.code(parse_address(deployed.contract)):
                return deployed
    if (found := find_dev_deployment(connection)) is None:
        raise DamagedFileError(
            f"{path} is damaged, or names contracts that the chain beside it lacks. Put the "
            "folder back from a backup, or give another --home for a new network."
        )
    _log.warning("%s was damaged, and is written again from the chain.", path)
    write_atomically(path, encode(deployed := _Deployed(found)))
    return deployed


class LocalNode:
    """One process. `address` is None for the chain and the API, which hold no key."""

    def __init__(
        self, forks: ForkServer, role: str, home: Path, adversary: str | None, *arguments: object
    ) -> None:
        self.role, self.home, self.adversary = role, home, adversary
        self._forks, self._arguments = forks, arguments
        self._listens = role in ("chain", "api")
        self._child = self._fork()

    def __repr__(self) -> str:
        return f"LocalNode({self.home.name}, pid={self.pid})"

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def address(self) -> Address | None:
        return None if self._listens else self._ready()

    def restart(self) -> None:
        """Kill the process, if it still runs, and start it again from its folder."""
        if self._listens and self._said:
            self._arguments = (self.home, urlsplit(self._said).port, *self._arguments[2:])
        self._child.stop()
        self._child = self._fork()
        self._ready()

    def _fork(self) -> Child:
        self._said: str | None = None
        function = self.role if self._listens else "daemon"
        return self._forks.start(f"{_LAUNCH}:{function}", *self._arguments)

    def _ready(self) -> str:
        """Wait for the process to start, and return its URL or its address."""
        if self._said is None:
            line, started, said = self._child.connection, False, ""
            with contextlib.suppress(EOFError, OSError):
                if line.poll(_START_SECONDS):
                    started, said = msgpack.decode(line.recv_bytes(), type=tuple[bool, str])
            if not started:
                log = self.home / "log"
                cause = said or (log.read_text(errors="replace")[-1000:] if log.exists() else "")
                raise TdmlError(f"The local {self.home.name} did not start: {cause}")
            self._said = said
        return self._said


class Network:
    """A chain, contracts, validators, servers, trainers and the API.

    Use it in a `with` block, or call `start` and `stop`, as in a notebook. It ends with the
    interpreter at the latest.

    Each name in `adversaries` turns one node of the role that it belongs to hostile. Those ask for
    less, and so are hired first; a None among them holds a trainer's place for an honest one.
    With `home`, the network is kept in that folder and can be started again. `datasets` gives
    each trainer in turn a file to offer to federated jobs under a name, and `max_epsilon` and
    `delta` are every trainer's limit on what those may spend. `device` is where validators and
    trainers compute; servers always use the CPU.

    `contract` is the newest deployment. A network that other programs can find, since it has a
    `home` or a `chain_port`, has version 1 of the contracts too, for clients of the first release.

    It loads PyTorch for its nodes from the moment that it is made, so make it before the job.
    """

    _versions: tuple[int, ...] = ()
    """Those of the contracts, if not the usual ones."""

    def __init__(
        self,
        servers: int = 4,
        trainers: int = 4,
        validators: int = 1,
        adversaries: Sequence[str | None] = (),
        home: str | os.PathLike[str] | None = None,
        *,
        trainer_memory: Size | Sequence[Size] | None = None,
        datasets: Mapping[str, Sequence[str | os.PathLike[str]]] | None = None,
        max_epsilon: float | None = None,
        delta: float = DEFAULT_DELTA,
        device: str = "cpu",
        chain_port: int = 0,
        api_port: int = 0,
    ) -> None:
        require_fork("A local network")
        self._arrange(servers, trainers, validators, adversaries, trainer_memory)
        check_privacy_limit(max_epsilon, delta)
        self._max_epsilon, self._delta = max_epsilon, delta
        self._kept = None if home is None else Path(home).expanduser().resolve()
        self._datasets, self._device = datasets or {}, device
        self._chain_port, self._api_port = chain_port, api_port
        self._cleanup = contextlib.ExitStack()
        weakref.finalize(self, _close_in, os.getpid(), self._cleanup)
        self._running = False
        self.nodes: list[LocalNode] = []
        """Every process, the chain first."""
        self._warm: tuple[ForkServer, ForkServer] | None = self._fork_servers()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def rpc_url(self) -> str:
        return self._node("chain")._ready()

    @property
    def api_url(self) -> str:
        return self._node("api")._ready()

    @property
    def contract(self) -> Address:
        self._node("chain")
        return self._contract

    def start(self) -> Self:
        """Return once every node is up. A network that is running is left as it is.

        After `stop` it starts afresh, or from `home` if it has one.
        """
        if not self._running:
            try:
                self._start()
            except BaseException:
                self.close()
                raise
            self._running = True
        return self

    def stop(self) -> None:
        """Stop every process, and wait until each is gone. It is safe to call at any time."""
        self.close()

    def close(self) -> None:
        """The same as `stop`."""
        self._running, self._warm = False, None
        self._cleanup.close()

    def _arrange(
        self,
        servers: int,
        trainers: int,
        validators: int,
        adversaries: Sequence[str | None],
        trainer_memory: Size | Sequence[Size] | None,
    ) -> None:
        self._counts = {Role.VALIDATOR: validators, Role.SERVER: servers, Role.TRAINER: trainers}
        self._adversaries = _by_role(adversaries, self._counts)
        sizes = trainer_memory or hardware.memory_bytes() // 2
        self._memory = [
            parse_bytes(each) for each in ([sizes] * trainers if isinstance(sizes, Size) else sizes)
        ]
        if len(self._memory) != trainers:
            raise TdmlError(
                f"trainer_memory has {len(self._memory)} sizes for {trainers} trainers."
            )

    def _fit(self, pipelines: int, stages: int, cheats: Sequence[str], memory: int | None) -> None:
        """Enough nodes for every seat, and a spare for each cheat."""
        spares = {role: sum(n in names for n in cheats) for role, names in ADVERSARIES.items()}
        trainers = pipelines * stages + spares[Role.TRAINER]
        self._arrange(pipelines + spares[Role.SERVER], trainers, 1, cheats, memory)

    def _node(self, role: str) -> LocalNode:
        if not self.nodes:
            raise TdmlError(NOT_RUNNING)
        return next(node for node in self.nodes if node.role == role)

    def _start(self) -> None:
        self.home = self._kept or self._cleanup.enter_context(TemporaryFolder("network"))
        (light, self._forks), self._warm = self._warm or self._fork_servers(), None
        self._cleanup.callback(self._stop)
        home = self.home / "chain"
        self.nodes = [LocalNode(light, "chain", home, None, home, self._chain_port)]
        self._contract = self._deployment()
        self._meanwhile()
        for role, count in self._counts.items():
            hostile = self._adversaries[role]
            for number in range(count):
                node = self._add(role, number, hostile[number] if number < len(hostile) else None)
                if number < len(hostile) or (role is Role.VALIDATOR and number < count - 1):
                    node._ready()  # so that it registers before the next one
        for node in self.nodes:
            node._ready()
        home = self.home / "api"
        arguments = home, self._api_port, self.rpc_url, self.contract
        self.nodes.append(LocalNode(self._forks, "api", home, None, *arguments))

    def _meanwhile(self) -> None:
        """Runs while the fork server imports PyTorch, when this process would only wait."""

    def _fork_servers(self) -> tuple[ForkServer, ForkServer]:
        """One for the chain, and one for the daemons and the API, which share web3."""
        light, heavy = (
            self._cleanup.enter_context(contextlib.closing(ForkServer.spawn(*preload)))
            for preload in ((_LAUNCH, "tdml_node.devchain"), DAEMON_PRELOAD)
        )
        return light, heavy

    def _deployment(self) -> Address:
        # Slow imports, which can run beside those of the fork servers.
        from tdml.chain.connection import Connection
        from tdml.chain.contracts import Contracts
        from tdml.chain.dev import dev_wallet
        from tdml.chain.sender import Sender
        from tdml.chain.upgrades import upgrade

        path, owner = self.home / "network.json", Sender(Connection(self.rpc_url), dev_wallet(0))
        versions = self._versions or ((1, 2) if self._kept or self._chain_port else (2,))
        if (deployed := _read_deployed(path, owner.connection)) is None:
            write_atomically(path, encode(deployed := _Deployed(self._deploy(owner, versions[0]))))
        self._first_contract = deployed.contract
        first = Contracts(owner.connection, self._first_contract, owner)
        return (upgrade(first) if first.version < versions[-1] else first).address

    def _deploy(self, owner: "Sender", version: int) -> Address:
        from tdml.chain.contracts import deploy

        return deploy(owner, version=version)

    def _add(self, role: Role, number: int, adversary: str | None) -> LocalNode:
        settings, forks = self._settings(role, number), self._forks_for(role, number)
        self.nodes.append(
            LocalNode(forks, role.value, settings.home, adversary, settings, adversary)
        )
        return self.nodes[-1]

    def _forks_for(self, role: Role, number: int) -> ForkServer:
        """A node has the PyTorch and the environment of the server that forks it."""
        return self._forks

    def _settings(self, role: Role, number: int) -> NodeSettings:
        trains, hostile = role is Role.TRAINER, len(self._adversaries[role])
        return NodeSettings(
            role=role,
            home=self.home / f"{role}-{number}",
            rpc_url=self.rpc_url,
            contract=self.contract,
            password=DEV_PASSWORD,
            memory_bytes=self._memory[number] if trains else hardware.memory_bytes() // 2,
            stake=DEV_STAKE,
            device="cpu" if role is Role.SERVER else self._device,
            workers=min(4, os.cpu_count() or 1),
            max_jobs=16,
            disk_bytes=UNLIMITED_BYTES,
            any_budget=True,
            any_panel=True,
            price_scale=0.1 + 0.1 * number / hostile if number < hostile else 1.0,
            datasets={
                name: Path(files[number]).resolve()
                for name, files in self._datasets.items()
                if trains and number < len(files)
            },
            max_epsilon=self._max_epsilon if trains else None,
            delta=self._delta,
        )

    def _stop(self) -> None:
        """Kill outright: every node survives that, and a paused one heeds nothing else."""
        family = []
        for node in self.nodes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if (process := node._child._process) and process.is_running():
                    family += process.children(recursive=True)
            node._child.send_signal(signal.SIGKILL)
        for node in self.nodes:
            node._child.stop()
        for process in family:  # a node's fork server would do this, a moment later
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
                while process.status() != psutil.STATUS_ZOMBIE:
                    os.sched_yield()


def _close_in(pid: int, cleanup: contextlib.ExitStack) -> None:
    if os.getpid() == pid:  # a fork of the owner must not take the network with it when it exits
        cleanup.close()


def _by_role(names: Sequence[str | None], counts: dict[Role, int]) -> dict[Role, list[str | None]]:
    roles = {name: role for role, known in ADVERSARIES.items() for name in known}
    grouped: dict[Role, list[str | None]] = {role: [] for role in counts}
    for name in [names] if isinstance(names, str) else names:
        if name is not None and name not in roles:
            raise TdmlError(f"No adversary is called {name!r}. Choose from: {', '.join(roles)}.")
        grouped[roles[name] if name else Role.TRAINER].append(name)
    for role, count in counts.items():
        if not isinstance(count, int) or count < len(grouped[role]):
            raise TdmlError(
                f"There are {count!r} {role}s, and {len(grouped[role])} or more are needed."
            )
    return grouped
