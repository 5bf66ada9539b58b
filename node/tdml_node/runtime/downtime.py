"""What a validator can lose by being down, even while it runs no job."""

from collections.abc import Iterator

from tdml.chain.ledger import Ledger
from tdml.wallet import Address


def downtime_risks(ledger: Ledger, address: Address) -> Iterator[str]:
    open_to_appeal = [
        str(job.id)
        for job in ledger.jobs.values()
        if address in job.bonded and job.terms.has_panel and not job.settled
    ]
    if open_to_appeal:
        yield (
            f"It holds jobs that are not settled: {', '.join(open_to_appeal)}. If it is down "
            "during an appeal or a demand for the model, it can lose its bond."
        )
    if (node := ledger.nodes.get(address)) and node.pools:
        yield (
            "It can still be drawn for a panel, and a missed vote can cost the panel bond. To "
            "withdraw, start it once with --no-panels."
        )
