import pickle
import random
import resource
import sys

import pytest

from tdml.core import FormatError, MissingBlobError, StorageError, TdmlError
from tdml.crypto.encryption import new_key
from tdml.rpc.transfer import download, serve_blobs, upload
from tdml.storage.folder import FolderStore
from tdml.storage.locations import open_store
from tdml.storage.vault import Vault
from tests.rpc.calls import MIB
from tests.storage.seaweed import forget_aws_variables, s3_url, seaweed  # noqa: F401


@pytest.fixture(params=["folder", "unsynced", pytest.param("s3", marks=pytest.mark.exhaustive)])
def store(request, tmp_path):
    if request.param == "unsynced":
        return FolderStore(tmp_path / "store", synced=False)
    return open_store(request.getfixturevalue("s3_url") if request.param == "s3" else tmp_path)


def read(store, name, offset=0):
    return b"".join(store.read(name, offset))


@pytest.mark.parametrize("size", [0, 10, 9 * MIB])
def test_what_was_written_reads_back_from_any_offset(store, size):
    data = random.randbytes(size)
    store.write("a/b", [data[:3], memoryview(data)[3:]])
    assert store.exists("a/b") and store.size("a/b") == store.used_bytes() == size
    for offset in (0, 1, size // 2, size, size + 1):
        assert read(store, "a/b", offset) == data[offset:]


def test_an_absent_name_is_missing(store):
    store.write("gone", b"x")
    store.delete("gone")
    store.delete("gone")
    store.delete_prefix("never")
    assert not store.exists("gone") and store.used_bytes() == 0
    for ask in (store.size, lambda name: read(store, name)):
        with pytest.raises(MissingBlobError):
            ask("gone")


def test_a_write_shows_nothing_until_it_is_whole(store):
    def pieces():
        yield bytes(9 * MIB)
        assert read(store, "a") == b"old"
        raise FormatError("bad")

    store.write("a", b"old")
    with pytest.raises(FormatError, match="bad"):
        store.write("a", pieces())
    assert (read(store, "a"), store.used_bytes()) == (b"old", 3)


def test_a_name_moves_to_another_prefix(store):
    here, there = store.under("here"), store.under("there/deep")
    here.write("a", b"x")
    here.move("a", there)
    assert read(there, "a") == b"x" and store.used_bytes() == 1
    with pytest.raises(MissingBlobError):
        here.move("a", there)


def test_a_prefix_is_a_store_of_its_own(store):
    for name in ("jobs/1/a", "jobs/1/b/c", "jobs/10/a"):
        store.write(name, name.encode())
    job = pickle.loads(pickle.dumps(store.under("jobs").under("1")))
    assert (read(job, "b/c"), job.used_bytes()) == (b"jobs/1/b/c", 18)
    store.delete_prefix("jobs/1")
    assert (job.used_bytes(), read(store, "jobs/10/a")) == (0, b"jobs/10/a")
    job.write("a", b"again")
    assert read(store, "jobs/1/a") == b"again"


@pytest.mark.parametrize("name", ["../a", "/a", "a/../../b", "a//b", ".a", "a\0", "a\\b", "/"])
def test_no_name_leads_out_of_the_store(store, name):
    for use in (store.exists, store.delete, store.delete_prefix, store.under):
        with pytest.raises(FormatError, match="cannot name"):
            use(name)
    with pytest.raises(FormatError, match="cannot name"):
        store.write(name, b"x")


def test_blobs_move_in_and_out_of_any_store(store, node, tmp_path_factory):
    key, blobs = new_key(), [b"", b"small", random.randbytes(9 * MIB)]
    source, target = (Vault(FolderStore(tmp_path_factory.mktemp("end")), key) for _ in range(2))
    middle = Vault(store, key)
    serve_blobs(node.listener, lambda *_: middle, lambda *_: middle)
    digests = [source.put(blob) for blob in blobs]
    upload(node.peer(), "job", digests, source)
    digests.append(middle.put(b"made there"))
    download(node.peer(), "job", digests, target, limit_bytes=9 * MIB)
    for vault in (middle, target):
        assert [vault.get(digest) for digest in digests] == [*blobs, b"made there"]


def test_a_full_disk_is_a_clear_error_and_spoils_nothing(tmp_path):
    store = FolderStore(tmp_path)
    store.write("a", b"old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, before[1]))
    try:
        with pytest.raises(StorageError, match="Free some space"):
            store.write("a", bytes(2 * MIB))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (read(store, "a"), store.used_bytes()) == (b"old", 3)


def test_s3_says_what_it_lacks(monkeypatch):
    forget_aws_variables(monkeypatch)
    with pytest.raises(TdmlError, match="Give a folder, or s3://"):
        open_store("gs://bucket")
    with pytest.raises(TdmlError, match="needs credentials"):
        open_store("s3://bucket")
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(TdmlError, match=r"pip install obstore"):
        open_store("s3://bucket")


@pytest.mark.exhaustive
def test_wrong_s3_credentials_are_a_storage_error_that_does_not_quote_them(s3_url, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    store = open_store(s3_url)
    for use in (lambda: store.write("a", b"x"), lambda: store.exists("a"), store.used_bytes):
        with pytest.raises(StorageError, match="credentials") as failure:
            use()
        assert "hunter2" not in str(failure.value)
    assert b"hunter2" not in pickle.dumps(store)
