"""Answering a challenge. A missed answer costs the bond, so it rests on nothing but the chain."""

import contextlib
import threading
from collections.abc import Callable

from tdml.chain.contracts import Contracts
from tdml.chain.sender import Sender, averting_loss
from tdml.core import Digest, StorageError, TdmlError, digest_of, encode
from tdml.protocol.state import AttemptState, JobState
from tdml.rpc.errors import retry_while
from tdml.scheduling.asks import WEI_PER_ETHER
from tdml_node.runtime.node import Node


def challenged_in(node: Node, job: JobState) -> AttemptState | None:
    """The open attempt, if the node has a challenge in it that it can still answer."""
    attempt = job.attempt_of(node.address)
    challenge = attempt.challenges.get(node.address) if attempt else None
    in_time = challenge and not challenge.answer and node.watch.now() <= challenge.deadline
    return attempt if in_time else None


def halfway(node: Node, attempt: AttemptState) -> float:
    """Between now and the challenge's deadline."""
    return (node.watch.now() + attempt.challenges[node.address].deadline) / 2


def answer_challenge(
    node: Node, job: int, attempt: AttemptState, upload: Callable[[list[Digest]], None]
) -> None:
    """The answer goes on the chain even if the validator stalls, the disk is full or gas is dear.

    `upload` hands the validator what is owed, and names the inputs in the list that it is given.
    """
    inputs, give_up = list[Digest](), halfway(node, attempt)

    def try_to() -> None:
        with contextlib.suppress(TdmlError):
            retry_while(lambda: upload(inputs), lambda: node.watch.now() < give_up)

    uploading = threading.Thread(target=try_to, daemon=True)
    uploading.start()
    uploading.join(give_up - node.watch.now())
    with averting_loss(_bond_wei(node, node.job(job))):
        try:
            node.send(node.contracts.answer, job, digest_of(encode(inputs)))
        except StorageError:  # no room for the journal; the contracts refuse a second answer
            connection = node.contracts.connection
            bare = Contracts(connection, node.contracts.address, Sender(connection, node.wallet))
            node.send(bare.answer, job, digest_of(encode(inputs)))


def _bond_wei(node: Node, job: JobState) -> int:
    """0 if it is in a token, and the operator has not said what that is worth."""
    if node.contracts.token is None:
        return job.terms.bond
    rate = node.settings.gas_rate
    return job.terms.bond * WEI_PER_ETHER // rate if rate else 0
