"""Trainers that join a local network with their own conduct or numerics."""

import contextlib
import logging
from functools import cache, partial

from msgspec import structs

from tdml.core import AbandonedError
from tdml.protocol.terms import Role
from tdml_node.adversaries.rounds import cheat
from tdml_node.compute.seat_session import SeatSession
from tdml_node.daemons import run_daemon
from tdml_node.localnet.entrypoints import hostile
from tdml_node.localnet.network import DAEMON_PRELOAD
from tdml_node.settings import DEV_PASSWORD, DEV_STAKE, NodeSettings
from tdml_node.workers.forkserver import ForkServer
from tests.end_to_end.networks import shared_fork_server

OLDER_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
}


@contextlib.contextmanager
def outsider(network, name, conduct="honest", environment=()):
    """Gives a function that waits for the trainer to register, and returns its address.

    `conduct` is `honest`, `reticent`, `turncoat`, `hoarder`, `saboteur` or an adversary.
    """
    home = network.home / name
    home.mkdir()
    with contextlib.ExitStack() as stack:
        if environment:
            forks = ForkServer.spawn(*DAEMON_PRELOAD, environment=dict(environment))
            stack.callback(forks.close)
        else:
            forks = shared_fork_server()
        arguments = home, network.rpc_url, network.contract, conduct
        child = forks.start("tests.end_to_end.outsiders:_main", *arguments)
        stack.callback(child.stop)

        @cache
        def address():
            try:
                return child.connection.recv_bytes().decode()
            except EOFError:
                raise AssertionError("The trainer did not start.") from None

        yield address


def _refuse(*_):
    raise AbandonedError("It will not.")


def _be_reticent():
    """Train honestly, and open nothing until challenged on the chain."""
    SeatSession.open_blobs = _refuse


def _turn_coat():
    """Pass the probe, then deliver under a profile that nobody can replay."""
    compute = SeatSession.compute

    def disguised(*arguments):
        delivery = compute(*arguments)
        profile = structs.replace(delivery.numerics.profile, instructions="unheard of")
        numerics = structs.replace(delivery.numerics, profile=profile)
        return structs.replace(delivery, numerics=numerics)

    SeatSession.compute = disguised


def _cheat_by(name):
    compute = SeatSession.compute

    def forged(seat, *arguments):
        seat.round_function = partial(cheat, name)
        return compute(seat, *arguments)

    SeatSession.compute = forged


def _hoard():
    """Commit to a forgery, and hand in nothing that could be replayed."""
    _cheat_by("zero")
    SeatSession.deliver = _refuse


def _sabotage():
    """Send wrong gradients back, and show them to nobody else."""
    _cheat_by("bad-gradients")
    _be_reticent()


def _main(line, home, rpc_url, contract, conduct):
    logging.basicConfig(filename=home / "log", level=logging.INFO, force=True)
    quirks = {
        "honest": lambda: None,
        "reticent": _be_reticent,
        "turncoat": _turn_coat,
        "hoarder": _hoard,
        "saboteur": _sabotage,
    }
    if conduct in quirks:
        quirks[conduct]()
    settings = NodeSettings(
        role=Role.TRAINER,
        home=home,
        rpc_url=rpc_url,
        contract=contract,
        password=DEV_PASSWORD,
        memory_bytes=2 * 2**30,
        stake=DEV_STAKE,
        max_jobs=4,
    )
    factory = None if conduct in quirks else hostile(conduct)
    run_daemon(
        settings, ForkServer.fork(), lambda node: line.send_bytes(node.address.encode()), factory
    )
