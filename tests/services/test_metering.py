"""A holder that is silent or trickles is told from one that has much to send."""

import pytest

from tdml.core import AbandonedError
from tdml.services.metering import MIN_BYTES_PER_SECOND, SECONDS_PER_BLOB, TransferMeter


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def sending(self, bytes_per_second, seconds):
        for _ in range(seconds):
            self.now += 1
            yield bytes(bytes_per_second)


def receive(meter, pieces):
    with meter.receiving(pieces) as counted:
        return len(list(counted))


@pytest.mark.parametrize(
    ("rate", "starved"), [(0, True), (10, True), (MIN_BYTES_PER_SECOND, False)]
)
def test_a_long_wait_counts_only_if_it_brings_next_to_nothing(rate, starved):
    meter = TransferMeter(clock := Clock())
    with meter.waiting():
        receive(meter, clock.sending(rate, 101))
        assert meter.starved(100) == starved


def test_a_fast_start_does_not_excuse_a_later_silence():
    meter = TransferMeter(clock := Clock())
    with meter.waiting():
        receive(meter, clock.sending(200 * MIN_BYTES_PER_SECOND, 1))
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
    with pytest.raises(AbandonedError), meter.receiving(clock.sending(1, 5)) as pieces:
        next(pieces)
        meter.cut()
        next(pieces)
    assert receive(meter, clock.sending(1, 5)) == 5


def test_bytes_that_never_make_a_whole_blob_excuse_nothing():
    meter = TransferMeter(clock := Clock())
    with meter.waiting():
        for _ in range(10):
            sent = clock.sending(MIN_BYTES_PER_SECOND, 10)
            with pytest.raises(ConnectionError), meter.receiving(sent) as pieces:
                list(pieces)
                raise ConnectionError
        assert meter.starved(100)


def test_many_tiny_blobs_are_no_trickle():
    meter = TransferMeter(clock := Clock())
    with meter.waiting():
        for _ in range(2000):
            clock.now += SECONDS_PER_BLOB
            receive(meter, [b"row"])
        assert not meter.starved(1)
