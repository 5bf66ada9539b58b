"""What crosses a validator's port in a whole job, with sparse downloads and with a bucket."""

import dataclasses
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from tdml.protocol.terms import Role
from tdml_node.localnet.network import DAEMON_PRELOAD
from tdml_node.workers.forkserver import ForkServer
from tests.end_to_end.jobs import blobs
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.test_secrecy import listening_ports
from tests.end_to_end.trials import on_chain
from tests.node.compute.downloads import wide_job
from tests.rpc.proxy import Proxy
from tests.storage.seaweed import s3_url, seaweed  # noqa: F401


class CountedNetwork(QuickNetwork):
    """The first validator is reached through `port`."""

    def _settings(self, role, number):
        settings = super()._settings(role, number)
        if (role, number) != (Role.VALIDATOR, 0):
            return settings
        self.port = self._cleanup.enter_context(Proxy(None, record=False))
        return dataclasses.replace(settings, advertise=self.port.endpoint)

    def _start(self):
        super()._start()
        (self.port.port,) = listening_ports(self.of_role("validator")[0])

    def logs(self):
        return "".join((node.home / "log").read_text() for node in self.nodes)


class BucketNetwork(CountedNetwork):
    """Only the first validator has the bucket's credentials."""

    def __init__(self, url, host, **counts):
        super().__init__(**counts)
        self._url, self._host = url, host

    def _forks_for(self, role, number):
        if (role, number) != (Role.VALIDATOR, 0):
            return super()._forks_for(role, number)
        return self._cleanup.enter_context(closing(ForkServer.spawn(*DAEMON_PRELOAD, s3=True)))

    def _settings(self, role, number):
        store = self._url if (role, number) == (Role.VALIDATOR, 0) else None
        trusted = frozenset([self._host])
        return dataclasses.replace(
            super()._settings(role, number), store=store, trusted_buckets=trusted
        )


def size_of(job):
    return sum(each.nbytes for each in job.model.state_dict().values())


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_trainers_download_the_model_once_in_a_sparse_job(stages):
    job = wide_job(pipelines=2, stages=stages, rounds=5, audit_rate=0.5)
    with CountedNetwork(servers=2, trainers=2 * stages) as network:
        state = on_chain(network.client().submit(job), lambda job: not job.running)
        fetched_bytes, logs = network.port.down.size_bytes, network.logs()
    assert state.rounds_done == len(state.history) == 5 and not state.convicted
    assert 1 < fetched_bytes / 2 / size_of(job) < 1.7
    assert "whole parts" not in logs


@pytest.mark.exhaustive
def test_a_whole_job_bypasses_the_port_of_a_validator_with_a_bucket(
    s3_url,  # noqa: F811
    seaweed,  # noqa: F811
    monkeypatch,
    tmp_path,
):
    host = urlsplit(seaweed["AWS_ENDPOINT_URL"]).netloc
    monkeypatch.setenv("TDML_TRUSTED_BUCKETS", host)
    settings = {"pipelines": 2, "rounds": 3, "steps_per_round": 2, "audit_rate": 1}
    settings |= {"compression": None, "train": blobs(4096), "appeal_window": 3600}
    with BucketNetwork(s3_url, host, servers=2, trainers=2, validators=3) as network:
        first, standby, member = (node.address for node in network.of_role("validator"))
        job = wide_job(validator=first, standby=standby, panel=[member], **settings)
        run = network.client().submit(job)
        state = on_chain(run, lambda job: not job.running)
        assert state.rounds_done == len(state.history) == 3 and not state.convicted
        assert run.appeal(2) == "upheld"
        assert (run.fetch(tmp_path / "out") / "model.safetensors").exists()
        moved_bytes = network.port.up.size_bytes + network.port.down.size_bytes
        logs, mirrored = network.logs(), network.of_role("validator")[1].home.rglob("models/*")
        assert sum(path.stat().st_size for path in mirrored if path.is_file()) > 4 * size_of(job)
    assert moved_bytes < size_of(job)
    assert "Blobs go through" not in logs and "X-Amz" not in logs
