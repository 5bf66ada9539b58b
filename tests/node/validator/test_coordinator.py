from types import SimpleNamespace

from tdml.protocol.state import PipelineState
from tdml_node.validator.coordinator import JobCoordinator
from tdml_node.validator.seat_reports import SeatReports
from tests.scheduling.postings import job_for


def test_waiting_for_seats_reads_no_storage_and_wakes_for_each_report():
    """The wait holds the ledger's lock, so a slow store there would stop the whole node."""
    woken = []
    reports, job = SeatReports(lambda: woken.append(True)), job_for(None, [PipelineState(0)], [])
    node = SimpleNamespace(job=lambda _: job, contracts=None, watch=None)
    executor = SimpleNamespace(device="cpu", profile=None, max_ranks=1)
    service = SimpleNamespace(node=node, executor=executor, reports=lambda _: reports)
    service.standby_link = lambda _: None
    coordinator = JobCoordinator(service, job.id)

    seen = [coordinator._staffing()]
    for news in ({"enrolments": lambda count: count + 1}, {"refusals": lambda _: {"it": "why"}}):
        reports.update(**news)
        assert coordinator._staffing() not in seen
        seen.append(coordinator._staffing())
    assert len(woken) == 2
