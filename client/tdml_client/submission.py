"""Submitting a job: choose its validator, check that it can run, upload it, and only then pay."""

import tempfile
from pathlib import Path

from tdml.errors import JobError, TdmlError
from tdml.protocol.state import NodeState
from tdml.protocol.terms import Role
from tdml.records import encode
from tdml.rpc.transfer import upload
from tdml.scheduling import hiring
from tdml.services import messages
from tdml.services.job_vaults import JobVaults
from tdml.storage.folder import FolderStore
from tdml.training.spec import Mode
from tdml.units import format_wei, parse_wei
from tdml.wallet import Address, parse_address
from tdml_client.job import Job
from tdml_client.preparation import Prepared, prepare, prepare_map
from tdml_client.session import Session
from tdml_client.terms import pipelines_for, terms_of

DEFAULT_PANEL = 3
_BLOB_OVERHEAD_BYTES = 8192


def submit(session: Session, job: Job, mapping: Mode | None = None) -> int:
    """The new job's id. With `mapping`, it maps the rows in `job.train` and trains nothing."""
    session.watch.catch_up()
    budget = parse_wei(job.budget)
    _check_funds(session, budget)
    validator, panel = _judges(session, job)
    allow = tuple(dict.fromkeys(map(parse_address, job.allow or ())))
    trainers = _registered(session, Role.TRAINER, allow)
    servers = len(_registered(session, Role.SERVER, allow))
    pipelines = pipelines_for(job, servers, len(trainers))
    with tempfile.TemporaryDirectory(prefix="tdml-upload-") as folder:
        vaults = JobVaults.create(FolderStore(Path(folder), synced=False), pipelines)
        if mapping:
            prepared = prepare_map(job, mapping, pipelines, vaults.__getitem__)
        else:
            prepared = prepare(job, pipelines, vaults.__getitem__, servers)
        terms = terms_of(
            job, prepared, validator, panel, allow, dev=session.connection.is_dev_chain
        )
        if len(trainers) >= (prepared.notice.stages or 1):  # with fewer, more may yet register
            hiring.plan_for(
                prepared.spec, prepared.notice.stages, list(map(hiring.machine_of, trainers))
            )
        _upload(session, validator, vaults, prepared)
    number, receipt = session.contracts.post(terms, budget, encode(prepared.notice))
    session.watch.catch_up(receipt.block)
    return number


def _check_funds(session: Session, budget: int) -> None:
    if (held := session.connection.balance(session.address)) <= budget:
        raise JobError(
            f"The budget is {format_wei(budget)} plus gas, and {session.address} holds "
            f"{format_wei(held)}. Lower the budget or fund the account."
        )


def _registered(session: Session, role: Role, allow: tuple[Address, ...] = ()) -> list[NodeState]:
    return [
        node
        for node in session.watch.ledger.nodes.values()
        if node.role is role and node.stake and (not allow or node.address in allow)
    ]


def _judges(session: Session, job: Job) -> tuple[Address, tuple[Address, ...]]:
    admitted = [node.address for node in _registered(session, Role.VALIDATOR) if node.admitted]
    if not admitted:
        raise JobError(
            "This network has no admitted validator. Start one with `tdml-node validator`."
        )
    named = tuple(dict.fromkeys(map(parse_address, job.panel or ())))
    free = [address for address in admitted if address not in named] or admitted
    validator = parse_address(job.validator) if job.validator else free[0]
    others = [address for address in admitted if address != validator]
    if validator in named:
        raise JobError(f"{validator} is the job's validator, so it cannot sit on its panel.")
    for address in (validator, *named):
        if address not in admitted:
            raise JobError(
                f"{address} is not an admitted validator. Choose from: {', '.join(admitted)}."
            )
    return validator, tuple(others[:DEFAULT_PANEL]) if job.panel is None else named


def _upload(session: Session, validator: Address, vaults: JobVaults, prepared: Prepared) -> None:
    spec = prepared.spec_digest
    count = sum(map(len, prepared.blobs.values())) + len(prepared.blobs)
    try:
        keys = vaults.encrypt(session.directory.listing(validator).sealing_key, spec)
        offer = messages.JobOffer(
            spec, keys, vaults.store.used_bytes() + count * _BLOB_OVERHEAD_BYTES
        )
        peer = session.directory.peer(validator)
        peer.call(messages.OFFER_JOB, offer, timeout=messages.CALL_SECONDS)
        for name, digests in prepared.blobs.items():
            upload(peer, f"{spec}/{name}", digests, vaults[name], patience_seconds=30)
    except TdmlError as error:
        raise JobError(
            f"Cannot upload the job to the validator {validator}; nothing was paid. {error}"
        ) from None
