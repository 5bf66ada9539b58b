"""A holder that is silent or trickles is told from one that has much to send."""

import pytest

from tdml.core import AbandonedError
from tdml.services.metering import MIN_BYTES_PER_SECOND, TransferMeter


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def sending(self, bytes_per_second, seconds):
        for _ in range(seconds):
            self.now += 1
            yield bytes(bytes_per_second)


@pytest.mark.parametrize(
    ("rate", "starved"), [(0, True), (10, True), (MIN_BYTES_PER_SECOND, False)]
)
def test_a_long_wait_counts_only_if_it_brings_next_to_nothing(rate, starved):
    meter = TransferMeter(clock := Clock())
    with meter.waiting():
        list(meter.count(clock.sending(rate, 101)))
        assert meter.starved(100) == starved


def test_a_fast_start_does_not_excuse_a_later_silence():
    meter = TransferMeter(clock := Clock())
    with meter.waiting():
        list(meter.count(clock.sending(200 * MIN_BYTES_PER_SECOND, 1)))
        clock.now += 100
        assert meter.starved(100)


def test_short_waits_add_up_and_time_spent_computing_does_not_count():
    meter = TransferMeter(clock := Clock())
    for total in (40, 80, 120):
        clock.now += 1000
        with meter.waiting():
            clock.now += 40
            assert meter.starved(100) == (total > 100)
    assert not meter.starved(100)


def test_a_cut_ends_the_transfer_under_way_and_no_later_one():
    meter = TransferMeter(clock := Clock())
    next(pieces := meter.count(clock.sending(1, 5)))
    meter.cut()
    with pytest.raises(AbandonedError):
        next(pieces)
    assert len(list(meter.count(clock.sending(1, 5)))) == 5
