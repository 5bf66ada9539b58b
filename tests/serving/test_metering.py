from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tdml.protocol.terms import BPS, Verdict
from tdml.serving.metering import rows_paid, rows_payable, shortfall_bps, usage_due_bps
from tests.serving.histories import SERVICE, with_window


@given(st.integers(1, 10**7), st.lists(st.floats(0, 3), max_size=12))
def test_no_row_is_paid_twice_and_none_is_lost_to_rounding_or_to_a_full_window(per_window, loads):
    job, accepted = SERVICE, 0
    for load in [*loads, *[0] * 2 * len(loads)]:
        accepted += int(load * per_window)
        within_quota = accepted <= rows_payable(job, 0, per_window)
        job = with_window(job, usage=usage_due_bps(job, 0, accepted, per_window))
        assert rows_paid(job, 0, per_window) <= accepted
        assert not within_quota or usage_due_bps(job, 0, accepted, per_window) == 0
    assert accepted - rows_paid(job, 0, per_window) <= per_window / BPS
    assert rows_paid(job, 1, per_window) == 0


def test_the_owner_sees_one_seat_overpaid_and_a_seat_sees_itself_underpaid():
    job = with_window(with_window(SERVICE, usage=2000), usage=3000, trainer=1000)
    first, second = job.history
    assert rows_paid(job, 0, 100) == 50
    assert [shortfall_bps(job, second, seat, 50, 100) for seat in ("server", "trainer")] == [
        0,
        2000,
    ]
    assert [shortfall_bps(job, first, "trainer", rows, 100) for rows in (20, 21, 999)] == [
        0,
        100,
        8000,
    ]
    assert shortfall_bps(job, first, "another", 999, 100) == 0


def test_usage_under_a_verdict_that_pays_nothing_is_a_shortfall():
    (window,) = (job := with_window(SERVICE, usage=BPS)).history
    unpaid = replace(window.outcome, verdicts={"trainer": Verdict.ABSENT})
    assert shortfall_bps(job, replace(window, outcome=unpaid), "trainer", 100, 100) == BPS
