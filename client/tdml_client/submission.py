"""Submitting a job: choose its validator, check that it can run, upload it, and only then pay."""

from collections.abc import Callable
from dataclasses import dataclass

from tdml.core import JobError, encode
from tdml.core.units import format_wei, parse_wei
from tdml.modes import mode_named
from tdml.modes.placement import plan_for
from tdml.protocol.state import JobState
from tdml.protocol.terms import Terms
from tdml.scheduling.hiring import machine_of
from tdml.scheduling.panels import pool_for
from tdml.services.job_vaults import FOLDS, MODELS, JobVaults, shard_name
from tdml.services.remote_job import RemoteJob
from tdml.training.parts import Snapshot, read_parts
from tdml.training.spec import JobSpec
from tdml_client.differences import warn_of_short_staff
from tdml_client.extension import budget_for, check_extension, prepare_extension, terms_for
from tdml_client.following.downloads import drop_trained_parts, temporary_store
from tdml_client.following.metrics import Metrics
from tdml_client.following.round_choice import metric_named_by
from tdml_client.job import Job
from tdml_client.preparation import Prepared, Target, Vaults
from tdml_client.session import Session
from tdml_client.settings import parse_amount
from tdml_client.staffing import allowed, choose_staff
from tdml_client.terms import pipelines_for, terms_of
from tdml_client.torch_lock import TORCH_LOCK
from tdml_client.uploads import upload_job


@dataclass(frozen=True)
class Posted:
    id: int
    vaults: JobVaults
    """What is left of the upload: the spec, the frozen weights and the validation rows."""
    metrics: Metrics | None


def submit(
    session: Session, job: Job, mode: str, prepare: Callable[[Job, Target, Vaults], Prepared]
) -> Posted:
    session.watch.catch_up()
    budget = parse_wei(job.budget)
    _check_funds(session, budget)
    with TORCH_LOCK:  # an export in another thread would swallow this one's warnings
        staff = choose_staff(job, mode_named(mode), list(session.watch.ledger.nodes.values()))
    contracts, nodes, standby = session.contracts, session.watch.ledger.nodes, staff.standby
    if standby and contracts.version < 2:
        raise JobError("standby needs version 2 of the contracts. Nothing was paid.")
    pool = None
    if job.panel is None:
        pool = pool_for(nodes, staff.validator, staff.execution_version, (standby, session.address))
    panel = () if pool else staff.panel
    pipelines = pipelines_for(job, len(staff.servers), len(staff.trainers), mode_named(mode))
    target = Target(pipelines, len(staff.servers), staff.execution_version)
    shards = mode_named(mode).lay_out(job, pipelines, target.servers).shards
    vaults = JobVaults.create(temporary_store(), shards)
    try:
        with TORCH_LOCK:
            prepared = prepare(job, target, vaults.__getitem__)
            stages, dev = prepared.notice.stages, session.connection.is_dev_chain
            terms = terms_of(
                job,
                prepared,
                staff.validator,
                panel,
                allowed(job),
                dev=dev,
                standby=standby,
                panel_pool=pool,
                contracts_version=contracts.version,
                min_timeout=contracts.min_timeout,
            )
            _check_bond(session, terms, job.audit_rate if job.bond is None else None)
            if prepared.spec.program.train and prepared.spec.shards:
                due = prepared.pipelines, pipelines * (stages or 1)
                warn_of_short_staff(due[0], len(staff.servers), due[1], len(staff.trainers))
            if len(staff.trainers) >= (stages or 1):  # with fewer, more may yet register
                plan_for(prepared.spec, stages, list(map(machine_of, staff.trainers)))
            snapshot = Snapshot.read(prepared.model_digest, vaults[MODELS])
            metrics = _checked_metrics(job, prepared.spec, snapshot, vaults)
        upload_job(session, staff.validator, standby, vaults, prepared)
        for shard in range(shards):
            vaults.store.delete_prefix(shard_name(shard))
        drop_trained_parts(prepared.spec, snapshot, vaults)
        number, receipt = session.contracts.post(terms, budget, encode(prepared.notice))
    except BaseException:
        vaults.store.delete_prefix("")
        raise
    session.watch.catch_up(receipt.block)
    return Posted(number, vaults, metrics)


def extend(
    session: Session,
    old: JobState,
    rounds: int,
    budget: int | str | None,
    at_hand: JobVaults | None,
) -> Posted:
    """`at_hand` is what is left of the old job's upload, if this process submitted it."""
    check_extension(old, session.address, session.watch.ledger.nodes, rounds)
    given = None if budget is None else parse_amount("budget", budget)
    domain, store = session.contracts.domain, temporary_store()
    remote = RemoteJob(old, domain, session.identity, session.directory, store)
    vaults = JobVaults.create(temporary_store(), len(remote.spec.shards))
    budget = given or budget_for(old, int(rounds), remote.mode.retries)
    _check_funds(session, budget)
    with TORCH_LOCK:
        prepared = prepare_extension(old, remote, int(rounds), vaults.__getitem__)
    terms = terms_for(old, prepared, budget, remote.mode.retries, session.contracts.min_timeout)
    _check_bond(session, terms, None)
    upload_job(session, terms.validator, terms.standby, vaults, prepared, old.id)
    drop_trained_parts(prepared.spec, Snapshot.read(prepared.model_digest, vaults[MODELS]), vaults)
    for name in (MODELS, FOLDS) if at_hand else ():
        for digest in prepared.blobs[name]:
            if at_hand and digest in at_hand[name]:
                vaults[name].put(at_hand[name].get(digest))
    number, receipt = session.contracts.post(terms, budget, encode(prepared.notice))
    session.watch.catch_up(receipt.block)
    return Posted(number, vaults, None)


def _checked_metrics(job: Job, spec: JobSpec, start: Snapshot, vaults: JobVaults) -> Metrics | None:
    if not job.metrics:
        return None
    metrics, tensors = Metrics(job.metrics), read_parts(spec.parts, start, vaults[MODELS])
    metrics.check(spec, tensors, vaults[FOLDS], metric_named_by(job.keep))
    return metrics


def _check_bond(session: Session, terms: Terms, audit_rate: float | None) -> None:
    """Against all of the stake, since what other jobs have locked may be free in time.

    `audit_rate` is given if the bond follows from it.
    """
    stake = session.watch.ledger.nodes[terms.validator].stake
    if terms.validator_bond <= stake:
        return
    if terms.validator_bond > terms.bond:
        cause, way_out = "its fees, which follow from the budget", "Lower budget"
    elif audit_rate is not None:
        cause = f"a round's wage over the audit_rate of {audit_rate:g}"
        way_out = "Raise audit_rate, lower budget or give a smaller bond"
    else:
        cause, way_out = "the job's bond", "Lower bond"
    raise JobError(
        f"The validator {terms.validator} would have to put up a bond of "
        f"{format_wei(terms.validator_bond)} ({cause}), and its whole stake is "
        f"{format_wei(stake)}. {way_out}, or name another validator. Nothing was paid."
    )


def _check_funds(session: Session, budget: int) -> None:
    if (held := session.connection.balance(session.address)) <= budget:
        raise JobError(
            f"The budget is {format_wei(budget)} plus gas, and {session.address} holds "
            f"{format_wei(held)}. Lower the budget or fund the account."
        )
