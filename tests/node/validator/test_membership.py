from types import SimpleNamespace

import pytest

from tdml.core import encode
from tdml.core.blobs import MemoryBlobs
from tdml.graph.planning.plan import Machine
from tdml.modes.placement import plan_for
from tdml.protocol.metadata import StagePlan
from tdml.protocol.state import PipelineState
from tdml.protocol.terms import Verdict
from tdml.scheduling.hiring import lineup_flaw
from tdml_client.preparation import Target, prepare
from tdml_node.validator.membership import Membership
from tdml_node.validator.seat_reports import SeatReports
from tests.end_to_end.jobs import small_job


@pytest.fixture(scope="module")
def prepared():
    return prepare(small_job(stages=2), Target(1), lambda _: MemoryBlobs())


def line_up(prepared, server="server", moved_bps=0):
    first, second = plan_for(prepared.spec, 2, [Machine(2**40, 1)] * 2).stages
    shares = first.share_bps + moved_bps, second.share_bps - moved_bps
    plan = encode(StagePlan((first.stop, second.stop)))
    return PipelineState(0, server, False, ("first", "second"), shares, plan)


def test_a_server_cannot_short_one_stage_to_pay_another(prepared):
    assert lineup_flaw(line_up(prepared), prepared.spec, prepared.notice) is None
    short = line_up(prepared, moved_bps=10)
    assert "Stage 1 is paid" in lineup_flaw(short, prepared.spec, prepared.notice)


def test_trainers_who_always_blame_their_server_lose_their_seats_before_a_second_one(prepared):
    def failed(pipeline):
        verdicts = {seat.address: Verdict.ABSENT for seat in pipeline.seats}
        return SimpleNamespace(
            outcome=SimpleNamespace(verdicts=verdicts), pipeline=lambda _: pipeline
        )

    def work_of(address):
        return (each for each in reversed(history) if address in each.outcome.verdicts)

    (reports := SeatReports(lambda: None)).update(excused=lambda _: {"first", "second"})
    membership, history, dismissed = Membership(None, reports, prepared, 1, prepared.notice), [], []
    for pipeline in (line_up(prepared, "server"), line_up(prepared, "successor")):
        history += [failed(pipeline)] * 2
        job = SimpleNamespace(id=1, pipelines=[pipeline], work_of=work_of)
        job.seat = {seat.address: seat for seat in pipeline.seats}.get
        dismissed += membership._dismissal(job, pipeline)[0]
    assert dismissed == ["server", "second"]
