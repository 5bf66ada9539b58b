"""What a user on Windows does, as a script that needs no pytest. It runs in an empty folder.

python -m tests.windows.client_path RPC_URL STEP...
"""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import torch
import urllib3
from click.testing import CliRunner
from safetensors.torch import load_file

import tdml_client
from tdml.core import StorageError, TdmlError
from tdml.core.files import write_output
from tdml.core.retry import retry
from tdml.core.temporary import TemporaryFolder
from tdml.crypto.encryption import new_key
from tdml.storage.folder import FolderStore
from tdml.storage.vault import Vault
from tdml_client import Client, LocalNetwork, verify
from tdml_client.cli import main
from tdml_node.cli import main as node_main
from tests.end_to_end.jobs import blobs, small_job, small_model

NAME = "数字 été"
JOB = f"""from tests.end_to_end.jobs import small_job
job = small_job(name={NAME!r}, rounds=1, pipelines=1)
"""
WAY_OUT = "Use WSL 2, Docker or a Linux machine"


def tdml(*arguments, command=main, exit_code=0):
    done = CliRunner("cp1252").invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == exit_code, done.output
    return done


def answer(*arguments, **settings):
    return json.loads(tdml(*arguments, "--json", **settings).stdout)


@contextmanager
def refused(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"Nothing said {words!r}.")


def imports(_):
    left_out = ("tdml_client.integrations", "tdml_client.demo", "tdml_client.cli.__main__")
    for module in pkgutil.walk_packages(tdml_client.__path__, "tdml_client."):
        if not module.name.startswith(left_out):
            import_module(module.name)


def files(_):
    write_output(path := Path("held"), b"old")
    with path.open("rb"), refused(StorageError, "Close the program that uses it"):
        write_output(path, b"new")
    assert path.read_bytes() == b"old"


def damage(_):
    with TemporaryFolder("blobs") as folder:
        vault = Vault(FolderStore(folder), new_key())
        digest = vault.put(bytes(3 * 2**20))
        with (folder / vault.stored_name(digest)).open("r+b") as file:
            file.seek(1000)
            file.write(bytes(16))
        with refused(TdmlError, "was damaged, and has been deleted"):
            vault.get(digest)
    assert not folder.exists()


def refusals(_):
    with refused(TdmlError, WAY_OUT):
        LocalNetwork()
    Path("empty.py").touch()
    for arguments in (["demo"], ["run", "empty.py"]):
        assert WAY_OUT in tdml(*arguments, exit_code=1).stderr
    for role in ("up", "chain", "api", "trainer", "server", "validator"):
        assert WAY_OUT in tdml(role, command=node_main, exit_code=1).stderr
    assert "SIGUSR" not in tdml("serve", "--help").stdout


def commands(url):
    Path("job.py").write_text(JOB, "utf-8", newline="\r\n")
    result = answer("submit", "job.py", "--follow")
    assert result["status"] == "completed"
    assert "\\u6570\\u5b57 été" in tdml("status", result["job"]).stdout
    tdml("fetch", result["job"], "--evidence", "--output", NAME)
    found = answer("verify", NAME, "--replay")
    assert (found["ok"], found["aggregates"]) == (True, 1)
    assert sorted(path.name for path in Path(NAME).iterdir()) == [
        *("evidence", "model.safetensors", "receipt.json")
    ]


def keystore(url):
    Path("password").write_text("p\u00e4ss\n", "utf-16")
    secret = "--password-file", "password"
    made = answer("account", "new", "--home", "account", *secret, command=node_main)
    with Client(url, account=Path("account/keystore.json"), password="pa\u0308ss") as client:
        assert client.address == made["address"]


def sdk(url):
    """Portable arithmetic replays to the bit on another system than the trainers'."""
    job = small_job(arithmetic="portable", stages=2)
    with Client(url) as client:
        assert client.quote(job)
        run = client.submit(job)
        result = run.wait(300)
        for _ in range(2):
            folder = run.fetch("portable", evidence=True)
    assert result.status == "completed"
    saved = load_file(folder / "model.safetensors")
    torch.testing.assert_close(saved, result.state_dict, rtol=0, atol=0)
    assert verify(folder, url).ok
    found = verify(folder, url, replay=True)
    assert found.ok and found.rerun == found.segments > 0, found


def serve(url):
    model, rows = small_model().eval(), blobs(4)[0]
    with Client(url) as client, client.serve(model, example=rows, name="small") as service:
        torch.testing.assert_close(service.predict(rows), model(rows))
        ready = urllib3.request("GET", f"{service.url}/v2/models/small/ready")
        assert ready.status == 200


def killed(_):
    """Windows ends a process without running any of its code."""
    script = (
        "from tdml.core.temporary import *; f = TemporaryFolder('test'); print(f.path); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", script], **pipes, text=True) as owner:
        folder = Path(owner.stdout.readline().strip())
        assert folder.is_dir()
        owner.kill()
    retry(lambda: check_gone(folder), on=AssertionError, seconds=60)


def abandoned(_):
    (left := Path("temporary/tdml-test-0123456789ab")).mkdir()
    left.with_suffix(".lock").touch()
    with TemporaryFolder("first") as first, TemporaryFolder("second"):
        assert first.is_dir() and not left.exists()


def check_gone(path):
    assert not path.exists()


if __name__ == "__main__":
    _, os.environ["TDML_RPC_URL"], *steps = sys.argv
    Path("temporary").mkdir()
    tempfile.tempdir = str(Path("temporary").absolute())
    os.environ["TDML_CACHE_DIR"] = "cache"  # which a dev chain would do without
    for step in steps:
        globals()[step](os.environ["TDML_RPC_URL"])
        print("passed:", step, flush=True)
