"""A rig whose first validator keeps its blobs in a real S3 server, and computes on Ray."""

import re
from contextlib import closing, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

import psutil
import pytest

from tdml.protocol.terms import Role
from tdml.storage.s3 import S3Store
from tdml_node.localnet.network import DAEMON_PRELOAD
from tdml_node.workers.forkserver import ForkServer
from tests.end_to_end.rig import Rig
from tests.node.workers.ray.clusters import RayCluster
from tests.rpc.proxy import Proxy
from tests.storage.seaweed import BUCKET, forget_aws_variables, run_seaweed

_STORE = f"s3://{BUCKET}/blobs"
_FIRST_VALIDATOR = Role.VALIDATOR, 0


class ScaledRig(Rig):
    """Only that validator and Ray's node have the credentials. Others follow presigned URLs."""

    def _meanwhile(self):
        enter = self._cleanup.enter_context
        (folder := self.home / "seaweed").mkdir()
        direct = enter(run_seaweed(folder))
        self._bucket_port = urlsplit(direct["AWS_ENDPOINT_URL"]).port
        self._bucket_wire = enter(Proxy(self._bucket_port))
        self._aws = direct | {"AWS_ENDPOINT_URL": f"http://{self._bucket_wire.endpoint}"}
        self._ray = enter(RayCluster())
        environment = self._aws | self._ray.credentials
        forks = ForkServer.spawn(*DAEMON_PRELOAD, environment=environment)
        self._validator_forks = enter(closing(forks))
        self._ray_node_lost = True
        self._mend_ray()
        forget_aws_variables(patch := enter(pytest.MonkeyPatch.context()))
        for name, value in (direct | {"TDML_TRUSTED_BUCKETS": self._bucket_wire.endpoint}).items():
            patch.setenv(name, value)
        super()._meanwhile()

    def _forks_for(self, role, number):
        if (role, number) == _FIRST_VALIDATOR:
            return self._validator_forks
        return super()._forks_for(role, number)

    def _settings(self, role, number):
        trusted = frozenset([self._bucket_wire.endpoint])
        settings = replace(super()._settings(role, number), trusted_buckets=trusted)
        if (role, number) != _FIRST_VALIDATOR:
            return settings
        return replace(settings, store=_STORE, executor=self._ray.address, memory_bytes=2**31)

    # Looking

    def stored(self, node, pattern):
        if node is not self.validator:
            return super().stored(node, pattern)
        return {name for name in S3Store(_STORE).names() if fnmatchcase(name, pattern)}

    def presigned_requests(self):
        """Such as `GET /bucket/key`, without their signatures."""
        found = re.findall(rb"([A-Z]{3} /\S+)\?\S*X-Amz-Signature", self._bucket_wire.up.recorded)
        return [each.decode() for each in found]

    # Harming

    def pause_workers(self, node):
        if node is not self.validator:
            super().pause_workers(node)
            return
        for process in self._ray.processes("node"):
            with suppress(psutil.NoSuchProcess):
                if ForkServer.__module__ in process.cmdline():
                    self.pause([process])

    def kill_ray_node(self):
        self._ray.kill("node")
        self._ray_node_lost = True

    def cut_bucket(self):
        self._bucket_wire.port = self._nowhere.getsockname()[1]
        self._bucket_wire.cut()

    # Healing

    def mend(self):
        self._bucket_wire.port = self._bucket_port
        self._mend_ray()
        super().mend()

    def _mend_ray(self):
        if self._ray_node_lost:
            self._ray.add("node", self._aws, cpus=2)
            self._ray_node_lost = False
