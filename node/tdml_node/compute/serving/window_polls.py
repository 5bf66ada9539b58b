"""A seat's calls to a service's validator: it commits to each window, and checks its pay."""

from collections.abc import Callable
from functools import partial

from tdml.core import AbandonedError
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.metadata import service_of
from tdml.protocol.state import JobState, Seat
from tdml.protocol.terms import BPS
from tdml.rpc.errors import retry_while
from tdml.services.messages import POLL_SECONDS, AttemptId
from tdml.services.serving import POLL_AS_SEAT, SeatPoll
from tdml.serving.answers import SignedRequest
from tdml.serving.metering import shortfall_bps
from tdml.serving.windows import commitment_to
from tdml_node.compute.seat_worker import Wanted
from tdml_node.runtime.provider import ProviderNode

_CALL_SECONDS = 3 * POLL_SECONDS
"""Short, since a seat that is silent for long counts as dead."""
_LEAST_PAUSE_SECONDS = 0.05


class WindowPolls:
    """For a trainer and a server alike. `tally` gives the owner's highest signed total."""

    def __init__(
        self, node: ProviderNode, job: int, tally: Callable[[], SignedRequest | None]
    ) -> None:
        self._node, self._job, self._tally = node, job, tally
        self._claims: dict[int, int] = {}
        """By window, the total that went with the first commitment to the next one."""
        self._checked = max(0, len(node.job(job).history) - 1)
        """How many of the job's closed windows need no further look."""

    def run(self, seat: Seat, wanted: Wanted) -> None:
        """For as long as it is wanted."""
        asked: AttemptId | None = None
        while wanted():
            try:
                news = retry_while(partial(self._poll, seat, asked), wanted)
            except AbandonedError:
                return
            if news == asked:  # a validator that holds no call must not make this one spin
                self._node.watch.wait(lambda: False, _LEAST_PAUSE_SECONDS)
            asked = news

    def _poll(self, seat: Seat, asked: AttemptId | None) -> AttemptId | None:
        self._check_pay(seat)  # also while the validator answers no poll
        job, tally = self._node.job(self._job), self._tally()
        commitment = self._commit(job, seat, asked, tally) if asked else None
        poll = SeatPoll(job.id, tally, commitment)
        return self._node.remote(job).call(POLL_AS_SEAT, poll, _CALL_SECONDS).next_window

    def _commit(
        self, job: JobState, seat: Seat, window: AttemptId, tally: SignedRequest | None
    ) -> SignedCommitment:
        if job.current and job.current.round + 1 == window.round:
            self._claims.setdefault(job.current.round, tally.request.accepted_rows if tally else 0)
        commitment = commitment_to(job, seat, window.round, window.attempt)
        return commitment.sign(self._node.contracts.domain, self._node.wallet)

    def _check_pay(self, seat: Seat) -> None:
        """If the next window took the seat, the validator had its claim before the close."""
        # Under the ledger's lock, or the next window might show without its commitments.
        job = self._node.watch.wait(partial(self._node.job, self._job))
        if not job or not (service := service_of(job)):
            return
        unchecked, self._checked = job.history[self._checked :], len(job.history)
        for closed in unchecked:
            claim, following = self._claims.pop(closed.round, 0), job.attempt(closed.round + 1, 1)
            known = claim if following and following.has_committed(seat.address) else 0
            if short := shortfall_bps(job, closed, seat.address, known, service.rows_per_window):
                rows = -(-short * service.rows_per_window // BPS)
                reason = f"window {closed.round} left about {rows:,} acknowledged rows unpaid"
                self._node.resign(job.id, reason)
