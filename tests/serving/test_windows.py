from msgspec.structs import replace

from tdml.protocol.terms import MAX_EARLY_CLOSES
from tdml.serving.windows import (
    commitment_to,
    earliest_close,
    next_window,
    round_interval_for,
    windows_for,
)
from tests.serving.histories import SERVICE, with_window

PACED = replace(SERVICE, terms=replace(SERVICE.terms, round_interval=round_interval_for(60)))


def test_a_seat_signs_the_same_for_a_window_whether_or_not_the_last_is_still_open():
    between = replace(with_window(SERVICE), current=None, model="11" * 32)
    before, after = (
        commitment_to(j, j.seat("trainer"), *next_window(j)) for j in (SERVICE, between)
    )
    assert before == after and (before.round, before.attempt) == (2, 1)


def test_the_windows_last_however_early_they_are_closed():
    job = PACED
    while (opened := job.current.opened.timestamp) < 3600:
        job = with_window(job, max(0, earliest_close(job) + 1 - opened))
    assert 3600 / 60 + MAX_EARLY_CLOSES < len(job.history) <= windows_for(3600, 60)


def test_a_window_on_schedule_can_always_be_closed():
    job = PACED
    for _ in range(2 * MAX_EARLY_CLOSES):
        opened = job.current.opened.timestamp
        assert earliest_close(job) < opened + 60
        job = with_window(job, max(0, earliest_close(job) + 1 - opened))
