"""A seat's life in a job of rounds: once enrolled, it trains, commits and delivers each one."""

import contextlib
import logging
import math
import threading
from collections import deque
from collections.abc import Iterator
from functools import partial

from tdml.core import AbandonedError, Digest, StorageError, TdmlError, encode
from tdml.judging.carried_state import starting_blobs
from tdml.judging.context import RoundContext
from tdml.proof.profile import Profile
from tdml.proof.trace import Delivery, first_leaf
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.metadata import notice_of
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.rpc.errors import RefusedError, retry_while
from tdml.services import messages
from tdml.services.job_vaults import work_name
from tdml.training.spec import Cuts
from tdml_node.compute.early_start import EarlyStart
from tdml_node.compute.finished_work import FinishedWork
from tdml_node.compute.round_runner import RoundFunction, RoundRunner, train
from tdml_node.compute.seat_worker import Wanted
from tdml_node.compute.session import Session
from tdml_node.runtime.node import Duty
from tdml_node.runtime.provider import ProviderNode
from tdml_node.runtime.seat_appeals import keep_acknowledgement
from tdml_node.workers.pool import Worker

_SERVER_SECONDS = 10.0
"""How long a trainer leaves its commitment to its server before it pays to post it itself."""
_SHORT_UPLOAD_SECONDS = 0.1
_REORG_TRANSACTIONS = 3
"""A close must be as old as so many transactions take, before the attempt's work is deleted."""
_KEPT_FOR_ROLLBACK = 12
"""The rounds of optimizer state that a seat keeps, if the validator could not rebuild them."""

_log = logging.getLogger(__name__)


