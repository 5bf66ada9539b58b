"""A trainer's life in one job: pass the probe, then train, commit and deliver each round."""

import contextlib
import logging
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tdml.chain.contracts import Contracts
from tdml.chain.sender import Sender
from tdml.digests import digest_of
from tdml.errors import AbandonedError, MissingBlobError, StorageError, TdmlError
from tdml.proof.probe import Probe, run_probe
from tdml.proof.profile import Profile
from tdml.proof.recording import Post, record_round
from tdml.proof.trace import Delivery, Numerics, first_leaf
from tdml.protocol import seating
from tdml.protocol.case import Case
from tdml.protocol.commitment import SignedCommitment
from tdml.protocol.notices import cuts_of, notice_of
from tdml.protocol.report import Enrolment
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.protocol.vetting import vet_job
from tdml.records import decode, encode
from tdml.training.data import Shard
from tdml.training.modes import needs_of, work_for
from tdml.training.spec import Cuts, Task
from tdml.wire import calls
from tdml.wire.job_vaults import MODELS, shard_name, work_name
from tdml.wire.patience import persist
from tdml.wire.vault import Vault
from tdml_node.failures import REPORT_FAILURE, Failure
from tdml_node.hired import HiredNode
from tdml_node.node import Duty
from tdml_node.trainer.datasets import load_dataset
from tdml_node.trainer.exchange import ExchangePost
from tdml_node.trainer.post import RelayPost
from tdml_node.workers import Worker, WorkerDiedError

T = TypeVar("T")

RoundFunction = Callable[[Task, Numerics, str, Post], Delivery]

_SERVER_SECONDS = 10.0
"""How long a trainer leaves its commitment to its server before it pays to post it itself."""

_log = logging.getLogger(__name__)


def train(task: Task, numerics: Numerics, device: str, post: Post) -> Delivery:
    return record_round(work_for(task, device), numerics, post)


