"""A job's blobs as its validator or standby holds them, copied to a local store as needed."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

from tdml.core import Digest, FormatError, StorageError, TdmlError, decode
from tdml.crypto.encryption import DecryptionError
from tdml.crypto.keys import Identity
from tdml.judging.context import RoundContext
from tdml.judging.report import Report
from tdml.proof.trace import Delivery
from tdml.protocol.commitment import Domain
from tdml.protocol.metadata import notice_of
from tdml.protocol.state import AttemptState, JobState
from tdml.rpc import Method, Peer
from tdml.rpc.errors import PASSING_ERRORS, RefusedError
from tdml.rpc.methods import Q, R
from tdml.services import messages
from tdml.services.directory import Directory
from tdml.services.job_reader import JobReader
from tdml.services.job_vaults import REPORTS, JobVaults, is_state, work_name
from tdml.services.metering import TransferMeter
from tdml.storage.store import Store
from tdml.storage.vault import Vault
from tdml.wallet import Address

Holders = Callable[[], Sequence[Address]]
"""The nodes to ask, as things stand. Calls go to the first, and reads to any."""
BULK_BYTES = 8 * 2**20
"""A smaller upload ends too soon to be worth the round trips that a second connection takes."""


def holders_of(job: JobState) -> list[Address]:
    """The node that runs the job now, and then the other one, if the job has a standby."""
    named = job.validator, job.terms.validator, job.terms.standby
    return list(dict.fromkeys(filter(None, named)))


class RemoteJob(JobReader):
    """The holder decides what the caller may read. Every blob is checked against its digest."""

    def __init__(
        self,
        job: JobState,
        domain: Domain,
        identity: Identity,
        directory: Directory,
        store: Store,
        holders: Holders | None = None,
        meter: TransferMeter | None = None,
        fallback_seconds: float = messages.CALL_SECONDS,
    ) -> None:
        """Any holder but the first may be silent for only `fallback_seconds` in a read."""
        super().__init__(job.terms.spec)
        self._id, self._terms, self._notice = job.id, job.terms, notice_of(job)
        self._domain, self._identity, self._directory = domain, identity, directory
        self._store, self._meter, self._fallback_seconds = store, meter, fallback_seconds
        self._holders: Holders = holders or partial(holders_of, job)
        self._last_served: Address | None = None
        self._keys_from: Address | None = None

    @property
    def validator(self) -> Peer:
        return self._directory.peer(self._holders()[0])

    def holder_that_is_up(self) -> Address:
        """The first that still holds the job. From now on no other is asked."""
        holder = self._ask_holders(self._fetch_keys_from)
        self._holders = lambda: [holder]
        return holder

    def call(self, method: Method[Q, R], request: Q, timeout: float = messages.CALL_SECONDS) -> R:
        return self.validator.call(method, request, timeout=timeout)

    @cached_property
    def vaults(self) -> JobVaults:
        return self.fetch_keys()

    def fetch_keys(self) -> JobVaults:
        """Ask for the keys afresh, since a seat may have more once it has passed its probe."""
        self._ask_holders(self._fetch_keys_from)
        return self.vaults

    def context(self, attempt: AttemptState) -> RoundContext:
        if self._notice is None:
            raise FormatError(f"Job {self._id} has a notice that this release cannot read.")
        stores = self.vaults.stores(attempt)
        return RoundContext(self._domain, self._id, self._notice, self.spec, attempt, stores)

    def report(self, digest: Digest) -> Report:
        return decode(self._record(REPORTS, digest), Report)

    def steps_done(self, attempt: AttemptState) -> int | None:
        """Of an open attempt's steps. None if the validator will not say, as an old one cannot."""
        name = messages.AttemptId.of(self._id, attempt)
        try:
            return self.call(messages.GET_PROGRESS, name, messages.POLL_SECONDS).steps
        except RefusedError:
            return None

    def fetch_updates(self, attempt: AttemptState, report: Report) -> list[Digest]:
        """Copy what the seats handed in, and return the digests of all of it."""
        name, fetched = work_name(attempt), []
        for finding in report.findings:
            if finding.delivery:
                delivery = decode(self._record(name, finding.delivery), Delivery)
                self.fetch(name, blobs := finding.evidence(delivery))
                fetched += [finding.delivery, *blobs]
        if report.rollback:
            self.fetch(name, report.rollback.carried)
            fetched += report.rollback.carried
        return fetched

    def fetch_round(self, attempt: AttemptState, digest: Digest) -> tuple[RoundContext, Report]:
        """Copy what a replay of a closed attempt needs, but for rows. `digest` is its report's."""
        report = self.report(digest)
        self.fetch_model(attempt.start_model)
        self.fetch_updates(attempt, report)
        return self.context(attempt), report

    def upload(self, attempt: AttemptState, digests: Iterable[Digest]) -> None:
        """From the attempt's own vault, or else from those of optimizer states."""
        name, left = work_name(attempt), list(digests)
        for vault in self.vaults.states(attempt) if self.spec.recipe.carry_state else ():
            states = [digest for digest in left if digest in vault]
            self._upload(name, states, vault)
            left = [digest for digest in left if digest not in states]
        self._upload(name, left, self.vaults[name])

    def give_back(self, name: str, digest: Digest) -> None:
        """Send the validator a blob that it has lost."""
        self._upload(name, [digest], self.vaults[name])

    def fetch_into(self, local_name: str, name: str, digests: Iterable[Digest]) -> None:
        """Like `fetch`, to a vault of another name with the same key, and not synced."""
        limit_bytes = self.blob_limit_bytes
        self._download(name, digests, limit_bytes, lambda: self.vaults[local_name].unsynced())

    def _upload(self, name: str, digests: Sequence[Digest], vault: Vault) -> None:
        bulky = sum(map(vault.size, digests)) >= BULK_BYTES
        sink_of = self._directory.bulk_sink if bulky else self._directory.blobs
        sink_of(self._holders()[0]).upload(self._scope(name), digests, vault)

    def _obtain(self, name: str, digests: Iterable[Digest], limit_bytes: int) -> None:
        self._download(name, digests, limit_bytes, partial(self._target, name))

    def _download(
        self, name: str, digests: Iterable[Digest], limit_bytes: int, target: Callable[[], Vault]
    ) -> None:
        vault = target()
        if not (lacking := [digest for digest in digests if digest not in vault]):
            return

        def download_from(holder: Address) -> None:
            read = partial(self._directory.blobs(holder).download, self._scope(name), lacking)
            try:
                read(target(), limit_bytes, self._timeout(holder))
            except DecryptionError:
                if self._keys_from in (None, holder):
                    raise
                self._fetch_keys_from(holder)  # the other holder's were false
                read(target(), limit_bytes, self._timeout(holder))

        self._ask_holders(download_from)

    def _timeout(self, holder: Address) -> float:
        if holder == self._holders()[0]:
            return messages.CALL_SECONDS
        return min(messages.CALL_SECONDS, self._fallback_seconds)

    def _target(self, name: str) -> Vault:
        return self._meter.metered(self.vaults[name]) if self._meter else self.vaults[name]

    def _fetch_keys_from(self, holder: Address) -> None:
        request = messages.KeyRequest(self._id, self._identity.sealing_key)
        peer, seconds = self._directory.peer(holder), self._timeout(holder)
        keys = peer.call(messages.GET_KEYS, request, timeout=seconds).encrypted_keys
        # A state outlives all that it was computed from, so a seat stores it twice.
        spec, identity = self._terms.spec, self._identity
        self.vaults = JobVaults.decrypt(self._store, keys, spec, identity, is_state)
        self._keys_from = holder

    def _ask_holders(self, ask: Callable[[Address], None]) -> Address:
        """Returns the one that served. If none does, an error that may pass is raised first."""
        holders, errors = self._holders(), dict[Address, TdmlError]()
        # Finding out that a node is down takes seconds, so the one that served last goes first.
        for holder in sorted(holders, key=lambda each: each != self._last_served):
            try:
                ask(holder)
            except StorageError:  # this node's own
                raise
            except TdmlError as error:
                errors[holder] = error
            else:
                self._last_served = holder
                return holder
        passing = (each for each in errors.values() if isinstance(each, PASSING_ERRORS))
        raise next(passing, errors[holders[0]])

    def _scope(self, name: str) -> str:
        return f"{self._id}/{name}"
