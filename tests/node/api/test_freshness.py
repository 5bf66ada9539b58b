import time
from types import SimpleNamespace

from tdml_node.api.freshness import OVERDUE_SECONDS, PATIENCE_SECONDS, Freshness


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def head(number, age_seconds=0):
    return SimpleNamespace(number=number, timestamp=int(time.time() - age_seconds))


def test_a_poll_that_never_ends_is_a_problem_until_it_does():
    freshness = Freshness(clock := Clock())
    clock.now = PATIENCE_SECONDS + 1
    assert "does not answer" in freshness.problem
    freshness.note_poll(5, head(5), regular=True)
    assert freshness.problem is None


def test_a_node_behind_the_index_is_a_problem_only_if_it_stays_there():
    freshness = Freshness(clock := Clock())
    for clock.now, number, lags in [(2, 4, False), (9, 4, False), (11, 4, True), (12, 5, False)]:
        freshness.note_poll(5, head(number), regular=False)
        assert ("lags" in (freshness.problem or "")) is lags


def test_an_old_head_is_lag_only_where_blocks_should_keep_coming():
    freshness, old = Freshness(), 2 * OVERDUE_SECONDS
    for age_seconds, regular, lags in [(old, False, False), (old, True, True), (20, True, False)]:
        freshness.note_poll(5, head(5, age_seconds), regular=regular)
        assert (freshness.lag_seconds is not None) is lags
        assert freshness.problem is None
