"""Keeping a job's seats filled, and deciding when a round has waited long enough for them."""

import logging
from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from tdml.modes.placement import Lineup
from tdml.protocol.metadata import Notice, Workloads, computes, listing_of
from tdml.protocol.state import JobState, PipelineState
from tdml.protocol.terms import MAX_PIPELINES, Role, Verdict
from tdml.scheduling import timing
from tdml.scheduling.floors import Floors
from tdml.scheduling.hiring import TURNS, Hiring, Market, VacancyClock, lineup_flaw, vacancies
from tdml.scheduling.workload import workloads_of
from tdml.wallet import Address
from tdml_node.runtime.node import Node
from tdml_node.validator.job_store import StoredJob
from tdml_node.validator.quorum import would_delay_the_end
from tdml_node.validator.seat_reports import SeatReports

ABSENCES = 2
"""In a row, they cost a seat. A seat that was kept waiting by another is allowed twice as many."""
_APPLY_SECONDS = 20.0
_MAX_NOTES = 20

_log = logging.getLogger(__name__)


@dataclass
class Readiness:
    ready: list[int] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    """Why each of the other pipelines is not ready."""
    may_become_ready: bool = False
    """Whether one of those may be ready soon."""


class Membership:
    def __init__(
        self, node: Node, reports: SeatReports, held: StoredJob, job: int, notice: Notice
    ) -> None:
        self._node, self._reports, self._held = node, reports, held
        self._job, self._spec, self._notice = job, held.spec, notice
        self._probe_rounds = held.spec.probe_rounds
        self._since: dict[int, tuple[object, float]] = {}
        self._server_clock = VacancyClock()

    def reconcile(self, wanted: Container[int] = range(MAX_PIPELINES)) -> Readiness | None:
        """Make one change to the seats and return None or, if none is due, say how they stand.

        Only the `wanted` pipelines are filled and waited for.
        """
        node, job = self._node, self._node.job(self._job)
        nodes, readiness = node.watch.ledger.nodes, Readiness()
        # The contracts would refuse every hire that names one of these.
        if changed := [a for a, role in job.applicants.items() if nodes[a].role is not role]:
            node.send(node.contracts.dismiss, job.id, changed, "Changed its role after applying.")
            return None
        if note := self._why_out_of_time(job):
            node.send(node.contracts.abandon, job.id, note)
            return None
        hiring = Hiring(job, self._notice, self._market)
        waited = self._server_clock.waited(job, Role.SERVER, node.watch.now())
        gathered = vacancies(job, Role.SERVER) and not hiring.awaited(Role.SERVER, waited)
        if gathered and (hires := hiring.servers(wanted)):
            node.send(node.contracts.hire_servers, job.id, hires)
            return None
        matches = hiring.match(self._spec)
        busy = {pipeline.index for work in job.open_work for pipeline in work.pipelines}
        for pipeline in job.pipelines:
            if pipeline.index in busy:
                self._since.pop(pipeline.index, None)
                continue
            is_wanted, match = pipeline.index in wanted, matches.get(pipeline.index)
            awaited, why = self._awaited(job, pipeline, match) if is_wanted else ([], "")
            waited = self._waited(pipeline, bool(awaited))
            dismissal = self._dismissal(job, pipeline)
            probe_seconds = job.terms.round_timeout * max(1, self._probe_rounds)
            turns_seconds = (TURNS + 1) * hiring.turn_seconds  # which a server may wait out
            limit_seconds = min(max(probe_seconds, turns_seconds, 30), job.terms.hire_timeout / 2)
            late = [each for each in awaited if each not in self._reports.now.probing]
            if late and min(waited, node.watch.steady_seconds) > limit_seconds:
                dismissal = late, f"Kept the job waiting: {why}"
            if dismissal:
                addresses, reason = dismissal
                _log.warning("Job %d: dismissing %s. %s", job.id, ", ".join(addresses), reason)
                node.send(node.contracts.dismiss, job.id, addresses, reason)
                return None
            if not is_wanted:
                continue
            if not why:
                readiness.ready.append(pipeline.index)
                continue
            role = Role.TRAINER if pipeline.server else Role.SERVER
            to_come = set(hiring.ranked(role)) - set(job.applicants)
            apply_seconds = max(_APPLY_SECONDS, TURNS * hiring.turn_seconds)
            applications_closed = node.watch.passed(node.watch.now() - waited + apply_seconds)
            unhired = pipeline.server is None and bool(hiring.servers(wanted))
            if awaited or unhired or (to_come and not applications_closed):
                readiness.may_become_ready = True
            if not awaited:
                unfilled = hiring.why_unfilled(role)
                readiness.waiting.append(f"Pipeline {pipeline.index}: {why}{unfilled}")
        return _fitted_to_quorum(job, readiness) if job.terms.quorum else readiness

    def announce(self, readiness: Readiness) -> None:
        """Say on the chain why the job waits, each time that the reason changes."""
        node, job = self._node, self._node.job(self._job)
        said = [each.text for each in job.announcements if each.author == node.address]
        if readiness.waiting and len(said) < _MAX_NOTES:
            text = readiness.waiting[0].encode()[:500].decode(errors="ignore")
            if said[-1:] != [text]:
                node.send(node.contracts.announce, job.id, text)

    def _awaited(
        self, job: JobState, pipeline: PipelineState, match: Lineup | str | None
    ) -> tuple[list[Address], str]:
        """The seats whose move it is, and what the pipeline lacks."""
        if pipeline.server is None:
            return [], "no server has applied."
        if isinstance(match, str):
            return [], match
        if match:
            return [pipeline.server], "its server has not hired the trainers that applied."
        trainers = [seat for seat in pipeline.seats if computes(job, seat)]
        late = [seat.address for seat in trainers if not self._held.is_enrolled(job, seat)]
        return late, "a trainer has not returned its probe." if late else ""

    def _waited(self, pipeline: PipelineState, someone_to_move: bool) -> float:
        now, stage = self._node.watch.now(), (pipeline.seats, someone_to_move)
        if self._since.get(pipeline.index, (None,))[0] != stage:
            self._since[pipeline.index] = stage, now
        return now - self._since[pipeline.index][1]

    def _dismissal(
        self, job: JobState, pipeline: PipelineState
    ) -> tuple[list[Address], str] | None:
        seated = [seat.address for seat in pipeline.seats]
        for address in seated:
            if reason := self._reports.now.refusals.get(address):
                return [address], reason
        if pipeline.staffed and (flaw := lineup_flaw(pipeline, self._spec, self._notice)):
            return seated, flaw
        # Neither an excuse, which is taken on trust, nor a new line-up clears this count.
        for address in reversed(seated):
            limit = 2 * ABSENCES + (address == pipeline.server)
            if _unpaid_throughout(job, address, limit):
                return [address], f"Delivered nothing usable in {limit} attempts in a row."
        misses = {address: _misses(job, address) for address in seated}
        trainers = [address for address in seated if address != pipeline.server]
        at_fault = [a for a in trainers if misses[a] and a not in self._reports.now.excused]
        if pipeline.server and not at_fault:  # a server cannot deliver without its trainers
            at_fault = [pipeline.server]
        for address in at_fault:
            if (count := misses[address]) >= ABSENCES:
                return [address], f"Delivered nothing usable in {count} attempts in a row."
        return None

    def _why_out_of_time(self, job: JobState) -> str | None:
        """Other trainers would do no better at a round that the estimate finds too long."""
        if job.current or timing.timed_out_attempts(job) < ABSENCES:
            return None
        work = self._notice.work or self._measured_work
        nodes, seats = self._node.watch.ledger.nodes, job.history[-1].seats
        listings = (listing_of(nodes[each.address]) for each in seats if each.role is Role.TRAINER)
        speeds = [timing.credible_gflops(each.hardware) for each in listings if each]
        fastest = max(speeds, default=timing.CORE_GFLOPS)
        too_long = timing.round_seconds(work.trainers, job.terms, fastest) > job.terms.round_timeout
        return timing.out_of_time_note(job, work) if too_long else None

    @cached_property
    def _market(self) -> Market:
        return Market(lambda: self._node.watch.ledger, Floors.of(self._node.contracts))

    @cached_property
    def _measured_work(self) -> Workloads:
        return workloads_of(self._spec, self._notice, self._node.job(self._job).terms.pipelines)


