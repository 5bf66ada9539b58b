"""Submitting a job: choose its validator, check that it can run, upload it, and only then pay."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from tdml.core import JobError, TdmlError, encode
from tdml.core.units import format_wei, parse_wei
from tdml.modes import mode_named
from tdml.modes.placement import plan_for
from tdml.rpc.transfer import upload
from tdml.scheduling.hiring import machine_of
from tdml.services import messages
from tdml.services.job_vaults import JobVaults
from tdml.storage.folder import FolderStore
from tdml.wallet import Address
from tdml_client.job import Job
from tdml_client.preparation import Prepared, Target, Vaults
from tdml_client.session import Session
from tdml_client.staffing import allowed, choose_staff
from tdml_client.terms import pipelines_for, terms_of

_BLOB_OVERHEAD_BYTES = 8192


def submit(
    session: Session, job: Job, mode: str, prepare: Callable[[Job, Target, Vaults], Prepared]
) -> int:
    """The new job's id."""
    session.watch.catch_up()
    budget = parse_wei(job.budget)
    _check_funds(session, budget)
    staff = choose_staff(job, mode_named(mode), session.watch.ledger.nodes.values())
    pipelines = pipelines_for(job, len(staff.servers), len(staff.trainers), mode_named(mode))
    target = Target(pipelines, len(staff.servers), staff.execution_version)
    shards = mode_named(mode).lay_out(job, pipelines, target.servers).shards
    with tempfile.TemporaryDirectory(prefix="tdml-upload-") as folder:
        vaults = JobVaults.create(FolderStore(Path(folder), synced=False), shards)
        prepared = prepare(job, target, vaults.__getitem__)
        stages, dev = prepared.notice.stages, session.connection.is_dev_chain
        terms = terms_of(job, prepared, staff.validator, staff.panel, allowed(job), dev=dev)
        if len(staff.trainers) >= (stages or 1):  # with fewer, more may yet register
            plan_for(prepared.spec, stages, list(map(machine_of, staff.trainers)))
        _upload(session, staff.validator, vaults, prepared)
    number, receipt = session.contracts.post(terms, budget, encode(prepared.notice))
    session.watch.catch_up(receipt.block)
    return number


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
