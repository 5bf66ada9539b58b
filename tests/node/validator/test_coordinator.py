from types import SimpleNamespace

from msgspec.structs import replace

from tdml.protocol.commitment import hash_secret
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


def test_a_round_is_opened_for_the_seats_that_were_checked_and_not_for_later_ones():
    checked, sent = job_for(None, [PipelineState(0)], [], staffings=2), []
    node = SimpleNamespace(
        address=checked.validator,
        job=lambda _: replace(checked, staffings=3),
        contracts=SimpleNamespace(open_round="open"),
        send=lambda *call: sent.append(call),
        identity=SimpleNamespace(storage_key=lambda _: bytes(32)),
        deployment="",
        watch=None,
    )
    service = SimpleNamespace(node=node, reports=lambda _: None, standby_link=lambda _: None)
    JobCoordinator(service, checked.id)._open(checked, [0])
    assert sent == [("open", checked.id, hash_secret(bytes(32)), [0], 2)]
