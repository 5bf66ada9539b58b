from types import SimpleNamespace

import pytest

from tdml.rpc.errors import RefusedError
from tdml.services.messages import AttemptId, Closing, StandbyPoll
from tdml_node.validator import standby_link
from tdml_node.validator.standby_link import SILENT_SECONDS, StandbyLink

LIMIT_SECONDS = 100


class Scene:
    """A clock that moves only as the validator waits, and a standby that polls at each tick."""

    def __init__(self, monkeypatch):
        self.seconds, self.poll = 0.0, lambda: None
        monkeypatch.setattr(standby_link, "time", SimpleNamespace(monotonic=self.now))
        job = SimpleNamespace(standby="standby")
        self.link = StandbyLink(SimpleNamespace(watch=self, job=lambda _: job), 1)

    def now(self):
        return self.seconds

    def notify(self):
        pass

    def wait(self, *_):
        self.seconds += 1
        self.poll()

    def says(self, held):
        self.link.hear(StandbyPoll(1, held=held))

    def seconds_to_close(self, round):
        began = self.seconds
        self.link.await_mirror(closing(round), began + LIMIT_SECONDS)
        return self.seconds - began


def closing(round):
    return Closing(AttemptId(1, round, 1), "ab" * 32)


@pytest.fixture
def scene(monkeypatch):
    return Scene(monkeypatch)


def test_a_standby_that_is_up_is_waited_for_however_long_its_copy_takes(scene):
    scene.poll = lambda: scene.says(closing(1) if scene.seconds >= 70 else None)
    assert scene.seconds_to_close(1) == 70


def test_a_standby_that_is_down_is_waited_for_once_and_briefly(scene):
    assert [scene.seconds_to_close(round) for round in (1, 2)] == [SILENT_SECONDS, 0]


def test_one_that_polls_and_copies_nothing_is_waited_for_again_only_once_it_has_copied(scene):
    scene.poll = lambda: scene.says(None)
    assert [scene.seconds_to_close(round) for round in (1, 2, 3)] == [LIMIT_SECONDS, 0, 0]
    scene.says(closing(3))
    scene.poll = lambda: scene.says(closing(4))
    assert scene.seconds_to_close(4) == 1


def test_a_validator_that_hands_over_refuses_polls_and_still_sees_that_they_come(scene):
    scene.link.hand_over()
    scene.seconds += SILENT_SECONDS
    assert not scene.link.is_up
    with pytest.raises(RefusedError, match="cannot go on"):
        scene.says(None)
    assert scene.link.is_up
