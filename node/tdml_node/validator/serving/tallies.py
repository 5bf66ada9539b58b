"""How many rows the owner has signed for, by pipeline. The owner and the seats both bring proof."""

import threading

from tdml.protocol.commitment import Domain
from tdml.protocol.state import AttemptState, JobState
from tdml.rpc.errors import RefusedError
from tdml.serving.answers import SignedRequest
from tdml.serving.metering import usage_due_bps
from tdml.wallet import Address


class Tallies:
    """Totals only grow, and the chain has what was paid, so none needs to be stored."""

    def __init__(self, domain: Domain, rows_per_window: int) -> None:
        self._domain, self._rows_per_window = domain, rows_per_window
        self._accepted_rows: dict[int, int] = {}
        self._lock = threading.Lock()

    def note(self, job: JobState, signed: SignedRequest) -> None:
        request, known = signed.request, self._accepted_rows
        if request.accepted_rows <= known.get(request.pipeline, 0):
            return
        ours = request.job == job.id and request.pipeline < job.terms.pipelines
        if not ours or signed.signer(self._domain) != job.client:
            raise RefusedError(f"That total is not one that the owner of job {job.id} signed.")
        with self._lock:
            known[request.pipeline] = max(request.accepted_rows, known.get(request.pipeline, 0))

    def usage_bps(self, job: JobState, window: AttemptState) -> dict[Address, int]:
        """For every seat of the open window. An acquittal restores a convict's wage by it."""
        usage = dict[Address, int]()
        for pipeline in window.pipelines:
            rows = self._accepted_rows.get(pipeline.index, 0)
            due = usage_due_bps(job, pipeline.index, rows, self._rows_per_window)
            usage |= {seat.address: due for seat in pipeline.seats}
        return usage
