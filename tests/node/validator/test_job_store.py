from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from benchmarks.byzantine.arena import wallet_of
from tdml.core import FormatError, digest_of
from tdml.crypto.keys import Identity
from tdml.protocol.state import PipelineState
from tdml.rpc.errors import NotYetError, RefusedError
from tdml.services.job_vaults import SPEC, JobVaults
from tdml.services.messages import JobOffer
from tdml.storage.folder import FolderStore
from tdml_node.validator import job_store
from tests.scheduling.postings import job_for, terms_for

VALIDATOR, CLIENT = Identity(wallet_of("validator")), wallet_of("client").address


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


def test_a_slow_deletion_holds_up_no_other_job(store, monkeypatch):
    held, began, release = job_store.JobStore(store, VALIDATOR, 2_000_000), Event(), Event()
    jobs = []
    for number in (1, 2):
        held.receive(CLIENT, made := offer(store, b"job %d" % number, 1000))
        jobs.append(
            job_for(None, [PipelineState(0)], [], id=number, terms=terms_for(spec=made.spec))
        )
        held.adopt(jobs[-1], {})
    delete = FolderStore.delete_prefix

    def slowly(self, prefix):
        began.set()
        release.wait()
        delete(self, prefix)

    monkeypatch.setattr(FolderStore, "delete_prefix", slowly)
    with ThreadPoolExecutor() as pool:
        try:
            deleting = pool.submit(held.discard, jobs[0])
            assert began.wait(60)
            held.release(jobs[1])
            assert pool.submit(held.job, jobs[1]).result(60).offer.spec == jobs[1].terms.spec
            pool.submit(held.receive, CLIENT, offer(store, b"third", 1000)).result(60)
            with pytest.raises(NotYetError, match="being deleted"):
                held.receive(CLIENT, offer(store, b"job 1", 1000))
        finally:
            release.set()
        deleting.result(60)
    with pytest.raises(RefusedError, match="does not hold job 1"):
        held.job(jobs[0])


def test_the_end_of_a_second_job_with_the_same_spec_leaves_the_first_alone(store):
    held = job_store.JobStore(store, VALIDATOR, 2_000_000)
    held.receive(CLIENT, made := offer(store, b"job", 1000))
    first, second = (
        job_for(None, [PipelineState(0)], [], id=number, terms=terms_for(spec=made.spec))
        for number in (1, 2)
    )
    held.adopt(first, {1: first})
    in_use = held.job(first)
    with pytest.raises(RefusedError, match="belong to job 1"):
        held.adopt(second, {1: first, 2: second})
    held.release(second)
    held.discard(second)
    assert held.job(first) is in_use  # or its coordinator would miss every later enrolment
    another = job_for(None, [PipelineState(0)], [], id=1)
    held.adopt(second, {1: another, 2: second})  # a reorg has made the first job the second
    held.discard(first)
    assert held.job(second) is in_use
