"""Each peer has an environment of its own, which borrows this one's PyTorch."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from benchmarks.speed.workload import TOOLS


def install(folder: str, *requirements: str) -> str:
    """Returns the environment's Python."""
    home = TOOLS / folder
    python, installed = str(home / "bin" / "python"), home / " ".join(requirements)
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", str(home)], check=True)
        # It comes last on the path, so the peer keeps the versions that it pins.
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        installed.touch()
    return python
