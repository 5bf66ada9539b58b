import pytest

from tdml.crypto.keys import Identity
from tdml.digests import digest_of
from tdml.errors import FormatError
from tdml.rpc.errors import RefusedError
from tdml.services.job_vaults import SPEC, JobVaults
from tdml.services.messages import JobOffer
from tdml.storage.folder import FolderStore
from tdml.wallet import Wallet
from tdml_node.validator import job_store

VALIDATOR, CLIENT = Identity(Wallet()), Wallet().address


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path, synced=False)


def offer(store, spec, size_bytes):
    keys = JobVaults.create(store, 1).encrypt(VALIDATOR.sealing_key, digest_of(spec))
    return JobOffer(digest_of(spec), keys, size_bytes)


def test_unpaid_uploads_get_half_the_disk_and_an_idle_one_gives_way(store, monkeypatch):
    held = job_store.JobStore(store, VALIDATOR, disk_bytes=2_000_000)
    held.receive(CLIENT, first := offer(store, b"first", 900_000))
    with pytest.raises(RefusedError, match="has room for"):
        held.receive(CLIENT, offer(store, b"second", 200_000))

    monkeypatch.setattr(job_store, "IDLE_OFFER_SECONDS", -1)
    with pytest.raises(RefusedError, match="has room for"):
        held.receive(CLIENT, offer(store, b"never fits", 1_100_000))
    assert held.offered(CLIENT, first.spec).offer == first
    held.receive(CLIENT, offer(store, b"second", 200_000))
    with pytest.raises(RefusedError, match="No job of that caller"):
        held.offered(CLIENT, first.spec)


def test_an_oversized_spec_is_refused_unread(store, monkeypatch):
    monkeypatch.setattr(job_store, "MAX_SPEC_BYTES", 1024)
    held, spec = job_store.JobStore(store, VALIDATOR, disk_bytes=2_000_000), bytes(2048)
    held.receive(CLIENT, offer(store, spec, 100_000))
    job = held.offered(CLIENT, digest_of(spec))
    job.vaults[SPEC].put(spec)
    with pytest.raises(FormatError, match=r"JobSpec takes 2.* limit is 1"):
        _ = job.spec
