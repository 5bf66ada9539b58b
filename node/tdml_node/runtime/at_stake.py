"""Whether a job can cost a node so soon that it must read every block."""

from tdml.chain.ledger import Ledger
from tdml.chain.timing.pacing import MAX_IDLE_SECONDS
from tdml.protocol.state import JobState, JobStatus
from tdml.wallet import Address

_LEISURELY_SECONDS = 6 * MAX_IDLE_SECONDS
"""A deadline of this length can be met even if an idle poll is the first to see it."""


def is_at_stake(job: JobState, address: Address, ledger: Ledger) -> bool:
    terms = job.terms
    if job.status is JobStatus.SETTLED:
        return False
    holds = address in (terms.validator, terms.standby)
    if job.running and (holds or job.seat(address) or address in job.applicants):
        return True
    party = holds or job.seat(address) or address in job.earned or address in job.left
    if any(party or address in (each.panel or terms.panel) for each in job.open_appeals):
        return True
    if not (job.accepted and terms.has_panel):
        return False
    own = ledger.nodes.get(address)
    may_judge = address in terms.panel or (own is not None and terms.panel_pool in own.pools)
    hearing_seconds = terms.hearing_timeout
    shortest = min(hearing_seconds, terms.appeal_window) if party else hearing_seconds
    return bool(party or may_judge) and shortest < _LEISURELY_SECONDS
