"""Checking a seat's probe, whether the seat brings it or the standby has it from the validator."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from tdml.core import FormatError, JobError, TdmlError
from tdml.proof.executor import Executor
from tdml.proof.probe import Probe
from tdml.proof.trace import Numerics
from tdml.protocol.metadata import cuts_of, notice_of
from tdml.protocol.state import JobState, Seat
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.services.messages import ProbeResult
from tdml.wallet import Address
from tdml_node.runtime.node import Node
from tdml_node.validator.job_store import Enrolled, JobStore
from tdml_node.validator.local_faults import CancelledError, RetryingExecutor
from tdml_node.validator.seat_reports import SeatReports


class Enroller:
    def __init__(
        self,
        node: Node,
        job_store: JobStore,
        executor: Executor,
        reports: Callable[[int], SeatReports],
    ) -> None:
        self._node, self._job_store = node, job_store
        self._executor, self._reports = executor, reports

    def enrol(self, job: JobState, seat: Seat, result: ProbeResult) -> None:
        held, notice, address = self._job_store.job(job), notice_of(job), seat.address
        held.mode.placement.check_cuts(result.cuts)
        if result.enrolment.signer(self._node.contracts.domain, job.id) != address:
            raise RefusedError("The probe's result does not bear the caller's signature.")
        probe = held.mode.placement.probe(seat, result.cuts)
        numerics, replayable = result.enrolment.numerics, not held.mode.private_rows
        why = self._why_not_replayable(job, address, probe, numerics) if replayable else None
        if why and notice and notice.replay == "exact":
            reason = f'Exact replay is impossible: {why}. Only replay="screen" can hire it.'
            self._reports(job.id).update(refusals=lambda held: held | {address: reason})
            raise RefusedError(reason)
        held.enrol(address, Enrolled(result.cuts, seat.stage, result.enrolment))
        self._reports(job.id).update(enrolments=lambda count: count + 1)

    def results(self, job: JobState) -> tuple[ProbeResult, ...]:
        """Those of the present seats."""
        held = self._job_store.job(job)
        enrolled = (held.enrolled[s.address] for s in job.seats if held.is_enrolled(job, s))
        return tuple(ProbeResult(job.id, each.cuts, each.enrolment) for each in enrolled)

    def adopt(self, job: JobState, results: Iterable[ProbeResult]) -> None:
        """Enrol the seats that the other holder has, as far as they pass this node's own check."""
        known, refused = self.results(job), self._reports(job.id).now.refusals
        for result in (each for each in results if each not in known):
            address = result.enrolment.signer(self._node.contracts.domain, job.id)
            seat = job.seat(address) if address and address not in refused else None
            if seat and cuts_of(job.pipelines[seat.pipeline]) == result.cuts:
                with suppress(RefusedError, FormatError, JobError):
                    self.enrol(job, seat, result)

    def _why_not_replayable(
        self, job: JobState, address: Address, probe: Probe, numerics: Numerics
    ) -> str | None:
        executor = RetryingExecutor(self._node, self._executor, job.id)
        (reports := self._reports(job.id)).update(probing=lambda held: held | {address})
        try:
            return executor.why_not_replayable(self._job_store.job(job).spec, probe, numerics)
        except CancelledError:
            raise NotYetError("The job has ended, or the validator is stopping.") from None
        except TdmlError as error:
            return f"the validator cannot run its stage: {error}"
        finally:
            reports.update(probing=lambda held: held - {address})
