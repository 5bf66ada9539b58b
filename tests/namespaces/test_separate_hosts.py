import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.storage.seaweed import find_weed

ROOT = Path(__file__).parents[2]
TOOLS = ("unshare", "ip", "nft", "ping", "vde_switch", "wirefilter")


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_job_crosses_firewalls_delay_and_a_partition_with_its_blobs_in_s3(tmp_path):
    if os.geteuid() or not all(map(shutil.which, TOOLS)) or not find_weed():
        pytest.skip(f"It needs root, SeaweedFS, and {', '.join(TOOLS)}.")
    # In namespaces of its own, so that it touches no real interface and leaves no process.
    private = ["unshare", "--net", "--mount-proc", "--pid", "--fork", "--kill-child"]
    command = [*private, sys.executable, "-m", "tests.namespaces.scenario", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
