"""Local networks whose nodes differ as strangers' machines do."""

import contextlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from tdml_node.localnet.network import DAEMON_PRELOAD
from tdml_node.workers.forkserver import ForkServer
from tests.end_to_end.networks import QuickNetwork

AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_CBWR": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
SSE = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
}
_ROOT = Path(__file__).parents[2]
SECOND_TORCH = _ROOT / ".tools" / "second-torch"


@dataclass(frozen=True, eq=False)
class Machine:
    environment: dict = field(default_factory=dict)
    threads: int = 1
    second_torch: bool = False
    preload: tuple = ()
    """Called before any node starts on it."""

    @property
    def variables(self):
        folders = [SECOND_TORCH] * self.second_torch + [_ROOT, _ROOT / "node", _ROOT / "client"]
        return {"PYTHONPATH": os.pathsep.join(map(str, folders))} | self.environment


class MixedNetwork(QuickNetwork):
    """Each role is a list with a `Machine` for each node, or None for this one."""

    def __init__(self, *, validators, servers, trainers, adversaries=()):
        super().__init__(len(servers), len(trainers), len(validators), adversaries)
        self._machines = {"validator": validators, "server": servers, "trainer": trainers}
        others = {each for role in self._machines.values() for each in role if each}
        self._servers = {each: self._spawn(each) for each in others}

    def _spawn(self, machine):
        forks = ForkServer.spawn(*machine.preload, *DAEMON_PRELOAD, environment=machine.variables)
        return self._cleanup.enter_context(contextlib.closing(forks))

    def _forks_for(self, role, number):
        return self._servers.get(self._machines[role][number]) or super()._forks_for(role, number)

    def _settings(self, role, number):
        machine = self._machines[role][number] or Machine()
        return replace(super()._settings(role, number), threads=machine.threads)


def flush_denormals():
    """As a library that was built with fast math does, when it is imported."""
    import torch

    assert torch.set_flush_denormal(True)
