"""A validator's executor on a real Ray cluster, whose nodes differ, fail and come back."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

import tdml
from tdml.core import AbandonedError, FormatError, TdmlError, digest_of
from tdml.crypto.encryption import new_key
from tdml.proof.executor import OutOfMemoryError, WorkerDiedError
from tdml.proof.profile import detect_profile
from tdml.storage.folder import FolderStore
from tdml.storage.locations import open_store
from tdml.storage.vault import Vault
from tdml_node.workers.pool import MAX_CRASHES
from tdml_node.workers.ray.connection import RayConnection
from tdml_node.workers.ray.executor import RayExecutor
from tests.end_to_end.machines import SSE
from tests.node.workers import work as local_work
from tests.node.workers.ray import work
from tests.node.workers.ray.clusters import SOURCES, RayCluster, wait_until
from tests.node.workers.ray.settings import PASSWORD, settings
from tests.storage.seaweed import s3_url, seaweed  # noqa: F401

pytestmark = pytest.mark.exhaustive

MOUNT = Path("/proc/self/cwd/mount")
"""One path, behind which each node can have a folder of its own."""


@contextmanager
def running_cluster():
    with RayCluster() as cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.credentials.items():
            patch.setenv(name, value)
        patch.setenv("TDML_PASSWORD", PASSWORD)
        patch.chdir(cluster.folder("validator"))
        Path("mount").mkdir()
        yield cluster


def mount(cluster, name):
    (cluster.folder(name) / "mount").symlink_to(cluster.folder("validator") / "mount")


def connected(cluster, store=None):
    return closing(RayExecutor(cluster.address, settings(), store or FolderStore(MOUNT)))


def nodes_of(executor):
    return {pool.executor.run(work.node) for pool in executor.cluster.pools}


class TestOneNode:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls):
        with running_cluster() as cluster:
            cluster.add("only", cards=1)
            mount(cluster, "only")
            yield cluster

    @pytest.fixture(scope="class")
    @classmethod
    def executor(cls, cluster):
        with connected(cluster) as executor:
            yield executor

    def test_its_workers_are_pinned_and_capped_as_local_ones_are(self, executor):
        assert executor.profiles == (detect_profile("cpu", 1),)
        assert executor.run(work.threads, profile=replace(executor.profile, threads=3)) == 3
        with pytest.raises(OutOfMemoryError, match="memory cap of 512"):
            executor.run(local_work.hoard)

    def test_the_works_own_errors_and_crashes_are_not_held_against_the_node(
        self, executor, tmp_path
    ):
        pools = executor.cluster.pools
        with pytest.raises(FormatError, match="Its own"):
            executor.run(local_work.throw, FormatError, "Its own.")
        assert executor.run(local_work.crash, tmp_path / "once", 1) == "done"
        with pytest.raises(WorkerDiedError):
            executor.run(local_work.crash, tmp_path / "always", MAX_CRASHES)
        assert executor.cluster.pools == pools

    def test_nothing_is_unpickled_here_and_no_secret_goes_there(self, executor, cluster, tmp_path):
        with pytest.raises(WorkerDiedError, match="malformed reply"):
            executor.run(local_work.send_bytes, local_work.pickled_trap(tmp_path / "sprung"))
        assert not (tmp_path / "sprung").exists() and "ray" not in sys.modules
        held = executor.run(work.environment_digests)
        assert digest_of(b"only") in held
        for secret in (PASSWORD, cluster.credentials["RAY_AUTH_TOKEN"]):
            assert digest_of(secret.encode()) not in held

    def test_work_that_is_no_longer_wanted_is_killed(self, executor, tmp_path):
        mark = tmp_path / "mark"
        own = executor.for_job(portable=False, wanted=lambda: not mark.exists())
        with pytest.raises(AbandonedError):
            own.run(work.hang_once, mark)
        wait_until(lambda: not psutil.pid_exists(int(mark.read_text().split()[1])))
        assert executor.run(work.node) == "only"

    def test_a_trainers_ranks_are_started_on_the_node(self, executor):
        two = replace(executor.profile, ranks=2, parallelism="data")
        assert executor.run(work.ranks, profile=two) == 2

    def test_a_lease_with_a_card_gets_it_from_ray(self, cluster):
        with closing(RayConnection(cluster.address)) as connection:
            (node,) = (each for each in connection.nodes() if each.cards)
            forks = connection.lease(node, cpus=0, cards=1, memory_bytes=0, children=1, s3=False)
            assert forks.start(f"{work.__name__}:tell_cards").connection.recv_bytes() == b"0"

    def test_a_wrong_token_stops_the_start(self, cluster, monkeypatch):
        monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 32)
        with pytest.raises(TdmlError, match=r"Cannot connect to Ray.*(?i:authenticat)"):
            connected(cluster)

    def test_another_version_of_ray_stops_the_start(self, cluster, tmp_path, monkeypatch):
        (tmp_path / "sitecustomize.py").write_text("import ray\nray.__version__ = '2.0.0'\n")
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{SOURCES}")
        with pytest.raises(TdmlError, match=r"Cannot connect to Ray.*mismatch.*2\.0\.0"):
            connected(cluster)


def test_a_mixed_cluster_gives_each_node_only_the_work_that_it_can_repeat(tmp_path, caplog):
    other = shutil.copytree(tdml.__path__[0], tmp_path / "tdml") / "__init__.py"
    other.write_text(other.read_text() + "\n# A later release.\n")
    nodes = {
        "usual": {},
        "older": SSE,
        "lookalike": {"MKL_CBWR": "COMPATIBLE"},
        "later": {"PYTHONPATH": f"{tmp_path}:{SOURCES}"},
    }
    with running_cluster() as cluster:
        for name, environment in nodes.items():
            cluster.add(name, environment)
            mount(cluster, name)
        with connected(cluster) as executor:
            usual, older = executor.profiles
            assert usual == detect_profile("cpu", 1) and older.instructions != usual.instructions
            assert executor.unlike(older) is None and executor.unlike(replace(usual, build="1"))
            assert "another release of TDML" in caplog.text

            def takers(portable, profile=None):
                own = executor.for_job(portable=portable, wanted=lambda: True)
                with ThreadPoolExecutor(4) as threads:
                    return set(
                        threads.map(lambda _: own.run(work.node, profile=profile), range(40))
                    )

            assert takers(False) == takers(False, usual) == {"usual"}
            assert takers(False, older) == {"older"}
            assert takers(True, usual) == {"usual", "older", "lookalike"}


def test_work_outlives_a_lost_mount_a_lost_node_and_a_lost_head(tmp_path):
    with running_cluster() as cluster, ThreadPoolExecutor() as threads:
        cluster.add("first")
        with pytest.raises(TdmlError, match=r"does not share the validator's folder.*--store"):
            connected(cluster)
        mount(cluster, "first")
        with connected(cluster) as executor:
            mount(cluster, "second")
            cluster.add("second")
            wait_until(lambda: executor.workers == 2)

            call = threads.submit(executor.run, work.hang_once, mark := tmp_path / "node")
            wait_until(mark.exists)
            cluster.kill(lost := mark.read_text().split()[0])
            left = call.result()
            assert {lost, left} == {"first", "second"}

            mount(cluster, "third")
            cluster.add("third")
            wait_until(lambda: nodes_of(executor) == {left, "third"})
            vault = Vault(FolderStore(MOUNT), new_key())
            (cluster.folder(left) / "mount").unlink()
            assert executor.run(work.reverse, vault, vault.put(b"ab")) == (
                "third",
                digest_of(b"ba"),
            )
            assert nodes_of(executor) == {"third"}

            call = threads.submit(executor.run, work.hang_once, mark := tmp_path / "head")
            wait_until(mark.exists)
            cluster.kill_all()
            cluster.start_head()
            mount(cluster, "fourth")
            cluster.add("fourth")
            assert call.result() == "fourth"


def test_workers_reach_a_bucket_with_their_own_nodes_credentials(s3_url, seaweed, caplog):  # noqa: F811
    with running_cluster() as cluster:
        cluster.add("with", seaweed)
        cluster.add("without")
        vault = Vault(store := open_store(s3_url), new_key())
        with connected(cluster, store) as executor:
            node, digest = executor.run(work.reverse, vault, vault.put(b"ab" * 2**20))
            assert (node, vault.get(digest)) == ("with", b"ba" * 2**20)
            assert nodes_of(executor) == {"with"} and "AWS_ variables" in caplog.text
