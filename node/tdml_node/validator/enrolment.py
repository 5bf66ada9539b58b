"""Checking a seat's probe, whether the seat brings it or the standby has it from the validator."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from tdml.core import FormatError, JobError, TdmlError
from tdml.judging.hearing import outside_pool
from tdml.proof.executor import Executor
from tdml.proof.probe import Probe
from tdml.proof.trace import Numerics
from tdml.protocol.metadata import cuts_of, notice_of, runs_portable
from tdml.protocol.state import JobState, Seat
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.scheduling.replayability import IMPOSSIBLE, refusal
from tdml.services.messages import ProbeResult
from tdml.wallet import Address
from tdml_node.runtime.node import Node
from tdml_node.validator.job_store import Enrolled, JobStore
from tdml_node.validator.local_faults import CancelledError, retry_local_faults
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
            nodes = self._node.watch.ledger.nodes
            both = all(runs_portable(nodes[each]) for each in (address, self._node.address))
            reason = (
                f"{IMPOSSIBLE}: {why}." if notice.portable else f"{refusal(why, portable=both)}."
            )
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
        if outside_pool(job, numerics.profile):  # a validator with a card is in two
            return f"it runs {numerics.profile}, and the job's panel does not"
        (reports := self._reports(job.id)).update(probing=lambda held: held | {address})
        try:
            spec = self._job_store.job(job).spec
            check = partial(self._executor.why_probe_fails, spec, probe, numerics)
            return retry_local_faults(self._node, job.id, check)
        except CancelledError:
            raise NotYetError("The job has ended, or the validator is stopping.") from None
        except TdmlError as error:
            return f"the validator cannot run its stage: {error}"
        finally:
            reports.update(probing=lambda held: held - {address})
