"""What the seats of an open attempt have handed in, and what the validator still wants of them."""

import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile

from tdml.core import Digest, FormatError, decode
from tdml.core.blobs import JoinedBlobs
from tdml.core.records import digest_record
from tdml.judging.carried_state import starting_blobs
from tdml.judging.context import Deliveries, RoundContext
from tdml.judging.report import Report
from tdml.judging.review import committed_deliveries, reopen
from tdml.judging.sources import ClosedRound, History
from tdml.proof.trace import Delivery
from tdml.protocol.accounts import author_of
from tdml.protocol.state import AttemptState, JobState, Seat
from tdml.protocol.terms import Verdict
from tdml.rpc.errors import RefusedError
from tdml.services.job_vaults import KEPT_STATES, MODELS, REPORTS, JobVaults, state_name, work_name
from tdml.storage.records import delete_record, read_record, write_record
from tdml.storage.vault import Vault
from tdml.training.parts import Snapshot
from tdml.wallet import Address
from tdml_node.runtime.node import Node
from tdml_node.validator.blob_requests import BlobRequests, Request
from tdml_node.validator.deadlines import can_replay_late, can_replay_more, opening_seconds
from tdml_node.validator.local_faults import retry_local_faults
from tdml_node.validator.rebuilding import can_run_as_one
from tdml_node.validator.repair import JobRepair, Remedy

_Asking = Callable[[Address, Collection[Digest]], bool]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pruning:
    """One for each job, since an attempt and its late work delete from the same vault."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while blobs are deleted that late work could name."""
    retained: dict[object, set[Digest]] = field(default_factory=dict)
    """By the key of open late work, what its audit may cite. After a restart it is redone."""


