"""Choosing the judges under whom a job can start, and warning of limits that are tight."""

from collections.abc import Iterable

from tdml.core import JobError, warn
from tdml.core.units import Currency
from tdml.modes import mode_of
from tdml.scheduling.workload import workloads_of
from tdml_client.judges import Judges
from tdml_client.members import check_members
from tdml_client.posting_draft import Draft, ServiceDraft
from tdml_client.posting_records import Conditions, Posting, Request
from tdml_client.preparation import Prepared
from tdml_client.wages import rounded_up

_TIGHT = 2
"""A round_timeout of less than so many times the estimate gets a warning."""


def posting_for(
    request: Request, prepared: Prepared, options: Iterable[Judges], conditions: Conditions
) -> Posting:
    """With the first judges under whom it can start now or, failing that, at all."""
    if request.quorum and conditions.contracts_version == 1:
        raise JobError(
            "quorum needs version 2 of the contracts, and this network has version 1. Leave it "
            "out, or ask the network's owner for `tdml-node upgrade`. Nothing was paid."
        )
    check_members(prepared.notice, prepared.pipelines, conditions.nodes.values(), request.allow)
    work = workloads_of(prepared.spec, prepared.notice, prepared.pipelines)
    postings, refusals = list[Posting](), list[JobError]()
    draft = ServiceDraft if prepared.notice.service else Draft
    for judges in options:
        try:
            postings.append(draft(request, prepared, work, judges, conditions).posting())
        except JobError as error:
            refusals.append(error)
        if postings and postings[-1].ready:
            break
    if not postings:
        raise refusals[0] if refusals else JobError("No validator can take the job.")
    posting = max(postings, key=lambda each: each.ready)
    if posting.shut_out:
        warn(posting.shut_out)
    _warn_of_tight_limits(posting, request, mode_of(prepared.spec).retries, conditions.currency)
    return posting


def _warn_of_tight_limits(
    posting: Posting, request: Request, retries: int, currency: Currency
) -> None:
    terms, seconds = posting.terms, posting.times.round
    if request.round_timeout and terms.round_timeout < _TIGHT * seconds:
        warn(
            f"round_timeout is {terms.round_timeout:,} s, and a round will take about "
            f"{seconds:,.0f} s. A round that runs over is lost. Raise round_timeout, or leave it "
            "out to have it chosen."
        )
    if retries and posting.budget < terms.min_budget + terms.round_cost:
        enough = currency.format(rounded_up(terms.min_budget + retries * terms.round_cost))
        warn(
            "The budget leaves nothing for running a round again, so one fault can end the job. "
            f"Give {enough}. What is not spent is refunded."
        )
