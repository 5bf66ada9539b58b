"""What a client fetches from its job's validator, its standby, or a panel that has the model."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import TypeVar

from torch import Tensor

from tdml.chain.watch import GRACE_SECONDS
from tdml.core import (
    AbandonedError,
    Blobs,
    Digest,
    FormatError,
    MissingBlobError,
    TdmlError,
    decode,
    encode,
)
from tdml.core.retry import retry
from tdml.core.temporary import TemporaryFolder
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.report import Report
from tdml.judging.review import committed_deliveries
from tdml.proof.trace import Delivery
from tdml.protocol.settlement import demand_of
from tdml.protocol.state import AttemptState, JobState
from tdml.protocol.terms import Ruling
from tdml.receipts.attachment import Attachment, parts_with
from tdml.receipts.privacy import LastUpdate
from tdml.rpc.errors import PASSING_ERRORS, PeerUnreachableError, RefusedError
from tdml.services.job_vaults import FOLDS, MODELS, JobVaults, work_name
from tdml.services.metering import TransferMeter
from tdml.services.remote_job import RemoteJob, holders_of
from tdml.storage.folder import FolderStore
from tdml.training.parts import Snapshot
from tdml.training.recipe import Recipe
from tdml.training.spec import MAX_SPEC_BYTES, JobSpec
from tdml.wallet import Address
from tdml_client.following.gaps import Gaps, gaps_in
from tdml_client.session import Session

T = TypeVar("T")

RETRY_SECONDS = 60.0

_log = logging.getLogger("tdml")


def temporary_store() -> FolderStore:
    """Its folder goes when it does."""
    folder = TemporaryFolder("blobs")
    store = FolderStore(folder.path, synced=False)
    weakref.finalize(store, folder.close)
    return store


def drop_trained_parts(
    spec: JobSpec, snapshot: Snapshot, vaults: JobVaults, kept: Collection[Digest] = ()
) -> None:
    """Free the disk of all of a model that the next round's does not share."""
    frozen = {d for part, d in zip(spec.parts, snapshot.parts, strict=True) if not part.mutable}
    for digest in set(snapshot.digests) - frozen - set(kept):
        vaults[MODELS].delete(digest)


