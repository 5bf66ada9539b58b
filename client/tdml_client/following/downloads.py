"""What a client fetches from its job's validator."""

import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from tdml.core import Blobs, Digest, FormatError, MissingBlobError, TdmlError
from tdml.core.retry import retry
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.report import Report
from tdml.judging.review import committed_deliveries
from tdml.protocol.state import AttemptState, JobState
from tdml.receipts.attachment import Attachment, parts_with
from tdml.rpc.errors import PASSING_ERRORS, RefusedError
from tdml.services.job_vaults import FOLDS, MODELS, JobVaults
from tdml.services.remote_job import RemoteJob
from tdml.storage.folder import FolderStore
from tdml.training.parts import Snapshot
from tdml.training.recipe import Recipe
from tdml.training.spec import MAX_SPEC_BYTES, JobSpec
from tdml_client.following.gaps import Gaps, gaps_in
from tdml_client.session import Session

T = TypeVar("T")

RETRY_SECONDS = 60.0

_log = logging.getLogger("tdml")


def temporary_store() -> FolderStore:
    """Its folder goes when it does."""
    store = FolderStore(Path(tempfile.mkdtemp(prefix="tdml-blobs-")), synced=False)
    weakref.finalize(store, shutil.rmtree, store.path, ignore_errors=True)
    return store


def drop_trained_parts(spec: JobSpec, snapshot: Snapshot, vaults: JobVaults) -> None:
    """Free the disk of all of a model that the next round's does not share."""
    frozen = {d for part, d in zip(spec.parts, snapshot.parts, strict=True) if not part.mutable}
    for digest in set(snapshot.digests) - frozen:
        vaults[MODELS].delete(digest)


def state_dict_of(spec: JobSpec, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    held = (each for each in spec.program.tensors if each.name in tensors)
    return {key: tensors[each.name] for each in held for key in each.keys}


class Downloads:
    """A blob is downloaded once, and not at all if it is in the `vaults` of the job's upload."""

    def __init__(self, session: Session, job: JobState, vaults: JobVaults | None = None) -> None:
        self.job_id, self.domain = job.id, session.contracts.domain
        self.readable = job.client == session.address
        self._store = vaults.store if vaults else temporary_store()
        self._remote = RemoteJob(job, self.domain, session.identity, session.directory, self._store)
        if vaults:
            self._remote.vaults = vaults

    @property
    def spec(self) -> JobSpec:
        return self._with_retries(lambda: self._remote.spec)

    @cached_property
    def attachment(self) -> Attachment:
        if (digest := self.spec.attachment) is None:
            return Attachment()
        try:
            if (data := self.blob(FOLDS, digest)) is None:
                raise FormatError("The validator withholds it.")
            return Attachment.read(data, self.spec)
        except FormatError as error:  # the weights are worth having without it
            _log.warning(
                "Job %d: going on without its keep setting, config and tokenizer, as its "
                "attachment cannot be used. %s",
                *(self.job_id, error),
            )
            return Attachment()

    def recipe_if_at_hand(self) -> Recipe | None:
        return self._if_at_hand(lambda: self._remote.spec.recipe)

    def report_if_at_hand(self, digest: Digest) -> Report | None:
        return self._if_at_hand(lambda: self._remote.report(digest))

    def steps_if_at_hand(self, attempt: AttemptState) -> int | None:
        return self._if_at_hand(lambda: self._remote.steps_done(attempt))

    def tensors(
        self, model: Digest, keys: Collection[str] | None = None, seconds: float = RETRY_SECONDS
    ) -> dict[str, Tensor]:
        """By name, all of them, or with `keys` only the frozen parts that hold one of those."""
        remote = self._remote

        def fetch() -> dict[str, Tensor]:
            parts = parts_with(remote.spec, keys)
            snapshot = remote.fetch_model(model, lambda whole: [whole.parts[n] for n in parts])
            read = (
                part.read(snapshot.parts[n], remote.vaults[MODELS]) for n, part in parts.items()
            )
            return {name: tensor for each in read for name, tensor in each.items()}

        return self._with_retries(fetch, seconds)

    def drop_model(self, model: Digest) -> None:
        """One that `tensors` has read."""
        vaults = self._remote.vaults
        drop_trained_parts(self.spec, Snapshot.read(model, vaults[MODELS]), vaults)

    def validation_rows(self, seconds: float = RETRY_SECONDS) -> Blobs:
        digests = [digest for fold in self.spec.folds for digest in fold.digests]
        self._with_retries(partial(self._remote.fetch, FOLDS, digests), seconds)
        return self._remote.vaults[FOLDS]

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

    def blob(self, vault: str, digest: Digest, *, keep: bool = True) -> bytearray | None:
        """None if the validator answers, and does not give it."""
        remote = self._remote

        def fetch() -> bytearray | None:
            try:
                held = digest in remote.vaults[vault]
                remote.fetch(vault, [digest], max(MAX_SPEC_BYTES, remote.blob_limit_bytes))
                data = remote.vaults[vault].get(digest)
            except (RefusedError, MissingBlobError, FormatError):
                return None
            if not (keep or held):
                remote.vaults[vault].delete(digest)
            return data

        return self._with_retries(fetch)

    def _if_at_hand(self, fetch: Callable[[], T]) -> T | None:
        """Progress does not wait for a validator that is down: the chain has the verdicts."""
        try:
            return fetch() if self.readable else None
        except TdmlError:
            return None

    def _with_retries(self, fetch: Callable[[], T], seconds: float = RETRY_SECONDS) -> T:
        # A blob that is found damaged on this disk is deleted, and the next try downloads it.
        mending = partial(retry, fetch, on=MissingBlobError, attempts=2)
        try:
            return retry(mending, on=PASSING_ERRORS, seconds=seconds)
        except PASSING_ERRORS as error:
            raise TdmlError(
                f"The validator that holds job {self.job_id} cannot be reached. "
                f"Run `tdml fetch {self.job_id}` when it is back. {error}"
            ) from None
