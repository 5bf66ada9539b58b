"""Giving the validator back a blob that it has lost. Seats only dial out, so they must ask."""

import contextlib

from tdml.core import TdmlError
from tdml.protocol.state import Seat
from tdml.rpc.errors import RefusedError
from tdml.services import messages
from tdml.services.job_vaults import WORK
from tdml_node.runtime.provider import ProviderNode

_PAUSE_SECONDS = 3.0


def return_lost_blobs(node: ProviderNode, number: int, seat: Seat) -> None:
    """For as long as the seat is held. Only what came from the validator: spec, rows, weights."""
    remote = node.remote(node.job(number))

    def left() -> bool:
        return not (job := node.job(number)).running or job.seat(seat.address) != seat

    while not node.watch.wait(left, _PAUSE_SECONDS):
        try:
            lost = remote.call(messages.GET_LOST_BLOBS, messages.JobId(number))
        except TdmlError as error:
            if isinstance(error, RefusedError):  # as a validator of the first release does
                node.watch.wait(left, messages.CALL_SECONDS)
            continue
        for digest, name in lost.vaults.items():
            with contextlib.suppress(TdmlError):
                if not name.startswith(WORK) and digest in remote.vaults[name]:
                    remote.give_back(name, digest)
