"""A trainer's life in one job: pass the probe, then train, commit and deliver each round."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial

from tdml.digests import digest_of
from tdml.errors import AbandonedError, MissingBlobError, TdmlError
from tdml.proof.probe import Probe, run_probe
from tdml.proof.profile import Profile
from tdml.proof.recording import Post, record_round
from tdml.proof.trace import Delivery, Numerics, first_leaf
from tdml.protocol.case import Case
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.notices import cuts_of, notice_of
from tdml.protocol.report import Enrolment
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.protocol.vetting import vet_job
from tdml.records import decode, encode
from tdml.training.round import StageRound
from tdml.training.spec import Cuts, Task, reads_rows
from tdml.wire import calls
from tdml.wire.job_vaults import MODELS, work_name
from tdml.wire.patience import persist
from tdml_node.hired import HiredNode
from tdml_node.node import Duty
from tdml_node.trainer.post import RelayPost
from tdml_node.workers import Worker

RoundFunction = Callable[[Task, Numerics, str, Post], Delivery]

_SERVER_SECONDS = 10.0
"""How long a trainer leaves its commitment to its server before it pays to post it itself."""

_log = logging.getLogger(__name__)


def train(task: Task, numerics: Numerics, device: str, post: Post) -> Delivery:
    return record_round(StageRound(task, device), numerics, post)


class TrainerSeat:
    def __init__(self, node: HiredNode, job: JobState, profile: Profile) -> None:
        self.node, self.job, self.profile = node, job.id, profile
        self.remote = node.remote(job)
        self.round_function: RoundFunction = train
        self._worker = Worker(node.forks, node.settings)
        self._busy = threading.Lock()
        self._place: tuple[Cuts, int] | None = None
        self._numerics = Numerics(profile, "")
        self._held_parts: set[str] = set()

    def duties(self, job: JobState) -> Iterator[Duty]:
        seat, attempt = job.seat(self.node.address), job.current
        if seat is None or not (cuts := cuts_of(job.pipelines[seat.pipeline])):
            return
        # Answering needs no probe, and a missed answer costs the bond.
        challenge = attempt.challenges.get(seat.address) if attempt else None
        if (
            attempt
            and challenge
            and not challenge.answer
            and self.node.watch.now() <= challenge.deadline
        ):
            yield "answer a challenge", partial(self.answer, attempt)
        if self._place != (cuts, seat.stage):
            yield "enrol", partial(self._enrol, job, seat, cuts)
        elif attempt and attempt.seat(seat.address):
            yield (
                f"work on round {attempt.round}.{attempt.attempt}",
                partial(self._work, attempt, seat),
            )

    def close(self) -> None:
        with self._busy:
            self._worker.close()

    def _enrol(self, job: JobState, seat: Seat, cuts: Cuts) -> None:
        node, spec, settings = self.node, self.remote.spec, self.node.settings
        spec.check_cuts(cuts)
        with self._busy:
            self._worker.call(vet_job, spec, job.terms, notice_of(job), 2**63)
            probe = Probe.of(spec, seat.pipeline, cuts, seat.stage)
            numerics = Numerics(
                self.profile, self._worker.call(run_probe, spec, probe, settings.device)
            )
        enrolment = Enrolment.sign(numerics, node.contracts.domain, job.id, node.wallet)
        result = calls.ProbeResult(job.id, cuts, enrolment)
        self.remote.validator.call(calls.ENROL, result, timeout=job.terms.hire_timeout)
        self.remote.fetch_keys()
        if reads_rows(cuts, seat.stage):
            self.remote.fetch_shard(seat.pipeline)
        self._numerics, self._place = numerics, (cuts, seat.stage)
        _log.info("Job %d: hired for stage %d of pipeline %d.", job.id, seat.stage, seat.pipeline)

    def _work(self, attempt: AttemptState, seat: Seat) -> None:
        case = self.remote.case(attempt)
        try:
            delivery = self._stored_delivery(attempt) or self.compute(case, seat)
            # A reorg can reopen an attempt on other terms. Signing again would be equivocation.
            if delivery.leaves[0] == first_leaf(case.assignment(seat)):
                self.commit(
                    attempt,
                    seat,
                    case.commitment(seat, delivery).sign(case.domain, self.node.wallet),
                )
                self.deliver(attempt, delivery)
        except AbandonedError:
            pass
        except TdmlError:
            self.node.watch.catch_up()
            if self.open(attempt):
                raise
        self.node.watch.wait(lambda: not self.open(attempt))
        closed = self.node.job(self.job).attempt(attempt.round, attempt.attempt)
        if closed and closed.outcome:
            _log.info(
                "Job %d, round %d: %s.",
                self.job,
                attempt.round,
                closed.outcome.verdicts[seat.address],
            )
        self.remote.vaults.store.delete_prefix(work_name(attempt))

    def open(self, attempt: AttemptState) -> AttemptState | None:
        """The attempt as it stands now, unless it is over."""
        job = self.node.watch.ledger.jobs.get(self.job)
        current = job.current if job else None
        return current if current and current.opened == attempt.opened else None

    def compute(self, case: Case, seat: Seat) -> Delivery:
        attempt, node = case.attempt, self.node

        def wanted() -> bool:
            current = self.open(attempt)
            return current is not None and not current.sealed

        parts = case.spec.held_parts(case.cuts(seat.pipeline), seat.stage)
        snapshot = persist(partial(self.remote.fetch_model, attempt.start_model, parts), wanted)
        needed = {attempt.start_model, *(snapshot.parts[number] for number in parts)}
        for digest in self._held_parts - needed:
            self.remote.vaults[MODELS].delete(digest)
        self._held_parts = needed
        with (
            self._busy,
            contextlib.closing(RelayPost(node, self.remote, case, seat, wanted)) as post,
        ):
            delivery = self._worker.call(
                self.round_function,
                *(case.task(seat), self._numerics, node.settings.device),
                post=post,
                wanted=wanted,
            )
            post.flush()
        # On the disk before it is signed, so that a restart can only sign the same again.
        self.remote.vaults.store.write(self._delivery_name(attempt), encode(delivery))
        return delivery

    def commit(self, attempt: AttemptState, seat: Seat, signed: SignedCommitment) -> None:
        """See the commitment onto the chain, by the server or not. Then it is safe to deliver."""
        node, watch = self.node, self.node.watch
        server = next(each.server for each in attempt.pipelines if each.index == seat.pipeline)

        def settled() -> bool:
            current = self.open(attempt)
            return not current or bool(current.sealed) or seat.address in current.commitments

        patience = min(_SERVER_SECONDS, (attempt.commit_deadline - watch.now()) / 2)
        give_up = watch.now() + patience
        while server and not settled() and watch.now() < give_up:
            with contextlib.suppress(TdmlError):
                node.directory.peer(server).call(
                    calls.SUBMIT_COMMITMENT, signed, timeout=patience / 2
                )
            watch.wait(settled, timeout=0.5, until=give_up)
        if not settled():
            _log.warning("Job %d: the server has not posted the commitment; posting it.", self.job)
            node.send(node.contracts.commit, self.job, [signed])
        if seat.address not in (self.open(attempt) or attempt).commitments:
            raise AbandonedError("The round was sealed first.")

    def deliver(self, attempt: AttemptState, delivery: Delivery) -> None:
        """Hand in the trace, and then whatever the validator asks for, until the round closes."""
        name, timeout = calls.AttemptId.of(self.job, attempt), calls.CALL_SECONDS

        def wanted() -> bool:
            return self.open(attempt) is not None

        def hand_in() -> None:
            self.remote.validator.stream(calls.DELIVER, name, [encode(delivery)], timeout=timeout)
            self.remote.hand_over(attempt, delivery.update.parts.values())

        def attend() -> None:
            owed = self.remote.validator.call(calls.ASK_OWED, name, timeout=timeout)
            self.open_blobs(attempt, owed.digests)

        persist(hand_in, wanted)
        while True:
            persist(attend, wanted)

    def open_blobs(self, attempt: AttemptState, digests: tuple[str, ...]) -> None:
        self.remote.hand_over(attempt, digests)

    def answer(self, attempt: AttemptState) -> None:
        """The answer goes on the chain even if the validator will not take the blobs."""
        delivery, inputs = None, []
        with contextlib.suppress(TdmlError):
            if delivery := self._stored_delivery(attempt):
                inputs = delivery.inputs(range(len(delivery.leaves) - 1))
                self.remote.hand_over(attempt, inputs)
        self.node.send(self.node.contracts.answer, self.job, digest_of(encode(inputs)))

    def _stored_delivery(self, attempt: AttemptState) -> Delivery | None:
        try:
            return decode(
                b"".join(self.remote.vaults.store.read(self._delivery_name(attempt))), Delivery
            )
        except MissingBlobError:
            return None

    def _delivery_name(self, attempt: AttemptState) -> str:
        return f"{work_name(attempt)}/delivery"
