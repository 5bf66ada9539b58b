"""Submitting a job: choose its validator, check that it can run, upload it, and only then pay."""

from collections.abc import Callable
from dataclasses import dataclass

from tdml.core import JobError, TdmlError, encode
from tdml.core.units import format_wei, parse_wei
from tdml.modes import mode_named
from tdml.modes.placement import plan_for
from tdml.protocol.terms import Terms
from tdml.rpc.transfer import upload
from tdml.scheduling.hiring import machine_of
from tdml.services import messages
from tdml.services.job_vaults import FOLDS, MODELS, JobVaults, shard_name
from tdml.training.parts import Snapshot, read_parts
from tdml.training.spec import JobSpec
from tdml.wallet import Address
from tdml_client.downloads import drop_trained_parts, temporary_store
from tdml_client.job import Job
from tdml_client.metrics import Metrics
from tdml_client.preparation import Prepared, Target, Vaults
from tdml_client.round_choice import metric_named_by
from tdml_client.session import Session
from tdml_client.staffing import allowed, choose_staff
from tdml_client.terms import pipelines_for, terms_of
from tdml_client.torch_lock import TORCH_LOCK

_BLOB_OVERHEAD_BYTES = 8192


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
    pipelines = pipelines_for(job, len(staff.servers), len(staff.trainers), mode_named(mode))
    target = Target(pipelines, len(staff.servers), staff.execution_version)
    shards = mode_named(mode).lay_out(job, pipelines, target.servers).shards
    vaults = JobVaults.create(temporary_store(), shards)
    try:
        with TORCH_LOCK:
            prepared = prepare(job, target, vaults.__getitem__)
            stages, dev = prepared.notice.stages, session.connection.is_dev_chain
            terms = terms_of(job, prepared, staff.validator, staff.panel, allowed(job), dev=dev)
            _check_bond(job, terms, session.watch.ledger.nodes[staff.validator].stake)
            if len(staff.trainers) >= (stages or 1):  # with fewer, more may yet register
                plan_for(prepared.spec, stages, list(map(machine_of, staff.trainers)))
            snapshot = Snapshot.read(prepared.model_digest, vaults[MODELS])
            metrics = _checked_metrics(job, prepared.spec, snapshot, vaults)
        _upload(session, staff.validator, vaults, prepared)
        for shard in range(shards):
            vaults.store.delete_prefix(shard_name(shard))
        drop_trained_parts(prepared.spec, snapshot, vaults)
        number, receipt = session.contracts.post(terms, budget, encode(prepared.notice))
    except BaseException:
        vaults.store.delete_prefix("")
        raise
    session.watch.catch_up(receipt.block)
    return Posted(number, vaults, metrics)


def _checked_metrics(job: Job, spec: JobSpec, start: Snapshot, vaults: JobVaults) -> Metrics | None:
    if not job.metrics:
        return None
    metrics, tensors = Metrics(job.metrics), read_parts(spec.parts, start, vaults[MODELS])
    metrics.check(spec, tensors, vaults[FOLDS], metric_named_by(job.keep))
    return metrics


def _check_bond(job: Job, terms: Terms, stake: int) -> None:
    """Against all of the stake, since what other jobs have locked may be free in time."""
    if terms.validator_bond <= stake:
        return
    if terms.validator_bond > terms.bond:
        cause, way_out = "its fees, which follow from the budget", "Lower budget"
    elif job.bond is None:
        cause = f"a round's wage over the audit_rate of {job.audit_rate:g}"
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


def _upload(session: Session, validator: Address, vaults: JobVaults, prepared: Prepared) -> None:
    spec = prepared.spec_digest
    count = sum(map(len, prepared.blobs.values())) + len(prepared.blobs)
    try:
        keys = vaults.encrypt(session.directory.listing(validator).sealing_key, spec)
        size_bytes = vaults.store.used_bytes() + count * _BLOB_OVERHEAD_BYTES
        offer = messages.JobOffer(spec, keys, size_bytes)
        peer = session.directory.peer(validator)
        peer.call(messages.OFFER_JOB, offer, timeout=messages.CALL_SECONDS)
        for name, digests in prepared.blobs.items():
            upload(peer, f"{spec}/{name}", digests, vaults[name], retry_seconds=30)
    except TdmlError as error:
        raise JobError(
            f"Cannot upload the job to the validator {validator}; nothing was paid. {error}"
        ) from None
