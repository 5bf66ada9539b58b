"""Starting the next round from a provisional model, while the validator judges this one.

A round is a pure function of its assignment. So work that was begun on a guess at the assignment
is the round's work if the guess proves right, and is thrown away if not. Until then nothing of it
is signed, sent or recorded, and a restart forgets it.
"""

import logging
import threading
from contextlib import suppress
from dataclasses import replace

from tdml.core import Digest, StorageError, TdmlError
from tdml.judging.context import RoundContext
from tdml.proof.trace import Delivery
from tdml.protocol.state import AttemptState, JobState, Seat, Stamp
from tdml.services.job_vaults import state_name, work_name
from tdml_node.compute.finished_work import FinishedWork
from tdml_node.compute.round_runner import RoundFunction, RoundRunner
from tdml_node.compute.seat_worker import Wanted
from tdml_node.runtime.provider import ProviderNode

_NOT_OPENED = Stamp(0, 0, "")

_log = logging.getLogger(__name__)


def presumed_attempt(job: JobState, judged: AttemptState, model: Digest) -> AttemptState:
    """The one that opens next, if `judged` advances to `model` and all its work is sound."""
    round = judged.round + 1
    number = 1 + next((each.attempt for each in reversed(job.history) if each.round == round), 0)
    updates = {address: each.commitment.update for address, each in judged.commitments.items()}
    return AttemptState(
        round, number, judged.pipelines, model, "", 0, 0, _NOT_OPENED, previous_updates=updates
    )


class EarlyStart:
    """It begins when it is made. Call `take` or `drop` before the seat computes anything else.

    A seat with other stages only fetches the model. Its messages would be signed for the next
    attempt, and would convict it if that attempt began from another model. So does a member
    in a job with privacy, which would pay for work that is thrown away.
    """

    def __init__(
        self,
        node: ProviderNode,
        runner: RoundRunner,
        finished: FinishedWork,
        function: RoundFunction,
        job: JobState,
        judged: AttemptState,
        seat: Seat,
        model: Digest,
    ) -> None:
        self.judged = judged.opened
        self._node, self._runner, self._finished = node, runner, finished
        self._function, self._seat, self._validator = function, seat, job.validator
        self._remote = node.remote(job)
        self._context = self._remote.context(presumed_attempt(job, judged, model))
        self._assignment = self._context.assignment(seat)
        self._taken_for: Wanted | None = None
        self._dropped = self._fetched = False
        self._delivery: Delivery | None = None
        self._writing = threading.Lock()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def take(self, context: RoundContext, seat: Seat, wanted: Wanted) -> Delivery | None:
        """The finished work, if it is that of this open attempt. Else the round must be run."""
        if not (seat == self._seat and self._is_presumed(context)):
            self.drop()
            return None
        self._taken_for = wanted
        self._node.watch.notify()
        if self._fetched:  # or the next early start would wait for the disk to free the last model
            with suppress(StorageError):
                self._runner.release_models(context.attempt)
        self._thread.join()
        return self._delivery

    def drop(self) -> None:
        """Return once it has deleted what it wrote. A download may still be under way."""
        self._dropped = True
        self._node.watch.notify()
        with self._writing:
            pass

    def _work(self) -> None:
        context, seat = self._context, self._seat
        try:
            self._runner.fetch(context, seat, self._wanted)
            self._fetched = True
            with self._writing:
                alone = len(context.group(seat.pipeline)) == 1
                if alone and not context.spec.recipe.privacy and self._wanted():
                    self._compute()
        except TdmlError as error:  # if the model is the round's after all, it fails again then
            _log.debug("Job %d: an early start ends: %s", context.job, error)

    def _compute(self) -> None:
        job, round = self._context.job, self._context.attempt.round
        _log.info("Job %d: starting round %d early.", job, round)
        delivery = None
        try:
            delivery = self._runner.run_early(
                self._function, self._context, self._seat, self._wanted
            )
            self._node.watch.wait(lambda: self._taken_for or not self._wanted())
        finally:
            if delivery and self._taken_for:
                self._delivery = delivery
            else:
                self._delete(delivery)
                _log.info("Job %d: dropped the early work on round %d.", job, round)

    def _delete(self, delivery: Delivery | None) -> None:
        attempt, vaults = self._context.attempt, self._remote.vaults
        with suppress(StorageError):  # what is left goes at settlement
            # Before a reorg it may have signed for that attempt, and must then keep what it signed.
            if self._finished.delivery(attempt) is None:
                vaults.store.delete_prefix(work_name(attempt))
                if delivery and (state := delivery.update.carried):
                    for digest in (state, delivery.gradient_hash):
                        vaults[state_name(attempt.round)].delete(digest)

    def _wanted(self) -> bool:
        """Whether the guess can still prove right. It reads no store."""
        if self._taken_for:
            return self._taken_for()
        job, seat = self._node.watch.ledger.jobs.get(self._context.job), self._seat
        if self._dropped or not (job and job.running and job.validator == self._validator):
            return False
        if job.seat(seat.address) != seat:
            return False
        if job.current is None:
            presumed = self._context.attempt
            return (job.next_attempt, job.model) == (_number(presumed), presumed.start_model)
        if job.current.opened == self.judged:
            return True
        opened = replace(self._context, attempt=job.current)
        return job.current.seat(seat.address) == seat and self._is_presumed(opened)

    def _is_presumed(self, context: RoundContext) -> bool:
        same = _number(context.attempt) == _number(self._context.attempt)
        return same and context.assignment(self._seat) == self._assignment


def _number(attempt: AttemptState) -> tuple[int, int]:
    return attempt.round, attempt.attempt
