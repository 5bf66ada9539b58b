"""Getting seats to show the blobs that their traces name, and noting which of them did not."""

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from tdml.core import Blobs, Bytes, Digest, TdmlError
from tdml.judging.carried_state import CarriedState
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.sources import EvidenceSource
from tdml.protocol.state import Seat
from tdml.training.spec import Task
from tdml.wallet import Address


class NotShownError(TdmlError):
    """A replay needs a blob that its seat owes, and never showed."""


class MissedChallengeError(Exception):
    """It is no `TdmlError`, which would pass for a replay that failed."""


@dataclass(frozen=True)
class _Lacking:
    """Tells a blob that was never shown from one that the judge has lost."""

    blobs: Blobs
    unshown: frozenset[Digest]

    def put(self, pieces: Bytes | Iterable[Bytes]) -> Digest:
        return self.blobs.put(pieces)

    def get(self, digest: Digest) -> bytearray:
        if digest in self.unshown and digest not in self.blobs:
            raise NotShownError(f"The blob {digest} was never shown.")
        return self.blobs.get(digest)

    def __contains__(self, digest: Digest) -> bool:
        return digest in self.blobs


class Openings:
    """Serves the audits of one attempt."""

    def __init__(
        self,
        context: RoundContext,
        deliveries: Deliveries,
        source: EvidenceSource,
        state: CarriedState,
    ) -> None:
        self._context, self._deliveries = context, deliveries
        self._source, self._state = source, state
        self.refused: set[Address] = set()
        """These answered a challenge, and still did not show what they owed."""
        self.offline: set[Address] = set()
        """These could not be reached, and so were not challenged."""

    def missing(self, digests: Collection[Digest]) -> list[Digest]:
        return sorted({each for each in digests if each not in self._context.stores.artifacts})

    def request(self, seat: Seat, digests: Collection[Digest], *, state: bool = False) -> bool:
        """With `state`, also for the optimizer state that the seat began its round with."""
        missing = self.missing(digests)
        shown = not missing or self._source.request(seat, missing)
        return (not state or self._state.obtain(seat)) and shown

    def demand(self, seat: Seat, digests: Collection[Digest], *, state: bool) -> bool:
        """Ask the seat and the senders of its inputs at once. A seat that refuses is challenged."""
        wanted = self._held_by_senders(seat, self.missing(digests))
        with ThreadPoolExecutor(len(wanted) + 1, "openings") as threads:
            asked = [threads.submit(self.request, *each) for each in wanted.items()]
            self.request(seat, digests, state=state)
            for each in asked:
                each.result()
        if not self._owed(seat, digests, state):
            return True
        if self._context.spec.execution_version == 1 or seat.address in self.refused:
            return False
        if not self._source.refused(seat):
            self.offline.add(seat.address)
            return False
        if not (shown := self.challenge(seat, digests, state=state)):
            self.refused.add(seat.address)
        return shown

    def challenge(self, seat: Seat, digests: Collection[Digest], *, state: bool) -> bool:
        """Whether the blobs came. Raises `MissedChallengeError` if no answer did."""
        before = None
        # A state is named only once the update that binds it is here.
        while (owed := self._owed(seat, digests, state)) and owed != before:
            if not self._source.challenge(seat, owed):
                raise MissedChallengeError
            before = owed
        return not owed

    def tasks(self, seats: Collection[Seat]) -> list[Task]:
        """Theirs, in which a blob that one of them owes raises `NotShownError` if it is needed."""
        unshown, every = set[Digest](), range(self._context.spec.recipe.segments)
        for seat in seats:
            delivery = self._deliveries.get(seat.address)
            unshown.update(self._owed(seat, delivery.inputs(every) if delivery else (), True))
        return [
            replace(
                task,
                artifacts=_Lacking(task.artifacts, frozenset(unshown)),
                carried=_Lacking(task.carried, frozenset(unshown)),
            )
            for task in map(self._context.task, seats)
        ]

    def _owed(self, seat: Seat, digests: Collection[Digest], state: bool) -> list[Digest]:
        return self.missing(digests) + (self._state.missing(seat) if state else [])

    def _held_by_senders(self, seat: Seat, digests: list[Digest]) -> dict[Seat, list[Digest]]:
        """Whoever sent a boundary tensor holds it too."""
        wanted, heard = set(digests), self._deliveries[seat.address].received
        listed = {each.message for each in heard if each.message.payload in wanted}
        held = {
            sender: [each.payload for each in theirs.sent if each in listed]
            for sender in self._context.group(seat.pipeline)
            if (theirs := self._deliveries.get(sender.address))
        }
        return {sender: payloads for sender, payloads in held.items() if payloads}
