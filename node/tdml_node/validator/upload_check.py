"""Whether an upload is whole, and is one that every panel member could fetch and read."""

from collections.abc import Iterable

from tdml.core import Blobs, Digest, FormatError, digest_record
from tdml.core.tensors import unpack
from tdml.proof.executor import Executor
from tdml.rpc.transfer import check_size
from tdml.services.job_reader import JobReader
from tdml.services.job_vaults import FOLDS, MODELS, JobVaults
from tdml.training.parts import Snapshot
from tdml.training.spec import MAX_SPEC_BYTES, JobSpec
from tdml_node.validator.job_store import StoredJob


class _Upload(JobReader):
    def __init__(self, held: StoredJob) -> None:
        super().__init__(held.offer.spec)
        self._vaults = held.vaults
        self.read: set[tuple[str, Digest]] = set()

    @property
    def vaults(self) -> JobVaults:
        return self._vaults

    def _obtain(self, name: str, digests: Iterable[Digest], limit_bytes: int) -> None:
        vault = self._vaults[name]
        for digest in digests:
            if digest not in vault:
                raise FormatError(f"The upload lacks blobs of its {name}. Submit the job again.")
            check_size(digest, vault.size(digest), limit_bytes)
            self.read.add((name, digest))


def read_upload(upload: JobReader, model: Digest) -> Snapshot:
    """Obtain every blob that the client wrote."""
    spec, snapshot = upload.spec, upload.fetch_model(model)
    for shard in range(len(spec.shards)):
        upload.fetch_shard(shard)
    upload.fetch(FOLDS, [digest for fold in spec.folds for digest in fold.digests])
    if spec.attachment:
        upload.fetch(FOLDS, [spec.attachment], max(MAX_SPEC_BYTES, upload.blob_limit_bytes))
    return snapshot


def admit_upload(held: StoredJob, model: Digest, executor: Executor) -> None:
    """Raise a `TdmlError` for a flaw, and otherwise store every blob twice.

    Call it once the spec is known to be valid.
    """
    upload = _Upload(held)
    spec, snapshot = upload.spec, read_upload(upload, model)
    if flaw := _snapshot_flaw(spec, model, snapshot):
        raise FormatError(f"The job's model {flaw}. Submit it with an unmodified client.")
    executor.run(_read_model, spec, snapshot, held.vaults[MODELS])
    for name, digest in upload.read:
        held.vaults[name].verify(digest)
        held.vaults[name].keep_copy(digest)


def _snapshot_flaw(spec: JobSpec, model: Digest, snapshot: Snapshot) -> str | None:
    if snapshot.format_version() > spec.execution_version:  # old trainers must read it
        return "is laid out for a later execution version"
    if digest_record(snapshot) != model:
        return "is not encoded in the canonical way"
    if len(snapshot.parts) != len(spec.parts):
        return f"lists {len(snapshot.parts)} parts, and its spec has {len(spec.parts)}"
    trained = {number for number, part in enumerate(spec.parts) if part.mutable}
    states = snapshot.optimizer_state, snapshot.inner_state, *snapshot.pipeline_states.values()
    if stray := sorted({number for state in states for number in state} - trained):
        return f"lists optimizer state for part {stray[0]}, which the job does not train"
    return None


def _read_model(spec: JobSpec, snapshot: Snapshot, models: Blobs) -> None:
    for part, digest in zip(spec.parts, snapshot.parts, strict=True):
        part.read(digest, models)
    for digest in set(snapshot.digests) - set(snapshot.parts):
        unpack(models.get(digest))