class SeatSession(Session[RoundRunner]):
    def __init__(self, node: ProviderNode, job: JobState, profile: Profile, worker: Worker) -> None:
        super().__init__(node, job, RoundRunner(node, job, profile, worker))
        self.round_function: RoundFunction = train
        self._profile = profile
        self._swept_attempts = 0
        self._over: deque[AttemptState] = deque()
        """Attempts whose work is kept until no reorg is likely to open them again."""
        self._deleting = threading.Lock()
        self._finished = FinishedWork(node, self.remote, self._runner, self._is_open)
        self._early: EarlyStart | None = None
        self._early_turn = threading.Lock()

    def close(self) -> None:
        if early := self._pop_early():
            early.drop()
        super().close()

    def _prepare(self, seat: Seat, cuts: Cuts, wanted: Wanted) -> None:
        self._runner.fetch_rows(self.remote.mode.placement.readable_shards(seat, cuts, ()))

    def _work_duties(self, job: JobState, seat: Seat, cuts: Cuts) -> Iterator[Duty]:
        if attempt := job.attempt_of(self.node.address):
            work = partial(self._work, attempt, seat)
            yield f"work on round {attempt.round}.{attempt.attempt}", work
        if any(map(self._is_safely_over, self._over.copy())):
            yield "delete old work", self._delete_old_work

    def _work(self, attempt: AttemptState, seat: Seat) -> None:
        context = self.remote.context(attempt)
        self._sweep()
        try:
            delivery = self._finished.delivery(attempt) or self._compute_anew(context, seat)
            # A reorg can reopen an attempt on other terms. Signing again would be equivocation.
            if delivery.leaves[0] == first_leaf(context.assignment(seat)):
                self._finished.offer_messages(context, seat, delivery)
                self.commit(attempt, seat, self._sign(context, seat, delivery))
                self.deliver(attempt, delivery)
        except AbandonedError as error:
            if self.open(attempt):
                _log.warning("Job %d: giving round %d up: %s", self.job, attempt.round, error)
        except TdmlError:
            self.node.watch.catch_up()
            if self.open(attempt):
                raise
        self.node.watch.wait(lambda: not self.open(attempt))
        closed = self.node.job(self.job).attempt(attempt.round, attempt.attempt, seat.address)
        if closed and closed.outcome:
            verdict = closed.outcome.verdicts[seat.address]
            _log.info("Job %d, round %d: %s.", self.job, attempt.round, verdict)
        self._sweep()

    def _compute_anew(self, context: RoundContext, seat: Seat) -> Delivery:
        """A server may hold a commitment that this seat has signed and lost. A second that
        differed would cost the bond, so the seat goes on only once the chain shows the first."""
        attempt = context.attempt
        if self._finished.was_stored(attempt):
            _log.warning(
                "Job %d: it has lost what it signed for round %d, and signs nothing else. It goes "
                "on if the chain shows that commitment.",
                *(self.job, attempt.round),
            )
            self.node.watch.wait(
                lambda: (now := self.open(attempt)) is None or seat.address in now.commitments
            )
            if not self.open(attempt):
                raise AbandonedError("The attempt is over.")
        return self.compute(context, seat)

    def _sign(self, context: RoundContext, seat: Seat, delivery: Delivery) -> SignedCommitment:
        commitment = context.commitment(seat, delivery)
        posted = (self.open(context.attempt) or context.attempt).commitments.get(seat.address)
        if posted and posted.commitment != commitment:
            raise AbandonedError("Its stored trace is lost, and the round now runs otherwise.")
        self._runner.own_rows.note_signing(context.attempt)
        return commitment.sign(context.domain, self.node.wallet)

    def _is_open(self, attempt: AttemptState) -> bool:
        return self.open(attempt) is not None

    def _sweep(self) -> None:
        """Delete the work of attempts that the chain shows to be over, and of no other."""
        job = self.node.job(self.job)
        if (own := job.attempt_of(self.node.address)) and own.late:  # whose attempt is over
            return
        history = job.history
        for attempt in history[self._swept_attempts :]:
            with contextlib.suppress(StorageError):  # what is left goes at settlement
                self._runner.model.keep_update(attempt, partial(self._finished.delivery, attempt))
        self._over += history[self._swept_attempts :]
        self._swept_attempts = len(history)
        self._delete_old_work()

    def _is_safely_over(self, attempt: AttemptState) -> bool:
        watch = self.node.watch
        keep_seconds = _REORG_TRANSACTIONS * watch.transaction_seconds
        closed = attempt.outcome.at.timestamp if attempt.outcome and keep_seconds else -math.inf
        return watch.now() >= closed + keep_seconds

    def _delete_old_work(self) -> None:
        with self._deleting:
            for attempt in list(filter(self._is_safely_over, self._over.copy())):
                self._over.remove(attempt)
                now = self.node.job(self.job).attempt(attempt.round, attempt.attempt)
                if now is None or now.key != attempt.key or self.open(now):  # after a reorg
                    continue
                with contextlib.suppress(StorageError):  # what is left goes at settlement
                    self.remote.vaults.store.delete_prefix(work_name(attempt))
                    if now.outcome and now.outcome.advanced and not now.undone:
                        self.remote.vaults.drop_old_states(now, self._kept_states(now))

    def _kept_states(self, attempt: AttemptState) -> int:
        """A rollback needs an old state, and the validator rebuilds only what it can replay."""
        notice, seat = notice_of(self.node.job(self.job)), attempt.seat(self.node.address)
        context = self.remote.context(attempt)
        several = seat and len(context.group(seat.pipeline)) > 1
        screened = notice is not None and notice.replay != "exact"
        unreplayable = screened or (several and self._profile.ranks > 1)
        return _KEPT_FOR_ROLLBACK if unreplayable else context.scheme.kept_states

    def open(self, attempt: AttemptState) -> AttemptState | None:
        """The attempt as it stands now, or this seat's late work in it, unless that is over."""
        job = self.node.watch.ledger.jobs.get(self.job)
        current = job.attempt_of(self.node.address) if job else None
        return current if current and current.opened == attempt.opened else None

    def compute(self, context: RoundContext, seat: Seat) -> Delivery:
        attempt = context.attempt

        def wanted() -> bool:
            current = self.open(attempt)
            if current and seat.address in current.commitments:  # and its stored trace is lost
                return True
            return current is not None and not current.sealed

        early = self._pop_early()
        delivery = early.take(context, seat, wanted) if early else None
        delivery = delivery or self._runner.run(self.round_function, context, seat, wanted)
        # On the disk before it is signed, so that a restart can only sign the same again.
        self._finished.store(attempt, delivery)
        return delivery

    def _start_early(self, attempt: AttemptState, model: Digest) -> None:
        """Once for each attempt, and only while it is open, so never beside the round's own run."""
        if (judged := self.open(attempt)) and not judged.sealed:  # and so may lack commitments
            self.node.watch.catch_up()
        with self._early_turn:
            judged, seat = self.open(attempt), attempt.seat(self.node.address)
            if not (judged and seat and self._wants_model(attempt)):
                return
            if self._early:
                self._early.drop()
            tools = self.node, self._runner, self._finished, self.round_function
            self._early = EarlyStart(*tools, self.node.job(self.job), judged, seat, model)

    def _wants_model(self, attempt: AttemptState) -> bool:
        early = self._early
        return early is None or early.judged != attempt.opened

    def _pop_early(self) -> EarlyStart | None:
        with self._early_turn:
            early, self._early = self._early, None
            return early

    def commit(self, attempt: AttemptState, seat: Seat, signed: SignedCommitment) -> None:
        """See the commitment onto the chain, by the server or not. Then it is safe to deliver."""
        node, watch = self.node, self.node.watch
        server = next(each.server for each in attempt.pipelines if each.index == seat.pipeline)

        def settled() -> bool:
            current = self.open(attempt)
            return not current or bool(current.sealed) or seat.address in current.commitments

        left_seconds = attempt.commit_deadline - watch.now()
        wait_seconds = min(_SERVER_SECONDS + 2 * watch.transaction_seconds, left_seconds / 2)
        give_up = watch.now() + wait_seconds
        while server and server != seat.address and not settled() and watch.now() < give_up:
            with contextlib.suppress(TdmlError):
                node.directory.peer(server).call(
                    messages.SUBMIT_COMMITMENT, signed, timeout=wait_seconds / 2
                )
            watch.wait(settled, timeout=0.5, until=give_up)
        if not settled():
            if server != seat.address:
                _log.warning("Job %d: posting the commitment, as the server has not.", self.job)
            node.send(node.contracts.commit, self.job, [signed])
        if seat.address not in (self.open(attempt) or attempt).commitments:
            raise AbandonedError("The round was sealed first.")

    def deliver(self, attempt: AttemptState, delivery: Delivery) -> None:
        """Hand in the trace, and then whatever the validator asks for, until the round closes."""
        name, remote = messages.AttemptId.of(self.job, attempt), self.remote
        wanted = partial(self._is_open, attempt)

        def commit_again_if_dropped() -> None:
            now = self.open(attempt)
            seat = now.seat(self.node.address) if now and not now.sealed else None
            if now and seat and seat.address not in now.commitments:  # by a reorg
                self.commit(attempt, seat, self._sign(remote.context(attempt), seat, delivery))

        def hand_in() -> None:
            commit_again_if_dropped()
            payload = [encode(delivery)]
            remote.validator.stream(messages.DELIVER, name, payload, timeout=messages.CALL_SECONDS)
            self._finished.upload(attempt, delivery.update.digests)
            keep_acknowledgement(self.node, remote, self.job, attempt)

        def attend() -> None:
            commit_again_if_dropped()
            digests = self._poll(attempt)
            beyond_update = set(digests) - set(delivery.update.digests)
            if beyond_update and remote.mode.private_rows:
                raise AbandonedError("Checkpoints would tell more of its rows than the update.")
            if digests:
                with self._listening(attempt):
                    self.open_blobs(attempt, digests)

        retry_while(hand_in, wanted)
        while True:
            retry_while(attend, wanted)

    def _poll(self, attempt: AttemptState, *, uploading: bool = False) -> tuple[Digest, ...]:
        """The blobs that the validator wants. If it offers the next model, work begins on that."""
        where = self.job, attempt.round, attempt.attempt
        request = messages.PendingRequest(*where, self._wants_model(attempt), uploading)
        pending = self.remote.call(messages.GET_PENDING_BLOBS, request)
        if pending.provisional_model:
            self._start_early(attempt, pending.provisional_model)
        return pending.digests

    @contextlib.contextmanager
    def _listening(self, attempt: AttemptState) -> Iterator[None]:
        """A long upload for an audit must not keep the offer of the next model unheard."""
        done = threading.Event()

        def wanted() -> bool:
            return not done.is_set() and self._wants_model(attempt)

        def listen() -> None:
            with contextlib.suppress(TdmlError):
                if not done.wait(_SHORT_UPLOAD_SECONDS):
                    retry_while(partial(self._poll, attempt, uploading=True), wanted)

        if wanted():
            threading.Thread(target=listen, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def open_blobs(self, attempt: AttemptState, digests: tuple[str, ...]) -> None:
        self._finished.upload(attempt, digests)

    def _upload_owed(self, attempt: AttemptState, inputs: list[str]) -> None:
        if delivery := self._finished.delivery(attempt):
            inputs[:] = delivery.inputs(range(len(delivery.leaves) - 1))
            with contextlib.suppress(RefusedError):  # a replay of the whole round needs none
                self._finished.upload(attempt, inputs)
            seat, context = attempt.seat(self.node.address), self.remote.context(attempt)
            if seat and not context.mode.private_rows:  # the state would tell of its rows
                for digest in starting_blobs(context, seat):
                    with contextlib.suppress(RefusedError):  # it was not asked for
                        self._finished.upload(attempt, [digest])
