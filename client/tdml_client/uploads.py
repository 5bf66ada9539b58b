"""Getting a job's blobs to its validator, before anything is paid."""

from collections.abc import Iterator, Sequence

from tdml.core import Digest, JobError, TdmlError
from tdml.protocol.terms import Terms
from tdml.services import messages
from tdml.services.job_vaults import JobVaults
from tdml.wallet import Address
from tdml_client.preparation import Prepared
from tdml_client.session import Session

_BLOB_OVERHEAD_BYTES = 8192
_COPY_SECONDS = 600


def upload_job(
    session: Session,
    terms: Terms,
    vaults: JobVaults,
    prepared: Prepared,
    earlier_job: int | None = None,
) -> None:
    """The validator copies from its `earlier_job` whichever blobs are not in `vaults`."""
    validator, standby = terms.validator, terms.standby
    spec, own, copied = prepared.spec_digest, {}, list[messages.CopyRequest]()
    for name, digests in prepared.blobs.items():
        own[name] = [each for each in digests if not earlier_job or each in vaults[name]]
        for some in _in_lists(sorted(set(digests) - set(own[name]))):
            source = messages.BlobList(f"{earlier_job}/{name}", some)
            copied.append(messages.CopyRequest(source, f"{spec}/{name}"))
    count = sum(map(len, prepared.blobs.values())) + len(prepared.blobs)
    size_bytes = vaults.store.used_bytes() + count * _BLOB_OVERHEAD_BYTES
    try:
        peer, seconds = session.directory.peer(validator), messages.CALL_SECONDS
        for each in copied:
            size_bytes += peer.call(messages.MEASURE_BLOBS, each.source, timeout=seconds).size_bytes
        keys = vaults.encrypt(session.directory.listing(validator).sealing_key, spec)
        peer.call(messages.OFFER_JOB, messages.JobOffer(spec, keys, size_bytes), timeout=seconds)
        for each in copied:
            peer.call(messages.COPY_BLOBS, each, timeout=_COPY_SECONDS)
        sink = session.directory.blobs(validator)
        for name, digests in own.items():
            sink.upload(f"{spec}/{name}", digests, vaults[name], retry_seconds=30)
    except TdmlError as error:
        raise JobError(
            f"Cannot upload the job to the validator {validator}; nothing was paid. {error}"
        ) from None
    if standby:
        _offer_to_standby(session, standby, vaults, spec, size_bytes)


def _offer_to_standby(
    session: Session, standby: Address, vaults: JobVaults, spec: Digest, size_bytes: int
) -> None:
    """It gets only the keys, and copies the blobs from the validator once the job is posted."""
    try:
        keys = vaults.encrypt(session.directory.listing(standby).sealing_key, spec)
        offer, peer = messages.JobOffer(spec, keys, size_bytes), session.directory.peer(standby)
        peer.call(messages.OFFER_JOB, offer, timeout=messages.CALL_SECONDS)
    except TdmlError as error:
        raise JobError(
            f"Cannot offer the job to the standby {standby}; nothing was paid. {error}"
        ) from None


def _in_lists(digests: Sequence[Digest]) -> Iterator[tuple[Digest, ...]]:
    for first in range(0, len(digests), messages.MAX_LISTED_BLOBS):
        yield tuple(digests[first : first + messages.MAX_LISTED_BLOBS])
