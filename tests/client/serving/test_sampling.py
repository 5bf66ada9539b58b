import random
import threading
from collections import Counter

from tdml.rpc import NotYetError, RefusedError
from tdml_client.serving import sampling
from tdml_client.serving.sampling import SUSPECTS_PER_WINDOW, Drawn, Sampler, SampleUploads
from tests.rpc.calls import wait_until
from tests.serving.loopback import Uploads


def drawn_of(rate, windows, batches, suspects=0):
    sampler = Sampler(rate, uploads := Uploads(), random.Random(0))
    for _ in range(windows):
        for batch in range(1, batches + 1):
            sampler.offer(Drawn("replica", batch, b""), suspect=batch <= suspects)
        sampler.end_window()
    return [each.sample for each in uploads]


def test_the_audit_rate_is_the_share_that_is_drawn():
    assert 900 < len(drawn_of(0.1, windows=10, batches=1000)) < 1100


def test_a_quiet_window_has_one_sample_and_no_batch_is_safer_than_another():
    counts = Counter(drawn_of(0, windows=4000, batches=4))
    assert counts.total() == 4000
    assert all(900 < counts[batch] < 1100 for batch in (1, 2, 3, 4))
    assert drawn_of(0, windows=3, batches=0) == []


def test_failures_neither_flood_the_validator_nor_stand_in_for_the_windows_sample():
    *suspects, last = drawn_of(0, windows=1, batches=50, suspects=40)
    assert suspects == list(range(1, SUSPECTS_PER_WINDOW + 1))
    assert last > SUSPECTS_PER_WINDOW


def test_samples_wait_in_bounded_memory_for_a_validator_that_is_busy(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_QUEUED_BYTES", 20_000)
    errors, sent = [RefusedError(), NotYetError()], []

    def send(sample, _):
        if errors:
            raise errors.pop()
        sent.append(sample)

    uploads = SampleUploads(send, patience_seconds=60)
    assert [uploads.put(Drawn("a", n, bytes(8000))) for n in range(3)] == [True, True, False]
    assert (uploads.holds_any_of("a"), uploads.holds_any_of("b")) == (True, False)
    threading.Thread(target=uploads.run, daemon=True).start()
    wait_until(lambda: not uploads.holds_any_of("a"))
    uploads.close()
    assert (sent, uploads.lost) == ([1], 2)


def test_the_owner_is_warned_of_samples_that_were_not_replayed_but_not_of_each(caplog):
    uploads = SampleUploads(lambda *_: None, patience_seconds=1)
    for total in (0, 1, 1, 2, 3, 0, 3, 9):
        uploads.note_dropped(total)
    assert [each.args for each in caplog.records] == [(1,), (2,), (9,)]
