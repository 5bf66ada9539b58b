"""A ledger's start from the contracts' state, in place of the logs that came before.

It is passed as a log of its own kind, so it is saved, undone and folded again as any other is.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec
from eth_utils.crypto import keccak

from tdml.chain.connection import BlockHeader, Log
from tdml.chain.v2 import series
from tdml.chain.v2.tally import job_of, number_of
from tdml.core import Record
from tdml.protocol.state import NodeState
from tdml.wallet import Address

if TYPE_CHECKING:
    from tdml.chain.ledger import Ledger

_TOPICS = (keccak(b"TDML baseline"),)
_FIRST_INDEX = 2**23
"""Beyond every log that a block can hold."""


class RegistryState(Record, frozen=True, tag=True):
    nodes: tuple[NodeState, ...]
    admitted: frozenset[Address]
    revoked: frozenset[Address]
    burnt: int


class Baseline(Record, frozen=True, tag=True):
    registry: RegistryState
    event_counts: dict[str, int]
    unread: dict[int, bool]
    unread_unaccepted: frozenset[int]
    job_logs: tuple[Log, ...]
    """All that the ledger lacks of the jobs that are to be in it."""


class EarlierJobs(Record, frozen=True, tag=True):
    """Jobs that a baseline left out, with their logs up to its block."""

    job_logs: tuple[Log, ...]


def as_log(
    record: Baseline | EarlierJobs, address: Address, at: BlockHeader, place: int = 0
) -> Log:
    """Those of one block are applied in order of `place`."""
    data = msgspec.json.encode(record)
    return Log(address, _TOPICS, data, at.number, at.hash, at.timestamp, "", _FIRST_INDEX + place)


def apply_if_baseline(ledger: "Ledger", log: Log) -> bool:
    if log.topics != _TOPICS:
        return False
    record: Baseline | EarlierJobs = msgspec.json.decode(log.data, type=Baseline | EarlierJobs)
    apply_job_logs(ledger, record.job_logs)
    if isinstance(record, Baseline):
        registry, ledger.unread = record.registry, record.unread
        ledger.unread_unaccepted = record.unread_unaccepted
        ledger.jobs = {n: job for n, job in ledger.jobs.items() if n not in record.unread}
        ledger.nodes = {node.address: node for node in registry.nodes}
        ledger.balances = {node.address: node.balance for node in registry.nodes}
        ledger.admitted, ledger.revoked = registry.admitted, registry.revoked
        ledger.burnt, ledger.baseline_block = registry.burnt, log.block
        ledger.event_counts |= record.event_counts
    return True


def apply_job_logs(ledger: "Ledger", logs: Iterable[Log]) -> None:
    """Those of some jobs alone. A job that the ledger lacks must begin with its `JobPosted`."""
    counts = ledger.event_counts
    kept = counts.get(series.JOBS_CONTRACT, 0)
    for log in logs:
        if (job := job_of(log)) not in ledger.jobs:
            ledger.unread = {n: settled for n, settled in ledger.unread.items() if n != job}
            counts[series.JOBS_CONTRACT], counts[series.of_job(job)] = number_of(log) - 1, 0
        ledger.apply(log)
    counts[series.JOBS_CONTRACT] = kept
    ledger.jobs = dict(sorted(ledger.jobs.items()))
