"""A service of one replica, as the ledger would hold it."""

from msgspec.structs import replace

from tdml.protocol.state import AttemptState, Outcome, PipelineState, Stamp
from tdml.protocol.terms import BPS, Verdict
from tests.scheduling.postings import job_for

_REPLICA = PipelineState(0, "server", trainers=("trainer",))


def _opened(round, timestamp):
    return AttemptState(round, 1, (_REPLICA,), "", "", 0, 0, Stamp(round, timestamp, ""))


SERVICE = job_for(None, [_REPLICA], [], current=_opened(1, 0))


def with_window(job, seconds=60, usage=0, **usage_by_seat):
    """The open window is closed after so long, and the next one opened."""
    window, now = job.current, job.current.opened.timestamp + seconds
    usage = dict.fromkeys(("server", "trainer"), usage) | usage_by_seat
    verdicts, partial = (
        dict.fromkeys(usage, Verdict.ACCEPTED),
        {a: n for a, n in usage.items() if n < BPS},
    )
    outcome = Outcome(b"", "", "", True, None, verdicts, {}, Stamp(0, now, ""), usage_bps=partial)
    history = (*job.history, replace(window, outcome=outcome, over_event=window.round))
    return replace(
        job, history=history, rounds_done=window.round, current=_opened(window.round + 1, now)
    )
