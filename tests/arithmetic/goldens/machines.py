"""Other machines that this one can stand in for, each as a process of its own."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[3]
_PACKAGES = os.pathsep.join(str(ROOT / each) for each in (".", "node", "client"))


@dataclass(frozen=True)
class Machine:
    environment: dict[str, str]
    python: Path = Path(sys.executable)
    make_target: str | None = None
    """It sets the machine up in a folder of that name in `.tools`."""

    @property
    def installed(self):
        return not self.make_target or (ROOT / ".tools" / self.make_target).exists()


def _x86(aten, onednn, mkl_path, mkl):
    """Compiled backends are left out, since they would have to be compiled once more."""
    return Machine(
        {
            "ATEN_CPU_CAPABILITY": aten,
            "ONEDNN_MAX_CPU_ISA": onednn,
            "MKL_CBWR": mkl_path,
            "MKL_ENABLE_INSTRUCTIONS": mkl,
            "TDML_BACKENDS": "int8",
        }
    )


THIS = Machine({})
DEFINITION = Machine({"TDML_BACKENDS": ""})
SSE = _x86("default", "SSE41", "COMPATIBLE", "SSE4_2")
AVX2 = _x86("avx2", "AVX2", "AVX2", "AVX2")
AARCH64 = Machine({}, ROOT / ".tools/aarch64/python", "aarch64")
SECOND_TORCH = Machine(
    {"PYTHONPATH": f"{ROOT / '.tools/second-torch'}{os.pathsep}{_PACKAGES}"},
    make_target="second-torch",
)


def run(machine, *arguments):
    """What `python -m tests.arithmetic.goldens` prints there. It must succeed."""
    command = [machine.python, "-m", __package__, *arguments]
    environment = os.environ | {"PYTHONPATH": _PACKAGES} | machine.environment
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
