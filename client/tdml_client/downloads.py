"""What a client fetches from its job's validator."""

import contextlib
import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from tdml.core import Digest, FormatError, MissingBlobError, TdmlError
from tdml.core.files import write_atomically
from tdml.core.retry import retry
from tdml.core.tensors import pack
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.report import Report
from tdml.judging.review import committed_deliveries
from tdml.protocol.settlement import discredited, good_model
from tdml.protocol.state import JobState
from tdml.receipts.evidence import Piece, walk_evidence
from tdml.receipts.receipt import Documents, build_receipt, wanted_documents
from tdml.rpc.errors import PASSING_ERRORS, RefusedError
from tdml.services.job_vaults import FOLDS, MODELS, REPORTS, SPEC, shard_name, work_name
from tdml.services.remote_job import RemoteJob
from tdml.storage.folder import FolderStore
from tdml.training.parts import read_parts
from tdml.training.spec import MAX_SPEC_BYTES, JobSpec
from tdml_client.evidence import EVIDENCE_FOLDER, MODEL_FILE, RECEIPT_FILE, PlainBlobs
from tdml_client.gaps import Gaps, gaps_in
from tdml_client.session import Session

T = TypeVar("T")

_RETRY_SECONDS = 60

_log = logging.getLogger("tdml")


class Downloads:
    def __init__(self, session: Session, job: JobState) -> None:
        folder = Path(tempfile.mkdtemp(prefix="tdml-download-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        store = FolderStore(folder, synced=False)
        self._remote = RemoteJob(
            job, session.contracts.domain, session.identity, session.directory, store
        )
        self._job, self._domain = job.id, session.contracts.domain

    @property
    def spec(self) -> JobSpec:
        return self._with_retries(lambda: self._remote.spec)

    def report_if_at_hand(self, digest: Digest) -> Report | None:
        """Progress does not wait for a validator that is down: the chain has the verdicts."""
        try:
            return self._remote.report(digest)
        except TdmlError:
            return None

    def state_dict(self, model: Digest) -> dict[str, Tensor]:
        return self._tensors(model)[0]

    def gaps(self, job: JobState, last_round: int) -> Gaps:
        return gaps_in(job, self.spec, last_round)

    def rounds(self, job: JobState) -> Iterator[tuple[RoundContext, Deliveries]]:
        """Each round that advanced, with what its seats handed in."""
        remote = self._remote
        for attempt in job.history:
            if attempt.outcome and attempt.outcome.advanced:
                report = self._with_retries(partial(remote.report, attempt.outcome.report))
                self._with_retries(partial(remote.fetch_updates, attempt, report))
                context = remote.context(attempt)
                yield context, committed_deliveries(context, report)

    def write(self, job: JobState, folder: Path, *, evidence: bool) -> None:
        """Write the last good model and its receipt first, so that lost evidence costs neither."""
        if fallen := discredited(job):
            _log.warning(
                "Job %d: the aggregate of round %d fell on appeal. Fetching the model before it.",
                *(job.id, fallen.round),
            )
        state_dict, constants = self._tensors(good_model(job))
        write_atomically(folder / MODEL_FILE, pack(state_dict), mode=0o644)
        del state_dict
        spec, documents = self._remote.spec, self._documents(job)
        receipt = build_receipt(
            self._domain, job, spec, documents, b"".join(pack(constants)), evidence=evidence
        )
        write_atomically(folder / RECEIPT_FILE, receipt.to_bytes(), mode=0o644)
        if evidence:
            self._write_evidence(job, documents, PlainBlobs(folder / EVIDENCE_FOLDER))

    def _tensors(self, model: Digest) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The state dict, and by name the tensors that it does not list."""
        remote = self._remote
        snapshot = self._with_retries(lambda: remote.fetch_model(model))
        tensors = read_parts(remote.spec.parts, snapshot, remote.vaults[MODELS])
        every = remote.spec.program.tensors
        return (
            {key: tensors[each.name] for each in every for key in each.keys},
            {each.name: tensors[each.name] for each in every if not each.keys},
        )

    def _documents(self, job: JobState) -> Documents:
        spec, model, *reports = wanted_documents(job)
        documents, vaults = {}, {spec: SPEC, model: MODELS} | dict.fromkeys(reports, REPORTS)
        for digest, vault in vaults.items():
            if (data := self._blob(vault, digest)) is None:
                _log.warning("Job %d: the validator withholds the report %s.", job.id, digest)
            else:
                documents[digest] = data.decode(errors="replace")
        return documents

    def _write_evidence(self, job: JobState, documents: Documents, kept: PlainBlobs) -> None:
        withheld = []

        def copy(piece: Piece) -> bytearray | None:
            with contextlib.suppress(MissingBlobError):
                return kept.get(piece.digest)
            vault = _vault_of(piece)
            if (data := self._blob(vault, piece.digest)) is None:
                withheld.append(piece.label)
            else:
                kept.put(data)
                self._remote.vaults[vault].delete(piece.digest)  # or it would be on the disk twice
            return data

        walk_evidence(job, self._remote.spec, documents, copy)
        if withheld:
            raise TdmlError(
                f"The model and its receipt are written, but the validator withholds "
                f"{len(withheld)} blob(s) of evidence. {withheld[0]} is the first. "
                "Appeal that round's aggregate while the window is open."
            )

    def _blob(self, vault: str, digest: Digest) -> bytearray | None:
        """None if the validator answers, and does not give it."""
        remote = self._remote

        def fetch() -> bytearray | None:
            try:
                remote.fetch(vault, [digest], max(MAX_SPEC_BYTES, remote.blob_limit_bytes))
                return remote.vaults[vault].get(digest)
            except (RefusedError, MissingBlobError, FormatError):
                return None

        return self._with_retries(fetch)

    def _with_retries(self, fetch: Callable[[], T]) -> T:
        try:
            return retry(fetch, on=PASSING_ERRORS, seconds=_RETRY_SECONDS)
        except PASSING_ERRORS as error:
            raise TdmlError(
                f"The validator that holds job {self._job} cannot be reached. "
                f"Run `tdml fetch {self._job}` when it is back. {error}"
            ) from None


def _vault_of(piece: Piece) -> str:
    if piece.attempt:
        return work_name(piece.attempt)
    return {"model": MODELS, "fold": FOLDS, "shard": shard_name(piece.pipeline)}[piece.kind]
