import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from benchmarks.byzantine.arena import wallet_of
from tdml.protocol.metadata import Disks
from tdml.protocol.state import JobStatus, PipelineState
from tdml.protocol.terms import Role
from tdml.scheduling.asks import NO_WORK
from tdml.storage.folder import FolderStore
from tdml_node.runtime import disk
from tdml_node.runtime.node import Node
from tests.scheduling.postings import job_for
from tests.scheduling.test_admission import NOTICE

MIB = 2**20
OWN = wallet_of("validator").address


def notice_needing(mib):
    return replace(
        NOTICE, work=replace(NO_WORK, disks=Disks(validator=mib * MIB, bucket=mib * MIB // 2))
    )


def job_needing(mib, number=1, **changes):
    return job_for(notice_needing(mib), [PipelineState(0)], [], id=number, **changes)


@pytest.fixture
def node(tmp_path):
    """A validator with `--disk 10MiB`, whose store has not been written to yet."""
    store = FolderStore(tmp_path / "blobs")
    node = SimpleNamespace(
        address=OWN,
        store=store,
        room_given={},
        settings=SimpleNamespace(role=Role.VALIDATOR, memory_bytes=MIB, disk_bytes=10 * MIB),
        watch=SimpleNamespace(ledger=SimpleNamespace(jobs={})),
    )
    node.host = SimpleNamespace(store=store, used_bytes=store.used_bytes, nodes=[node])
    node.host.disk_lock = threading.Lock()
    node.stored_bytes = lambda job: Node.stored_bytes(node, job)
    return node


def why_no_room(node, mib):
    return disk.why_no_room(node, job_needing(mib), notice_needing(mib))


def test_what_is_stored_counts_against_the_limit_but_a_jobs_own_upload_only_once(node):
    assert why_no_room(node, 9) is None
    node.store.write("jobs/1/upload", bytes(4 * MIB))
    assert why_no_room(node, 9) is None
    node.store.write("jobs/7/settled", bytes(2 * MIB))
    assert why_no_room(node, 9) == "the job needs 5.0 MiB more, and --disk leaves 4.0 MiB free"


def test_room_is_kept_for_the_rounds_that_running_jobs_have_left(node):
    jobs = node.watch.ledger.jobs
    jobs[2] = job_needing(6, 2, status=JobStatus.POSTED)
    assert why_no_room(node, 5) is None
    jobs[2] = job_needing(6, 2, bonded=frozenset({OWN}))
    node.store.write("jobs/2/so-far", bytes(MIB))
    assert why_no_room(node, 5).endswith("of which its running jobs will take 5.0 MiB")
    assert why_no_room(node, 3) is None
    jobs[2] = replace(jobs[2], status=JobStatus.SETTLED)
    assert why_no_room(node, 5) is None


def test_two_jobs_that_are_considered_at_once_cannot_both_count_on_the_same_room(node):
    node.watch.ledger.jobs[2] = first = job_needing(6, 2, status=JobStatus.POSTED)
    assert disk.why_no_room(node, first, notice_needing(6)) is None
    assert "will take 6.0 MiB" in why_no_room(node, 5)


def test_a_limit_beyond_the_real_disk_promises_nothing(node):
    node.settings.disk_bytes = 2**60
    assert "its disk has" in why_no_room(node, 2**35)


def test_a_bucket_needs_no_room_for_second_copies(node):
    assert why_no_room(node, 15)
    node.host.store = object()
    assert why_no_room(node, 15) is None


def test_a_bucket_is_listed_again_only_once_its_room_may_be_short(node):
    listings = []
    node.host.store, node.host.used_bytes = object(), lambda: listings.append(1) or 3 * MIB
    assert [why_no_room(node, 4) for _ in range(3)] == [None] * 3 and len(listings) == 1
    assert "--disk leaves 7.0 MiB" in why_no_room(node, 16) and len(listings) == 2
