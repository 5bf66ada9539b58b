"""The terms that a job is offered on. `submit` posts them, and `tdml plan` prints them."""

from tdml.core.defaults import is_given
from tdml.core.units import ETHER, Currency, currency_named_in
from tdml.modes import mode_named
from tdml.modes.base import Mode
from tdml.protocol.terms import MAX_SEATS, Terms
from tdml.wallet import Address, parse_address
from tdml_client.differences import quorum_of, why_several
from tdml_client.job import Job, mode_name
from tdml_client.judges import Judges
from tdml_client.posting import posting_for
from tdml_client.posting_records import Conditions, Posting, Request
from tdml_client.preparation import Prepared
from tdml_client.settings import parse_amount

DEFAULT_PIPELINES = 4


def pipelines_for(
    job: Job, servers: int = MAX_SEATS, trainers: int = MAX_SEATS, mode: type[Mode] | None = None
) -> int:
    """One, unless the job says or needs several: then as many as can be staffed, up to a few."""
    mode = mode or mode_named(mode_name(job))
    if job.pipelines or job.stages == "auto" or not why_several(job, mode):
        return job.pipelines or 1
    staffed = mode.most_pipelines(servers, trainers, job.stages)
    return max(1, min(max(DEFAULT_PIPELINES, job.top_k or 0), staffed))


def allowed(job: Job) -> tuple[Address, ...]:
    return tuple(dict.fromkeys(map(parse_address, job.allow or ())))


def request_of(job: Job, currency: Currency = ETHER) -> Request:
    return Request(
        budget=parse_amount("budget", job.budget, currency),
        bond=None if job.bond is None else parse_amount("bond", job.bond, currency),
        audit_rate=job.audit_rate,
        allow=allowed(job),
        quorum=quorum_of(job),
        round_timeout=job.round_timeout if is_given(job.round_timeout) else None,
        hire_timeout=job.hire_timeout,
        appeal_window=job.appeal_window,
        budget_has_unit=isinstance(job.budget, str) and job.budget.strip()[-1:].isalpha(),
    )


def usual_posting(job: Job, prepared: Prepared) -> Posting:
    """Without a network: at the default price, with gas at 1 gwei."""
    conditions = Conditions(currency=currency_named_in(job.budget))
    return posting_for(request_of(job, conditions.currency), prepared, [Judges()], conditions)


def terms_of(job: Job, prepared: Prepared) -> Terms:
    return usual_posting(job, prepared).terms
