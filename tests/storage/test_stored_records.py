import pytest

from tdml.core import encode
from tdml.storage.folder import FolderStore
from tdml.storage.records import delete_record, has_record, read_record, scrub_record, write_record
from tests.storage.damage import flip

RECORD = {"job": 17}


@pytest.fixture
def store(tmp_path):
    store = FolderStore(tmp_path, synced=False)
    write_record(store, "record", RECORD)
    return store


@pytest.mark.parametrize("name", ["record", "copy-of-record"])
def test_any_flipped_bit_is_noticed_and_mended(store, name):
    sound = (store.path / name).read_bytes()
    for bit in range(8 * len(sound)):
        flip(store.path / name, bit)
        assert read_record(store, "record", dict[str, int]) == RECORD
        assert (store.path / name).read_bytes() == sound


def test_either_file_will_do_until_the_record_is_deleted(store):
    (store.path / "record").unlink()
    assert has_record(store, "record")
    assert read_record(store, "record", dict[str, int]) == RECORD
    delete_record(store, "record")
    assert not has_record(store, "record")
    assert read_record(store, "record", dict[str, int]) is None


def test_scrubbing_writes_a_missing_file_again(store):
    for name in ("record", "copy-of-record"):
        (store.path / name).unlink()
        scrub_record(store, "record")
    assert read_record(store, "record", dict[str, int]) == RECORD


def test_with_both_files_damaged_there_is_no_record_and_the_log_names_it(store, caplog):
    for path in store.path.iterdir():
        path.write_bytes(path.read_bytes().replace(b":17", b":16"))
    assert read_record(store, "record", dict[str, int]) is None
    assert "record" in caplog.text and str(store.path) in caplog.text


def test_a_record_of_the_first_release_is_read(store):
    store.write("old", encode(RECORD))
    assert read_record(store, "old", dict[str, int]) == RECORD
