"""`tdml-node resign`. It is safe beside a running daemon, which then takes the bond back."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click

from tdml.core import TdmlError
from tdml_node.cli.account import transacting

if TYPE_CHECKING:
    from tdml.chain.connection import TransactionReceipt
    from tdml.chain.contracts import Contracts


@click.command()
@click.argument("number", metavar="JOB", type=int)
@transacting
def resign(
    deployments: Sequence["Contracts"], address: str, number: int
) -> Iterator[tuple[str, "TransactionReceipt"]]:
    """Give up a trainer's or a server's seat in JOB, once any round that it is in has closed.

    The seat keeps what it has earned. Its bond is free an appeal window after it leaves.
    """
    from tdml.chain.reading.job_logs import read_job
    from tdml.chain.v2.calls import Contracts as ContractsV2

    jobs = [(each, read_job(each, number)) for each in reversed(deployments)]
    held = [(each, job) for each, job in jobs if job and job.running and job.seat(address)]
    if not held:
        raise TdmlError(f"{address} has no seat in a running job {number}.")
    contracts, job = held[0]
    if not isinstance(contracts, ContractsV2):
        raise TdmlError(
            f"Job {number} is on version 1 of the contracts, where a seat cannot resign. A node "
            "that stops is dismissed, and its bond is free when the job is settled."
        )
    if address in job.resigned:
        raise TdmlError(f"{address} has resigned from job {number}, and leaves at the next close.")
    receipt = contracts.resign(number)
    if (after := read_job(contracts, number)) and after.seat(address):
        yield f"It leaves job {number} when the round closes. Keep the node up till then.", receipt
    else:
        yield f"It has left job {number}.", receipt