class RoundUploads:
    """The auditor's `EvidenceSource`. A delivery is on the disk before it is acknowledged."""

    def __init__(
        self,
        node: Node,
        context: RoundContext,
        vaults: JobVaults,
        repair: JobRepair,
        pruning: Pruning,
    ) -> None:
        self._node, self.context, self._vaults, self._repair = node, context, vaults, repair
        self._pruning = pruning
        self.vault = vault = vaults[work_name(context.attempt)]
        _, late_pipeline = context.attempt.key
        scratch = "earlier" if late_pipeline is None else f"earlier-{late_pipeline}"
        self._scratch = vaults[f"{vault.name}/{scratch}"].without_copies().unsynced()
        """What replays of earlier rounds leave behind."""
        self._requested: set[Digest] = set()
        self.stalled: dict[Address, float] = {}
        """When each trainer last said that it was waiting for another stage."""
        self.segments_done: dict[Address, int] = {}
        """What each has said of its progress."""
        self.requests = BlobRequests(
            node.watch, vault, opening_seconds(self._job), lambda: self.current() is None
        )
        self._received: dict[Address, tuple[Delivery, Request]] = {}
        self._judged: dict[Address, Delivery] | None = None
        self._closing = threading.Lock()
        repair.open_remedies = repair.open_remedies | {late_pipeline: self._remedies}
        for seat in context.workers:
            if delivery := read_record(vault.store, f"from-{seat.address}", Delivery):
                self._note(seat.address, delivery)

    def add(self, seat: Seat, delivery: Delivery) -> None:
        """Take a delivery that matches the seat's commitment."""
        if seat.address not in self._received:
            context, update = self.context, delivery.update
            if len(update.digests) > context.mode.max_update_blobs(context.task(seat)):
                raise RefusedError("That update has more parts than its stage.")
            if update.format_version() > context.spec.execution_version:  # old panels must read it
                raise RefusedError("That update is laid out for a later execution version.")
            with self._pruning.lock if context.attempt.late else nullcontext():
                write_record(self.vault.store, f"from-{seat.address}", delivery)
            self._note(seat.address, delivery)

    def vault_for(self, address: Address, digests: Collection[Digest]) -> Vault:
        """Checkpoints get no second copy: they are never evidence, and a replay rebuilds them."""
        if address not in self._received:
            return self.vault
        delivery, _ = self._received[address]
        inputs = (envelope.message.payload for envelope in delivery.received)
        checkpoints = set(delivery.checkpoints(range(len(delivery.leaves))))
        checkpoints.difference_update(delivery.update.digests, inputs)
        return self.vault.without_copies() if checkpoints.issuperset(digests) else self.vault

    def refresh(self, address: Address) -> None:
        """Strike off what has arrived from a seat."""
        if address not in self._received:
            raise RefusedError("Deliver the trace first.")
        self.requests.refresh(address)

    def refresh_all(self) -> None:
        """A seat that fell silent just after its upload has still delivered."""
        for address in list(self._received):
            self.refresh(address)

    def current(self) -> AttemptState | None:
        """The attempt as it stands now, unless it is over."""
        return self._job.still_open(self.context.attempt)

    def deliveries(self) -> dict[Address, Delivery]:
        """Those whose updates have all come, and that the attempt has not gone on without."""
        received, job = self._received.copy().items(), self._job
        late = job.late_work_of(job.still_open(self.context.attempt) or self.context.attempt)
        gone = {seat.address for work in late for seat in work.seats}
        return {a: delivery for a, (delivery, due) in received if not due.left and a not in gone}

    def deliveries_to_judge(self) -> dict[Address, Delivery]:
        """Like `deliveries`, but any that comes later is told that it is too late."""
        with self._closing:
            self._judged = self.deliveries()
            return self._judged

    def will_judge(self, address: Address) -> bool:
        """Once true of a seat, it is never judged as one that did not deliver."""
        self.refresh(address)
        with self._closing:
            return address in (self.deliveries() if self._judged is None else self._judged)

    def steps_done(self) -> int:
        recipe, round = self.context.spec.recipe, self.context.attempt.round

        def steps(seat: Seat) -> int:
            said = self.segments_done.get(seat.address, 0)
            done = recipe.segments if seat.address in self._received else min(said, recipe.segments)
            return sum(len(recipe.steps_of(round, segment)) for segment in range(done))

        return sum(map(steps, self.context.workers)) // len(self.context.workers)

    def keep_ending_states(self, report: Report) -> None:
        """Ask for the optimizer states that were not due, since the job ends sooner than planned.

        Nothing rests on them but `extend`, so a trainer that does not answer loses nothing.
        """
        deliveries = self.deliveries()

        def fetch(seat: Seat) -> None:
            if seat.pipeline in report.eligible and (
                state := deliveries[seat.address].update.carried
            ):
                fetch = partial(self.requests.fetch, seat.address, [state])
                retry_local_faults(self._node, self.context.job, fetch)
                self._requested.discard(state)

        with ThreadPoolExecutor(len(self.context.workers)) as threads:
            list(threads.map(fetch, self.context.workers))

    def rebuild_states(self, report: Report) -> None:
        """Before a rollback, make the optimizer states that trainers go back to and have deleted.

        The time for judging can be extended, and that of the next round cannot.
        """
        job, number = self._job, report.rollback.round if report.rollback else 0
        attempt = job.completion_of(number)
        if attempt is None or number > self.context.attempt.round - self.context.scheme.kept_states:
            return
        convicts = {each.address for each in report.findings if each.verdict is Verdict.FRAUD}
        for pipeline in attempt.pipelines:
            same = pipeline.trainers == job.pipelines[pipeline.index].trainers
            for seat in pipeline.seats if same and convicts.isdisjoint(pipeline.trainers) else ():
                if self.has_time():
                    supply = partial(self._repair.supply_state, attempt, seat)
                    retry_local_faults(self._node, job.id, supply)

    def request(self, seat: Seat, digests: Collection[Digest]) -> bool:
        if digests and self._lost_to_rollback(seat).issuperset(digests):
            return False
        return self._ask(self._request, seat.address, digests)

    def refused(self, seat: Seat) -> bool:
        return self.requests.refused(seat.address)

    def challenge(self, seat: Seat, digests: Collection[Digest]) -> bool:
        return self._ask(self._challenge, seat.address, digests)

    def retain(self, digests: Collection[Digest]) -> None:
        # Nothing is deleted from an attempt's vault before the attempt itself has closed.
        if self.context.attempt.late:
            with self._pruning.lock:
                self._pruning.retained.setdefault(self.context.attempt.key, set()).update(digests)

    def earlier_round(self, number: int) -> ClosedRound | None:
        """After a takeover, None for a round that the other validator withheld or garbled."""
        job = self._job
        # A round starts from the model of the one before.
        needed = [each for each in map(job.completion_of, (number, number - 1)) if each]
        inherited = [each for each in needed if author_of(job, each) != job.validator]
        if not all(map(self._repair.was_mirrored, inherited)):
            return None
        # A rollback may have had that round done again since late work began.
        before = self.context.attempt if self.context.attempt.late else None
        try:
            return self._repair.run(partial(reopen, job, self._read_round, number, before))
        except FormatError:
            if inherited:
                return None
            raise

    def history(self) -> History:
        job = self._job
        if self.context.attempt.late:
            return History.of_late(job, self.context.attempt, self._read_report)
        return History.of(job, self._read_report, can_roll_back=job.contracts_version > 1)

    def has_time(self) -> bool:
        job, now = self._job, self._node.watch.now()
        attempt = self.current() or self.context.attempt  # a close can move its deadline
        return can_replay_late(job, attempt, now) if attempt.late else can_replay_more(job, now)

    def prune(self, report: Report) -> None:
        """Delete the checkpoints, inputs and states that no appeal or receipt can need."""
        opened, deliveries = set(self._requested), self.deliveries()
        kept = _evidence_of(report, deliveries)
        for finding in report.findings:
            if finding.delivery and (delivery := deliveries.get(finding.address)):
                opened |= {leaf.state for leaf in delivery.leaves[1:-1]}
                opened |= {envelope.message.payload for envelope in delivery.received}
                delete_record(self.vault.store, f"from-{finding.address}")
        with self._pruning.lock:
            self._pruning.retained.pop(self.context.attempt.key, None)
            for digest in opened - kept - self._needed_by_others():
                self.vault.delete(digest)
        self._scratch.store.delete_prefix()
        if report.advanced:
            self._vaults.drop_old_states(self.context.attempt)
            self._drop_copies(report, deliveries)
        elif self.context.attempt.late:
            self._drop_late_states()
        self._repair.scrub()

    def _needed_by_others(self) -> set[Digest]:
        """An attempt shares its vault with its late work, and a trace can name any blob at all."""
        needed, every = set[Digest](), range(self.context.spec.recipe.segments + 1)
        for other in self._others():
            needed |= self._pruning.retained.get(other.attempt.key, set())
            for seat in () if other.attempt.outcome else other.workers:
                if delivery := read_record(self.vault.store, f"from-{seat.address}", Delivery):
                    needed |= {digest_record(delivery), *delivery.update.digests}
                    needed |= {*delivery.checkpoints(every), *starting_blobs(other, seat)}
                    needed |= {envelope.message.payload for envelope in delivery.received}
        # Afresh, since one that has closed meanwhile has deleted those records.
        for other in self._others():
            if outcome := other.attempt.outcome:
                report = self._read_report(outcome.report)
                deliveries = self._repair.run(partial(committed_deliveries, other, report))
                needed |= _evidence_of(report, deliveries)
        return needed

    def _others(self) -> list[RoundContext]:
        """The rest of the attempt and its late work, as each stands now."""
        job, own = self._job, self.context.attempt
        attempt = job.attempt(own.round, own.attempt)
        works = (attempt, *job.late_work_of(attempt)) if attempt and attempt.late_pipelines else ()
        return [replace(self.context, attempt=each) for each in works if each.key != own.key]

    def _drop_late_states(self) -> None:
        """Its audit may have left some among those of rounds that are cleared up already."""
        round, interval = self.context.attempt.round, self.context.spec.recipe.state_interval or 0
        last = min(round, self._job.rounds_done - KEPT_STATES)
        for number in range(max(1, round - interval - KEPT_STATES), last + 1):
            self._vaults.delete(state_name(number))

    def _drop_copies(self, report: Report, deliveries: dict[Address, Delivery]) -> None:
        """Those of what can be computed again: the model before, and updates that replay."""
        for finding in report.findings:
            seat = self.context.attempt.seat(finding.address)
            replays = finding.audit.exact and not finding.audit.failure
            if seat and replays and can_run_as_one(self.context.group(seat.pipeline), deliveries):
                for digest in deliveries[finding.address].update.digests:
                    self.vault.drop_copy(digest)
        models = self._vaults[MODELS]
        first, start, latest = (
            set(Snapshot.read(model, models).digests)
            for model in (self._job.terms.model, self.context.attempt.start_model, report.model)
        )
        for digest in start - first - latest:
            models.drop_copy(digest)

    @property
    def _job(self) -> JobState:
        return self._node.job(self.context.job)

    @cached_property
    def _offline_before(self) -> tuple[Address, ...]:
        last = self.history().last_report
        return last.offline if last else ()

    def _lost_to_rollback(self, seat: Seat) -> set[Digest]:
        """In the first round after one, a trainer has only the state that it begins with."""
        job = self._job
        before = job.completion_of(self.context.attempt.round - 1)
        since = takewhile(lambda each: each is not before, reversed(job.history))
        if before is None or not any(each.undone for each in since):
            return set()
        return set(starting_blobs(replace(self.context, attempt=before), seat))

    def _read_report(self, digest: Digest) -> Report:
        return decode(self._repair.run(partial(self._vaults[REPORTS].get, digest)), Report)

    def _read_round(self, attempt: AttemptState, report: Digest) -> tuple[RoundContext, Report]:
        stores = self._vaults.stores(attempt)
        stores = replace(stores, artifacts=JoinedBlobs(self._scratch, stores.artifacts))
        return replace(self.context, attempt=attempt, stores=stores), self._read_report(report)

    def _ask(self, how: _Asking, address: Address, digests: Collection[Digest]) -> bool:
        def ask() -> bool:
            for digest in digests:  # a seat need not hand over anything twice
                if digest in self.requests.arrived and digest not in self.vault:
                    self._repair.restore(self.vault.name, digest)
            self._requested.update(digests)
            return how(address, digests)

        return retry_local_faults(self._node, self.context.job, ask)

    def _request(self, address: Address, digests: Collection[Digest]) -> bool:
        # A seat that has been offline for an audit before goes unpaid if it is so again.
        self.requests.open(address, digests, await_offline=address in self._offline_before)
        return all(digest in self.vault for digest in digests)

    def _challenge(self, address: Address, digests: Collection[Digest]) -> bool:
        node = self._node

        def answered() -> bool:
            attempt = self.current()
            return attempt is None or attempt.challenges[address].answer is not None

        with self.requests.asking(address, digests) as request:
            if (attempt := self.current()) and address not in attempt.challenges:
                _log.warning("Job %d: challenging %s.", self.context.job, address)
                segments = range(self.context.spec.recipe.segments)
                node.send(node.contracts.challenge, self.context.job, address, segments)
            if attempt := self.current():
                until = attempt.challenges[address].deadline + 1
                node.watch.wait(answered, until=until)
                node.watch.catch_up()
                self.requests.refresh(address)
                if answered():
                    node.watch.wait(lambda: not request.left or not self.current(), until=until)
            if not request.left:
                self.requests.excuse(address)
        return answered()

    def _remedies(self, name: str, digest: Digest) -> list[Remedy] | None:
        address, deliveries = self.requests.arrived.get(digest, ""), self.deliveries()
        attempt = self.current()
        if name != self.vault.name or not attempt or (seat := attempt.seat(address)) is None:
            return None
        fetch = partial(self.requests.fetch, address, [digest])
        rerun = partial(self._repair.rerun, self.context, deliveries, seat, digest)
        return [fetch, rerun] if address in deliveries else [fetch]

    def _note(self, address: Address, delivery: Delivery) -> None:
        self._received[address] = delivery, self.requests.add(address, delivery.update.digests)
        self._node.watch.notify()


def _evidence_of(report: Report, deliveries: Deliveries) -> set[Digest]:
    kept = set(report.rollback.carried if report.rollback else ())
    for finding in report.findings:
        if finding.delivery and (delivery := deliveries.get(finding.address)):
            kept |= {finding.delivery, *finding.evidence(delivery)}
    return kept
