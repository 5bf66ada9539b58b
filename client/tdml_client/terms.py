"""The terms that a job is offered on. `submit` posts them, and `tdml plan` prints them."""

import math
from typing import Any

from tdml.core import JobError
from tdml.core.units import parse_wei
from tdml.modes import mode_named, mode_of
from tdml.modes.base import Mode
from tdml.protocol.terms import MAX_SEATS, MAX_TRAINERS, Terms
from tdml.scheduling.admission import why_too_risky
from tdml.scheduling.pricing import build_terms
from tdml.training.spec import JobSpec
from tdml.wallet import Address
from tdml_client.differences import why_several
from tdml_client.job import Job, mode_name
from tdml_client.preparation import Prepared

DEFAULT_PIPELINES = 4
_MAX_PROBE_ROUNDS = 64
_APPEAL_SECONDS, _DEV_APPEAL_SECONDS = 3600, 15


def pipelines_for(
    job: Job, servers: int = MAX_SEATS, trainers: int = MAX_SEATS, mode: type[Mode] | None = None
) -> int:
    """One, unless the job says or needs several: then as many as can be staffed, up to a few."""
    mode = mode or mode_named(mode_name(job))
    if job.pipelines or job.stages == "auto" or not why_several(job, mode):
        return job.pipelines or 1
    staffed = mode.most_pipelines(servers, trainers, job.stages)
    return max(1, min(max(DEFAULT_PIPELINES, job.top_k or 0), staffed))


def terms_of(
    job: Job,
    prepared: Prepared,
    validator: Address = "",
    panel: tuple[Address, ...] = (),
    allow: tuple[Address, ...] = (),
    *,
    dev: bool = False,
    **more: Any,
) -> Terms:
    mode = mode_of(prepared.spec)
    window = job.appeal_window or (_DEV_APPEAL_SECONDS if dev else _APPEAL_SECONDS)
    terms = build_terms(
        parse_wei(job.budget),
        audit_rate=job.audit_rate,
        bond=None if job.bond is None else parse_wei(job.bond),
        retries=mode.retries,
        validator=validator,
        panel=panel,
        allow=allow,
        spec=prepared.spec_digest,
        model=prepared.model_digest,
        rounds=prepared.spec.recipe.rounds,
        pipelines=prepared.pipelines,
        max_trainers=mode.placement.trainers_due(prepared.notice.stages, 0) or MAX_TRAINERS,
        servers_commit=mode.placement.servers_compute,
        round_timeout=math.ceil(job.round_timeout),
        hire_timeout=math.ceil(job.hire_timeout or _hire_seconds(job.round_timeout, prepared.spec)),
        appeal_window=math.ceil(window),
        **more,
    )
    if risk := why_too_risky(terms):
        raise JobError(
            f"No node would take the job: {risk}. Lower its timeouts. "
            "The deadline for judging a round is round_timeout * (pipelines + 4)."
        )
    return terms


def _hire_seconds(round_timeout: float, spec: JobSpec) -> float:
    """A trainer runs its probe, and then the validator does."""
    return max(round_timeout * min(max(1, 2 * spec.probe_rounds), _MAX_PROBE_ROUNDS), 60)
