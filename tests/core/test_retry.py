import pytest

from tdml.core.retry import retry


def failing(times, kind=OSError):
    calls = []

    def call():
        calls.append(len(calls) + 1)
        if len(calls) <= times:
            raise kind(len(calls))
        return "done"

    return call, calls


def test_pauses_double_up_to_a_limit_and_warnings_thin_out():
    (call, _), pauses, warned = failing(5), [], []
    pacing = {"pause_seconds": 100, "max_pause_seconds": 500, "sleep": pauses.append}
    assert retry(call, on=OSError, warn=warned.append, **pacing) == "done"
    assert pauses == pytest.approx([100, 200, 400, 500, 500], abs=10)
    assert [error.args[0] for error in warned] == [1, 2, 4]


@pytest.mark.parametrize(
    ("limit", "tries"),
    [({"attempts": 3}, 3), ({"seconds": 0}, 1), ({"stop_if": lambda e: e.args == (2,)}, 2)],
)
def test_at_a_limit_the_last_error_is_raised(limit, tries):
    call, calls = failing(9)
    with pytest.raises(OSError, match=str(tries)):
        retry(call, on=OSError, pause_seconds=0, **limit)
    assert len(calls) == tries


def test_an_error_of_another_kind_is_raised_at_once():
    call, calls = failing(9, KeyError)
    with pytest.raises(KeyError):
        retry(call, on=OSError)
    assert calls == [1]
