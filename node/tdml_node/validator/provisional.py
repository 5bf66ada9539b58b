"""The next model as it stands before a round's audits, which seats may start the next round on."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from tdml.core import Digest, MissingBlobError, StorageError
from tdml.judging.combiner import Combination
from tdml.protocol.state import AttemptState, JobState, Stamp
from tdml.storage.vault import Vault
from tdml.training.parts import Snapshot
from tdml.training.spec import JobSpec
from tdml.wallet import Address


@dataclass(frozen=True)
class _Offer:
    sealed: Stamp | None
    combination: Combination
    seats: frozenset[Address]


class ProvisionalModels:
    """Kept in memory: after a restart the attempt is judged again, and that makes a new offer.

    No method reads a store, so each can be a predicate of `Watch.wait`.
    """

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self._offers: dict[int, _Offer] = {}

    def offer(
        self, job: int, sealed: AttemptState, seats: Collection[Address], combination: Combination
    ) -> None:
        self._offers[job] = _Offer(sealed.sealed, combination, frozenset(seats))
        self._notify()

    def withdraw(self, job: int) -> None:
        self._offers.pop(job, None)

    def withdraw_unless(self, job: int, final: Digest) -> Digest | None:
        """Returns the model that was on offer, if it is not `final`."""
        if (offer := self._offers.get(job)) is None or offer.combination.model == final:
            return None
        self.withdraw(job)
        return offer.combination.model

    def offered_to(self, job: JobState, address: Address) -> Combination | None:
        """Only while its attempt is judged, and to a seat that is due to sit in the next."""
        offer, attempt = self._offers.get(job.id), job.current
        if not (offer and attempt and attempt.sealed and attempt.sealed == offer.sealed):
            return None
        doubted = address in attempt.challenges or address in attempt.equivocated
        leaves = job.stopping or address in job.resigned or address in job.barred
        return offer.combination if address in offer.seats and not (doubted or leaves) else None


def make_durable(model: Digest, spec: JobSpec, models: Vault) -> None:
    """For one that was built with no second copies, and not synced."""
    snapshot = Snapshot.read(model, models)
    mutable = [number for number, part in enumerate(spec.parts) if part.mutable]
    for digest in (*snapshot.digests_of(mutable, snapshot.optimizer_state), model):
        models.keep_copy(digest)
        models.sync([digest])


def delete_provisional(model: Digest, final: Digest, job: JobState, models: Vault) -> None:
    """Delete the blobs of `model` that neither `final` nor any model on the chain has."""
    closed = (each.outcome.model for each in job.history if each.outcome)
    if model in (kept := {job.terms.model, *closed, final}):
        return
    with suppress(MissingBlobError, StorageError):  # what is left goes with the job
        unused = set(Snapshot.read(model, models).digests)
        for each in kept:
            unused.difference_update(Snapshot.read(each, models).digests)
        for digest in (*unused, model):
            models.delete(digest)