def _fitted_to_quorum(job: JobState, readiness: Readiness) -> Readiness:
    """Late pipelines are awaited only for a quorum, and spared only if there is one without."""
    fast = [n for n in readiness.ready if not would_delay_the_end(job, job.pipelines[n])]
    if len(fast) >= job.terms.quorum:
        return replace(readiness, ready=fast)
    short = len(readiness.ready) < job.terms.quorum and bool(job.open_late)
    return replace(readiness, may_become_ready=readiness.may_become_ready or short)


def _unpaid_throughout(job: JobState, address: Address, attempts: int) -> bool:
    verdicts = (each.outcome.verdicts[address] for each in job.work_of(address) if each.outcome)
    latest = list(islice(verdicts, attempts))
    return len(latest) == attempts and not any(verdict.paid for verdict in latest)


def _misses(job: JobState, address: Address) -> int:
    """The latest attempts in a row that went unpaid, with the line-up that the seat has now."""
    seat, count = job.seat(address), 0
    for attempt in job.work_of(address):
        verdict = attempt.outcome.verdicts.get(address) if attempt.outcome else None
        if verdict not in (Verdict.ABSENT, Verdict.UNVERIFIED) or seat is None:
            break
        then = attempt.pipeline(seat.pipeline)
        if then is None or then.seats != job.pipelines[seat.pipeline].seats:
            break
        count += 1
    return count
