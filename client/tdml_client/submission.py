"""Submitting a job: choose its validator, check that it can run, upload it, and only then pay."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tdml.chain.dev import has_play_money
from tdml.chain.sending.confirming import send_confirmed
from tdml.core import JobError, encode, warn
from tdml.modes import mode_named, mode_of
from tdml.modes.placement import plan_for
from tdml.protocol.state import JobState
from tdml.protocol.terms import Role, Terms
from tdml.scheduling.hiring import machine_of
from tdml.services.job_vaults import FOLDS, MODELS, JobVaults, shard_name
from tdml.services.remote_job import RemoteJob
from tdml.training.parts import Snapshot, read_parts
from tdml.training.spec import JobSpec
from tdml_client.card_warnings import warn_of_card_kernels
from tdml_client.differences import warn_of_short_staff
from tdml_client.extension import (
    budget_for,
    check_extension,
    check_holder,
    named_for,
    prepare_extension,
    request_for,
)
from tdml_client.following.downloads import drop_trained_parts, temporary_store
from tdml_client.following.metrics import Metrics
from tdml_client.following.round_choice import metric_named_by
from tdml_client.job import Job
from tdml_client.judges import Judges, Named, possible_judges
from tdml_client.posting import posting_for
from tdml_client.posting_records import Conditions, Posting, Request
from tdml_client.preparation import Prepared, Target, Vaults
from tdml_client.session import Session
from tdml_client.settings import parse_amount
from tdml_client.staffing import Staff, choose_staff, named_in
from tdml_client.terms import pipelines_for, request_of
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
    session.watch.refresh()
    request = request_of(job, session.contracts.currency)
    check_funds(session, request.budget)
    with TORCH_LOCK:  # an export in another thread would swallow this one's warnings
        staff, target = choose_target(session, job, mode)
    shards = mode_named(mode).lay_out(job, target.pipelines, target.servers).shards
    vaults = JobVaults.create(temporary_store(), shards)
    try:
        with TORCH_LOCK:
            prepared = prepare(job, target, vaults.__getitem__)
            posting = checked_posting(session, job, request, staff, prepared)
            snapshot = Snapshot.read(prepared.model_digest, vaults[MODELS])
            metrics = _checked_metrics(job, prepared.spec, snapshot, vaults)
        upload_job(session, posting.terms, vaults, prepared)
        for shard in range(shards):
            vaults.store.delete_prefix(shard_name(shard))
        drop_trained_parts(prepared.spec, snapshot, vaults)
        number = _post(session, posting)
    except BaseException:
        vaults.store.delete_prefix("")
        raise
    return Posted(number, vaults, metrics)


def choose_target(session: Session, job: Job, mode: str) -> tuple[Staff, Target]:
    staff = choose_staff(job, mode_named(mode), list(session.watch.ledger.nodes.values()))
    pipelines = pipelines_for(job, len(staff.servers), len(staff.trainers), mode_named(mode))
    return staff, Target(pipelines, len(staff.servers), staff.execution_version)


def checked_posting(
    session: Session, job: Job, request: Request, staff: Staff, prepared: Prepared
) -> Posting:
    """Raises `JobError` for whatever the registry shows to be in the job's way."""
    spec, stages = prepared.spec, prepared.notice.stages
    if len(staff.trainers) >= (stages or 1):  # with fewer, more may yet register
        plan_for(spec, stages, list(map(machine_of, staff.trainers)))
    options = _judges(session, named_in(job), prepared)
    posting = posting_for(request, prepared, options, Conditions.of(session))
    _check_bond(session, posting.terms, request)
    if job.panel is None and not posting.terms.has_panel:
        _warn_of_no_panel(session, posting.terms)
    if spec.program.train and spec.shards:
        trainers = mode_of(spec).placement.replicas(prepared.pipelines) * (stages or 1)
        able = posting.takers
        warn_of_short_staff(prepared.pipelines, able[Role.SERVER], trainers, able[Role.TRAINER])
    warn_of_card_kernels(spec, posting.computing)
    return posting


