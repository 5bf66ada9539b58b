from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.byzantine.arena import DOMAIN, wallet_of
from tdml.protocol.metadata import ServiceNotice
from tdml.rpc.errors import NotYetError
from tdml.services.messages import AttemptId
from tdml.services.serving import SeatNews
from tdml.serving.answers import Request, SignedRequest
from tdml.serving.windows import next_window
from tdml_node.compute.serving import window_polls
from tests.serving.histories import SERVICE, with_window

NOTICE = ServiceNotice(window_seconds=60, rows_per_window=1000, replicas=1)


@pytest.mark.parametrize(
    ("usage_bps", "takes_the_seat", "resigns"),
    [(1000, True, False), (999, True, True), (0, False, False)],
)
def test_a_seat_resigns_if_paid_less_than_the_validator_knew_it_was_owed(
    monkeypatch, usage_bps, takes_the_seat, resigns
):
    """The total is 100 rows when it first commits, and grows while the window closes."""
    monkeypatch.setattr(window_polls, "service_of", lambda _: NOTICE)
    jobs, polls, reasons = [SERVICE], [], []

    def validator(_, poll, timeout):
        polls.append(poll)
        if len(polls) == 3:
            job = with_window(SERVICE, usage=usage_bps)
            taken = {"trainer": poll.commitment} if takes_the_seat else {}
            jobs.append(replace(job, current=replace(job.current, commitments=taken)))
        return SeatNews(AttemptId(1, *next_window(jobs[-1])))

    node = SimpleNamespace(
        job=lambda _: jobs[-1],
        remote=lambda _: SimpleNamespace(call=validator),
        watch=SimpleNamespace(wait=lambda predicate, *_: predicate()),
        contracts=SimpleNamespace(domain=DOMAIN),
        wallet=wallet_of("trainer"),
        resign=lambda _, reason: reasons.append(reason),
    )

    def tally():
        return SignedRequest(Request(1, 0, 0, 0, "", 100 * len(polls)), b"")

    window_polls.WindowPolls(node, 1, tally).run(SERVICE.seat("trainer"), lambda: len(polls) < 4)
    assert [p.commitment and p.commitment.commitment.round for p in polls] == [None, 2, 2, 3]
    assert bool(reasons) == resigns


@pytest.mark.parametrize(("own_bps", "resigns"), [(5000, False), (0, True)])
def test_a_seat_sees_its_pay_go_to_another_though_the_validator_answers_no_poll(
    monkeypatch, own_bps, resigns
):
    """It may hold commitments to later windows, and so never ask for the one that has a claim."""
    monkeypatch.setattr(window_polls, "service_of", lambda _: NOTICE)
    jobs, reasons = [SERVICE], []

    def validator(*_):
        jobs.append(with_window(jobs[-1], usage=5000, trainer=own_bps))
        raise NotYetError("Later.")

    node = SimpleNamespace(
        job=lambda _: jobs[-1],
        remote=lambda _: SimpleNamespace(call=validator),
        watch=SimpleNamespace(wait=lambda predicate, *_: predicate()),
        resign=lambda _, reason: reasons.append(reason),
    )
    polls = window_polls.WindowPolls(node, 1, lambda: None)
    polls.run(SERVICE.seat("trainer"), lambda: len(jobs) < 3)
    assert reasons == ["window 1 left about 500 acknowledged rows unpaid"] * resigns
