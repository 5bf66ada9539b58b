from tdml.serving.answers import Replica
from tdml_client.serving import answer_log
from tdml_client.serving.convictions import Conviction, Convictions


def replica(*trainers):
    return Replica(0, "server", trainers, (), ())


def test_the_owner_is_told_once_of_all_that_a_convict_answered_in_any_line_up(tmp_path, caplog):
    convictions = Convictions(1, tmp_path)
    convictions.log_of(replica("ann", "bob")).note(1, ("a", "b\nc"))
    convictions.log_of(replica("cy")).note(2, ("d",))
    convictions.log_of(replica("ann", "dee")).note(3, ("e", "a"))
    for _ in range(2):
        convictions.note({"ann": 3, "a server": None})
    assert convictions.found == (Conviction("ann", ("a", "b\nc", "e"), ("e", "a"), complete=True),)
    assert caplog.text.count("ann was convicted") == 1


def test_the_record_is_bounded_and_says_when_it_has_lost_its_oldest(tmp_path, monkeypatch):
    monkeypatch.setattr(answer_log, "SEGMENT_BYTES", 100)
    convictions = Convictions(1, tmp_path)
    for number in range(100):
        convictions.log_of(replica("ann")).note(number, (str(number),))
    convictions.note({"ann": 99})
    [found] = convictions.found
    assert (found.complete, found.requests[-2:], found.wrong_requests) == (
        False,
        ("98", "99"),
        ("99",),
    )
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 250


def test_a_failing_disk_does_not_stop_the_service(tmp_path):
    (tmp_path / "a file").touch()
    convictions = Convictions(1, tmp_path / "a file")
    convictions.log_of(replica("ann")).note(1, ("a",))
    convictions.note({"ann": 1})
    assert convictions.found == (Conviction("ann", (), (), complete=False),)