class TrainerSeat:
    def __init__(self, node: HiredNode, job: JobState, profile: Profile, worker: Worker) -> None:
        self.node, self.job, self.profile = node, job.id, profile
        self.remote = node.remote(job)
        self.round_function: RoundFunction = train
        self._worker = worker
        self._busy = threading.Lock()
        self._place: tuple[Cuts, int] | None = None
        self._numerics = Numerics(profile, "")
        self._held_parts: set[str] = set()
        self._probed: tuple[Probe, Numerics] | None = None
        self._swept_attempts = 0
        self._shards: set[int] = set()
        self._own_rows: tuple[Shard, Vault] | None = None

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
        node, spec = self.node, self.remote.spec
        spec.check_cuts(cuts)
        self._load_own_rows(job)

        def wanted() -> bool:
            now = node.job(job.id)
            placed = now.seat(seat.address) == seat
            return now.running and placed and cuts_of(now.pipelines[seat.pipeline]) == cuts

        try:
            numerics = self._probe(job, seating.probe_of(spec, seat, cuts), wanted)
        except AbandonedError:
            node.watch.wait(lambda: not wanted())
            return
        enrolment = Enrolment.sign(numerics, node.contracts.domain, job.id, node.wallet)
        result = calls.ProbeResult(job.id, cuts, enrolment)
        self.remote.validator.call(calls.ENROL, result, timeout=job.terms.hire_timeout)
        self.remote.fetch_keys()
        self._fetch_rows(seating.readable_shards(spec, seat, cuts))
        self._numerics, self._place = numerics, (cuts, seat.stage)
        _log.info("Job %d: hired for stage %d of pipeline %d.", job.id, seat.stage, seat.pipeline)

    def _fetch_rows(self, shards: Collection[int]) -> None:
        for shard in set(shards) - self._shards:
            if shard_name(shard) not in self.remote.vaults:
                self.remote.fetch_keys()
            self.remote.fetch_shard(shard)
            self._shards.add(shard)

    def _load_own_rows(self, job: JobState) -> None:
        """They are sealed with a key of this node's own, apart from all that it can hand over."""
        node, notice = self.node, notice_of(job)
        if notice and notice.dataset and self._own_rows is None:
            vault = Vault(node.store.under(f"jobs/{job.id}/own"), node.identity.storage_key("rows"))
            path, columns = node.settings.datasets[notice.dataset], self.remote.spec.program.columns
            self._own_rows = load_dataset(path, columns, vault), vault

    def _probe(self, job: JobState, probe: Probe, wanted: Callable[[], bool]) -> Numerics:
        spec, device = self.remote.spec, self.node.settings.device
        with self._busy:
            if self._probed is None or self._probed[0] != probe:
                self._call(vet_job, spec, job.terms, notice_of(job), 2**63, wanted=wanted)
                digest = self._call(run_probe, spec, probe, device, wanted=wanted)
                self._probed = probe, Numerics(self.profile, digest)
            return self._probed[1]

    def _work(self, attempt: AttemptState, seat: Seat) -> None:
        case = self.remote.case(attempt)
        self._sweep()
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
        except AbandonedError as error:
            if self.open(attempt):
                _log.warning("Job %d: giving round %d up: %s", self.job, attempt.round, error)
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
        self._sweep()

    def _sweep(self) -> None:
        """Delete the work of attempts that the chain shows to be over, and of no other."""
        history = self.node.job(self.job).history
        for attempt in history[self._swept_attempts :]:
            with contextlib.suppress(StorageError):  # what is left goes at settlement
                self.remote.vaults.store.delete_prefix(work_name(attempt))
        self._swept_attempts = len(history)

    def _call(
        self,
        function: Callable[..., T],
        *arguments: object,
        wanted: Callable[[], bool],
        post: Post | None = None,
    ) -> T:
        """Work is a pure function, so an error that it raises is reported, and not tried again."""
        try:
            return self._worker.call(function, *arguments, post=post, wanted=wanted)
        except (AbandonedError, MissingBlobError, StorageError, WorkerDiedError):
            raise
        except TdmlError as error:
            _log.warning("Job %d: the work fails: %s", self.job, error)
            persist(
                lambda: self.remote.validator.call(
                    REPORT_FAILURE, Failure(self.job), timeout=calls.CALL_SECONDS
                ),
                wanted,
            )
            raise AbandonedError(str(error)) from error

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

        spec, cuts = case.spec, case.cuts(seat.pipeline)
        present = [each.index for each in attempt.pipelines]
        persist(
            partial(self._fetch_rows, seating.readable_shards(spec, seat, cuts, present)), wanted
        )
        task = self.remote.case(attempt).task(seat)  # afresh, for it may have more keys now
        if self._own_rows:
            task = replace(task, own_rows=self._own_rows[0], data=self._own_rows[1])
        parts, states = needs_of(task)
        snapshot = persist(
            partial(self.remote.fetch_model, attempt.start_model, parts, states), wanted
        )
        needed = {attempt.start_model, *snapshot.digests_of(parts, states)}
        if spec.sharing:
            self._start_once(attempt)
        line = ExchangePost if spec.sharing else RelayPost
        with (
            self._busy,
            contextlib.closing(line(node, self.remote, case, seat, wanted)) as post,
        ):
            if not wanted():  # woken late, it would delete the next round's model
                raise AbandonedError("The round was sealed first.")
            for digest in self._held_parts - needed:
                self.remote.vaults[MODELS].delete(digest)
            self._held_parts = needed
            delivery = self._call(
                self.round_function,
                *(task, self._numerics, node.settings.device),
                post=post,
                wanted=wanted,
            )
            post.flush()
        # On the disk before it is signed, so that a restart can only sign the same again.
        self.remote.vaults.store.write(self._delivery_name(attempt), encode(delivery))
        return delivery

    def _start_once(self, attempt: AttemptState) -> None:
        """Messages would come in another order, and a second run would contradict the first."""
        store, name = self.remote.vaults.store, f"{work_name(attempt)}/started"
        if store.exists(name):
            raise AbandonedError("It was interrupted, and sits this attempt out.")
        store.write(name, b"")

    def commit(self, attempt: AttemptState, seat: Seat, signed: SignedCommitment) -> None:
        """See the commitment onto the chain, by the server or not. Then it is safe to deliver."""
        node, watch = self.node, self.node.watch
        server = next(each.server for each in attempt.pipelines if each.index == seat.pipeline)

        def settled() -> bool:
            current = self.open(attempt)
            return not current or bool(current.sealed) or seat.address in current.commitments

        patience = min(_SERVER_SECONDS, (attempt.commit_deadline - watch.now()) / 2)
        give_up = watch.now() + patience
        while server and server != seat.address and not settled() and watch.now() < give_up:
            with contextlib.suppress(TdmlError):
                node.directory.peer(server).call(
                    calls.SUBMIT_COMMITMENT, signed, timeout=patience / 2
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
        name, timeout = calls.AttemptId.of(self.job, attempt), calls.CALL_SECONDS

        def wanted() -> bool:
            return self.open(attempt) is not None

        def hand_in() -> None:
            self.remote.validator.stream(calls.DELIVER, name, [encode(delivery)], timeout=timeout)
            self.remote.hand_over(attempt, delivery.update.parts.values())

        def attend() -> None:
            owed = self.remote.validator.call(calls.ASK_OWED, name, timeout=timeout)
            if self._own_rows and not set(owed.digests) <= set(delivery.update.parts.values()):
                raise AbandonedError("Checkpoints would tell more of its rows than the update.")
            self.open_blobs(attempt, owed.digests)

        persist(hand_in, wanted)
        while True:
            persist(attend, wanted)

    def open_blobs(self, attempt: AttemptState, digests: tuple[str, ...]) -> None:
        self.remote.hand_over(attempt, digests)

    def answer(self, attempt: AttemptState) -> None:
        """The answer goes on the chain even if the validator stalls, or the disk is full."""
        node, inputs = self.node, list[str]()
        halfway = (node.watch.now() + attempt.challenges[node.address].deadline) / 2

        def hand_over() -> None:
            if delivery := self._stored_delivery(attempt):
                inputs[:] = delivery.inputs(range(len(delivery.leaves) - 1))
                self.remote.hand_over(attempt, inputs)

        def try_to() -> None:
            with contextlib.suppress(TdmlError):
                persist(hand_over, lambda: node.watch.now() < halfway)

        handing = threading.Thread(target=try_to, daemon=True)
        handing.start()
        handing.join(halfway - node.watch.now())
        try:
            node.send(node.contracts.answer, self.job, digest_of(encode(inputs)))
        except StorageError:  # no room for the journal; the contracts refuse a second answer
            connection = node.contracts.connection
            bare = Contracts(connection, node.contracts.address, Sender(connection, node.wallet))
            node.send(bare.answer, self.job, digest_of(encode(inputs)))

    def _stored_delivery(self, attempt: AttemptState) -> Delivery | None:
        try:
            return decode(
                b"".join(self.remote.vaults.store.read(self._delivery_name(attempt))), Delivery
            )
        except MissingBlobError:
            return None

    def _delivery_name(self, attempt: AttemptState) -> str:
        return f"{work_name(attempt)}/delivery"
