import pytest

from tdml.core import digest_of
from tdml.core.blobs import MemoryBlobs
from tdml_node.validator.blob_requests import SILENT_SECONDS, BlobRequests

ALLOWANCE_SECONDS = 600


class Seats:
    """Stands for the watch, with a clock that only waiting moves. Each seat acts as it is named."""

    def __init__(self):
        self.time, self.vault = 1000.0, MemoryBlobs()
        self.requests = BlobRequests(self, self.vault, ALLOWANCE_SECONDS, lambda: False)

    def now(self):
        return self.time

    def passed(self, deadline):
        return self.time >= deadline

    def notify(self):
        pass

    def wait_with_grace(self, done, until):
        while not done() and self.time < until:
            self.time += 1
            for address in ("stalls 1", "stalls 2", "stalls 3", "opens"):
                self.requests.take(address)
            if self.requests.pending("opens"):
                self.vault.put(b"opened")
                self.requests.refresh("opens")
        return done()

    def seconds_for(self, address, blob=b"withheld", **options):
        began = self.time
        self.requests.open(address, [digest_of(blob)], **options)
        return self.time - began


@pytest.fixture
def seats():
    return Seats()


def test_seats_that_stall_in_turn_share_one_allowance(seats):
    waits = [seats.seconds_for(f"stalls {number}") for number in (1, 2, 3) * 2]
    assert waits == [ALLOWANCE_SECONDS, SILENT_SECONDS, SILENT_SECONDS, 0, 0, 0]
    assert all(seats.requests.refused(f"stalls {number}") for number in (1, 2, 3))


def test_a_prompt_seat_is_heard_after_others_have_used_the_allowance(seats):
    seats.seconds_for("stalls 1")
    assert seats.seconds_for("opens", b"opened") == 1
    assert not seats.requests.refused("opens")


def test_time_spent_on_replays_is_not_taken_from_the_allowance(seats):
    seats.seconds_for("opens", b"opened")
    seats.time += 10 * ALLOWANCE_SECONDS
    assert seats.seconds_for("stalls 1") == ALLOWANCE_SECONDS - 1


def test_a_seat_that_is_offline_has_not_refused(seats):
    assert seats.seconds_for("offline") == SILENT_SECONDS
    assert not seats.requests.refused("offline")
    seats.seconds_for("stalls 1")
    seats.time += SILENT_SECONDS  # it was killed after it heard the request
    assert not seats.requests.refused("stalls 1")


def test_a_seat_whose_wage_hangs_on_it_has_the_allowance_to_come_back(seats):
    assert seats.seconds_for("offline", await_offline=True) == ALLOWANCE_SECONDS
    assert seats.seconds_for("offline", await_offline=True) == SILENT_SECONDS