def extend(
    session: Session,
    old: JobState,
    rounds: int,
    budget: int | str | None,
    at_hand: JobVaults | None,
    origin: Session | None = None,
) -> Posted:
    """`at_hand` is what is left of the old job's upload, if this process submitted it.

    `origin` is the old job's deployment, if the new one is posted to another.
    """
    origin = origin or session
    check_extension(old, session.address, rounds)
    given = None if budget is None else parse_amount("budget", budget, session.contracts.currency)
    domain, store = origin.contracts.domain, temporary_store()
    remote = RemoteJob(old, domain, origin.identity, origin.directory, store)
    holder = remote.holder_that_is_up() if old.terms.standby else old.validator
    check_holder(old, session.watch.ledger.nodes.get(holder), holder)
    vaults = JobVaults.create(temporary_store(), len(remote.spec.shards))
    budget = given or budget_for(old, int(rounds), remote.mode.retries)
    check_funds(session, budget)
    with TORCH_LOCK:
        prepared = prepare_extension(old, remote, int(rounds), vaults.__getitem__)
        request = request_for(old, prepared, budget)
        choices = named_for(old, holder, same_deployment=origin is session)
        options = (each for named in choices for each in _judges(session, named, prepared))
        posting = posting_for(request, prepared, options, Conditions.of(session))
    _check_bond(session, posting.terms, request)
    if origin is not session:  # a validator copies blobs only within one deployment
        _download_lacking(remote, prepared, vaults)
    upload_job(session, posting.terms, vaults, prepared, old.id if origin is session else None)
    drop_trained_parts(prepared.spec, Snapshot.read(prepared.model_digest, vaults[MODELS]), vaults)
    for name in (MODELS, FOLDS) if at_hand else ():
        for digest in prepared.blobs[name]:
            if at_hand and digest in at_hand[name]:
                vaults[name].put(at_hand[name].get(digest))
    return Posted(_post(session, posting), vaults, None)


def _judges(session: Session, named: Named, prepared: Prepared) -> Iterator[Judges]:
    notice = prepared.notice
    return possible_judges(session, named, notice.execution_version, portable=notice.portable)


def _download_lacking(remote: RemoteJob, prepared: Prepared, vaults: JobVaults) -> None:
    for name, digests in prepared.blobs.items():
        for digest in digests:
            if digest not in vaults[name]:
                remote.fetch(name, [digest])
                vaults[name].put(remote.vaults[name].get(digest))
                remote.vaults[name].delete(digest)


def _post(session: Session, posting: Posting) -> int:
    """Its number holds only once it is confirmed, since a reorg can put another job first."""
    contracts, said = session.contracts, (posting.terms, posting.budget, encode(posting.notice))
    receipt = send_confirmed(session.watch, contracts.sender, lambda: contracts.post(*said)[1])
    return contracts.job_posted_in(receipt)


def _checked_metrics(job: Job, spec: JobSpec, start: Snapshot, vaults: JobVaults) -> Metrics | None:
    if not job.metrics:
        return None
    metrics, tensors = Metrics(job.metrics), read_parts(spec.parts, start, vaults[MODELS])
    metrics.check(spec, tensors, vaults[FOLDS], metric_named_by(job.keep))
    return metrics


def _warn_of_no_panel(session: Session, terms: Terms) -> None:
    if terms.standby:
        warn(
            "The standby is the only other validator that could sit on the job's panel, so the "
            "job has no panel. Nobody can then appeal, or demand the model. Leave standby out, "
            "start a third validator, or give panel=[] to accept that."
        )
    elif not has_play_money(session.connection):
        warn(
            "No other validator can check this job's validator, so the job has no panel. You "
            "cannot appeal if it cheats, or make it hand over the model. Ask the network's owner "
            "to admit a second validator, or give Job(panel=[]) to accept the risk."
        )


def _check_bond(session: Session, terms: Terms, request: Request) -> None:
    """Against all of the stake, since what other jobs have locked may be free in time."""
    money = session.contracts.currency.format
    for validator in filter(None, (terms.validator, terms.standby)):
        if terms.validator_bond <= (stake := session.watch.ledger.nodes[validator].stake):
            continue
        if terms.validator_bond > terms.bond:
            cause, way_out = "what it can award", "Lower budget or rounds"
        elif request.bond is None:
            cause = f"a round's wage over the audit_rate of {request.audit_rate:g}"
            way_out = "Raise audit_rate, lower budget or give a smaller bond"
        else:
            cause, way_out = "the job's bond", "Lower bond"
        raise JobError(
            f"The validator {validator} would have to put up a bond of "
            f"{money(terms.validator_bond)} ({cause}), and its whole stake is "
            f"{money(stake)}. {way_out}, or name another validator. Nothing was paid."
        )


def check_funds(session: Session, budget: int) -> None:
    contracts = session.contracts
    held, money = contracts.holdings(session.address), contracts.currency.format
    if held < budget + (contracts.token is None):
        raise JobError(
            f"The budget is {money(budget)} plus gas, and {session.address} holds "
            f"{money(held)}. Lower the budget or fund the account."
        )