def state_dict_of(spec: JobSpec, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    held = (each for each in spec.program.tensors if each.name in tensors)
    return {key: tensors[each.name] for each in held for key in each.keys}


class Downloads:
    """A blob is downloaded once, and not at all if it is in the `vaults` of the job's upload."""

    def __init__(self, session: Session, job: JobState, vaults: JobVaults | None = None) -> None:
        self.job_id, self.domain = job.id, session.contracts.domain
        self.readable = job.client == session.address
        self.meter = TransferMeter(session.watch.now)
        self._watch, self._posted = session.watch, job
        self._store = vaults.store if vaults else temporary_store()
        remote = partial(RemoteJob, job, self.domain, session.identity, session.directory)
        self._remote = remote(self._store, lambda: holders_of(self._job()), self.meter)
        self._panel = remote(self._store, self._panel_with_model, self.meter)
        self._attachment: Attachment | None = None
        self._warned = False
        self._kept: set[Digest] = set()
        if vaults:
            self._remote.vaults = vaults

    @property
    def spec(self) -> JobSpec:
        return self._with_retries(lambda remote: remote.spec)

    @property
    def attachment(self) -> Attachment:
        if (digest := self.spec.attachment) is None or self._attachment:
            return self._attachment or Attachment()
        try:
            if (data := self.blob(FOLDS, digest)) is None:
                raise FormatError("The validator withholds it.")
            self._attachment = Attachment.read(data, self.spec)
        except FormatError as error:  # the weights are worth having without it
            if not self._warned:
                _log.warning(
                    "Job %d: going on without its keep setting, config and tokenizer, as its "
                    "attachment cannot be used. %s",
                    *(self.job_id, error),
                )
            self._warned = True
        return self._attachment or Attachment()

    def recipe_if_at_hand(self) -> Recipe | None:
        return self._if_at_hand(lambda remote: remote.spec.recipe)

    def report_if_at_hand(self, digest: Digest) -> Report | None:
        return self._if_at_hand(lambda remote: remote.report(digest))

    def steps_if_at_hand(self, attempt: AttemptState) -> int | None:
        return self._if_at_hand(lambda remote: remote.steps_done(attempt))

    def tensors(
        self, model: Digest, keys: Collection[str] | None = None, seconds: float = RETRY_SECONDS
    ) -> dict[str, Tensor]:
        """By name, all of them, or with `keys` only the frozen parts that hold one of those."""

        def fetch(remote: RemoteJob) -> dict[str, Tensor]:
            held = _fetch_parts(remote, model, keys).items()
            read = (remote.spec.parts[n].read(blob, remote.vaults[MODELS]) for n, blob in held)
            return {name: tensor for each in read for name, tensor in each.items()}

        return self._with_retries(fetch, seconds)

    def keep_model(self, model: Digest, keys: Collection[str] | None = None) -> None:
        """Download what `tensors` would read, and hold it on the disk from now on."""

        def fetch(remote: RemoteJob) -> None:
            self._kept.update(remote.fetch_model(model, lambda _: []).parts)
            _fetch_parts(remote, model, keys)

        self._with_retries(fetch)

    def drop_model(self, model: Digest) -> None:
        """One that `tensors` has read."""

        def drop(remote: RemoteJob) -> None:
            snapshot = Snapshot.read(model, remote.vaults[MODELS])
            drop_trained_parts(remote.spec, snapshot, remote.vaults, self._kept)

        self._from_any(drop)

    def validation_rows(self, seconds: float = RETRY_SECONDS) -> Blobs:
        def fetch(remote: RemoteJob) -> Blobs:
            remote.fetch(FOLDS, [digest for fold in remote.spec.folds for digest in fold.digests])
            return remote.vaults[FOLDS]

        return self._with_retries(fetch, seconds)

    def gaps(self, job: JobState, last_round: int) -> Gaps:
        return gaps_in(job, self.spec, last_round)

    def rounds(self, job: JobState) -> Iterator[tuple[RoundContext, Deliveries]]:
        """Each round that stands, with what its seats handed in."""

        def fetch(
            attempt: AttemptState, digest: Digest, remote: RemoteJob
        ) -> tuple[RoundContext, Deliveries]:
            remote.fetch_updates(attempt, report := remote.report(digest))
            context = remote.context(attempt)
            return context, committed_deliveries(context, report)

        for attempt in job.history:
            if attempt.outcome and attempt.outcome.advanced and not attempt.undone:
                yield self._with_retries(partial(fetch, attempt, attempt.outcome.report))

    def updates(
        self, wanted: Iterable[LastUpdate], seconds: float = RETRY_SECONDS
    ) -> dict[Digest, str]:
        """The encoded records, by digest, of those that can be had."""

        def fetch(name: str, digest: Digest, remote: RemoteJob) -> Delivery:
            remote.fetch(name, [digest], MAX_SPEC_BYTES)
            return decode(remote.vaults[name].get(digest), Delivery)

        found = {}
        for last in wanted:
            with contextlib.suppress(TdmlError):
                if last.delivery:
                    read = partial(fetch, work_name(last.attempt), last.delivery)
                    delivery = self._with_retries(read, seconds)
                    found[delivery.gradient_hash] = encode(delivery.update).decode()
        return found

    def blob(self, vault: str, digest: Digest, *, keep: bool = True) -> bytearray | None:
        """None if the validator answers, and does not give it."""

        def fetch(remote: RemoteJob) -> bytearray:
            held = digest in remote.vaults[vault]
            remote.fetch(vault, [digest], max(MAX_SPEC_BYTES, remote.blob_limit_bytes))
            data = remote.vaults[vault].get(digest)
            if not (keep or held):
                remote.vaults[vault].delete(digest)
            return data

        try:
            return self._with_retries(fetch)
        except (RefusedError, MissingBlobError, FormatError):
            return None
        except PeerUnreachableError:
            if not self._panel_with_model():
                raise
            return None  # a validator that is gone for good must not hold up the model

    def _job(self) -> JobState:
        return self._watch.ledger.jobs.get(self.job_id, self._posted)

    def _panel_with_model(self) -> list[Address]:
        demand = demand_of(self._job())
        votes = demand.votes.items() if demand else ()
        return [member for member, vote in votes if vote is Ruling.UPHELD]

    def _from_any(self, fetch: Callable[[RemoteJob], T]) -> T:
        """A panel comes first, as the validator has already failed to give what that holds."""
        with self.meter.waiting():
            with contextlib.suppress(TdmlError):
                if self._panel_with_model():
                    return fetch(self._panel)
            return fetch(self._remote)

    def _if_at_hand(self, fetch: Callable[[RemoteJob], T]) -> T | None:
        """Progress does not wait for a validator that is down: the chain has the verdicts."""
        try:
            return self._from_any(fetch) if self.readable else None
        except TdmlError:
            return None

    def _with_retries(self, fetch: Callable[[RemoteJob], T], seconds: float = RETRY_SECONDS) -> T:
        # A blob that is found damaged on this disk is deleted, and the next try downloads it.
        mending = partial(retry, partial(self._from_any, fetch), on=MissingBlobError, attempts=2)
        passing = (*PASSING_ERRORS, AbandonedError)
        if demand_of(self._job()):  # the validator has had its time
            seconds = min(seconds, GRACE_SECONDS)
        try:
            with self.meter.waiting():
                return retry(mending, on=passing, seconds=seconds)
        except passing as error:
            raise PeerUnreachableError(
                f"The validator that holds job {self.job_id} cannot be reached. "
                f"Run `tdml fetch {self.job_id}` when it is back. {error}"
            ) from None


def _fetch_parts(
    remote: RemoteJob, model: Digest, keys: Collection[str] | None
) -> dict[int, Digest]:
    numbers = parts_with(remote.spec, keys)
    snapshot = remote.fetch_model(model, lambda whole: [whole.parts[n] for n in numbers])
    return {number: snapshot.parts[number] for number in numbers}
