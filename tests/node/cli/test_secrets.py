"""A real daemon's workers never hold its secrets, and it never loads the adversaries."""

import contextlib
import re
import sys
from pathlib import Path

import psutil
import pytest

from tdml.crypto.keys import load_keystore
from tests.chain.fixtures import eventually
from tests.chain.proxy import Proxy
from tests.node.commands import PATIENCE_SECONDS, Command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")

PASSWORD, FILE, API_KEY = "walrus-4b1d-ketchup", "heron-77c2-file", "otter-93ae-api-key"
SECRETS = {"password": PASSWORD.encode(), "file": FILE.encode(), "rpc": API_KEY.encode()}


def held_by(process, secrets):
    """The names of those that are in its writable memory, which includes its first environment."""
    proc, found = Path(f"/proc/{process.pid}"), set()
    regions = re.findall(r"^(\w+)-(\w+) rw", (proc / "maps").read_text(), re.MULTILINE)
    places = [(proc / "environ").read_bytes(), (proc / "cmdline").read_bytes()]
    with (proc / "mem").open("rb", buffering=0) as memory:
        for start, end in regions:
            with contextlib.suppress(OSError):
                memory.seek(int(start, 16))
                places.append(memory.read(int(end, 16) - int(start, 16)))
            found |= {name for name, text in secrets.items() if any(text in x for x in places)}
            places.clear()
    return found


@pytest.mark.parametrize("source", ["variable", "file"])
def test_no_worker_holds_the_password_the_key_or_the_rpc_url(chain_url, tmp_path, source):
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / FILE).write_text(PASSWORD)
    flags = ["--home", "node", *["--password-file", f"private/{FILE}"] * (source == "file")]
    variables = {"TDML_PASSWORD": PASSWORD} if source == "variable" else {}
    variables |= {"PYTHONPROFILEIMPORTTIME": "1", "TORCH_PLANTED": "planted-61f0"}
    with (
        Proxy(chain_url) as proxy,
        Command(
            tmp_path, "validator", *flags, TDML_RPC_URL=f"{proxy.url}/{API_KEY}", **variables
        ) as node,
    ):
        node.address()
        key = load_keystore(tmp_path / "node/keystore.json", PASSWORD).secret
        secrets = SECRETS | {"key": key, "planted": b"planted-61f0"}
        daemon = psutil.Process(node.process.pid)
        assert held_by(daemon, secrets) == secrets.keys() - ({"file"} - {source})
        fork_server, worker = daemon.children(recursive=True)
        assert held_by(fork_server, secrets) == held_by(worker, secrets) == {"planted"}
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", node.log, re.MULTILINE))
    assert "tdml_node.validator.daemon" in imported
    assert not any(name.startswith("tdml_node.adversaries") for name in imported)


def test_a_rank_above_0_keeps_the_password_from_its_workers(chain_url, tmp_path):
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    store.set("tdml/0/1/called", "")
    torchrun = {"TORCHELASTIC_RUN_ID": "planted-61f0", "WORLD_SIZE": "2", "RANK": "1"}
    torchrun |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    with Command(
        tmp_path, "trainer", "--rpc-url", chain_url, TDML_PASSWORD=PASSWORD, **torchrun
    ) as node:
        eventually(lambda: store.check(["tdml/0/1/here/1"]), PATIENCE_SECONDS)
        secrets = {"password": PASSWORD.encode(), "planted": b"planted-61f0"}
        rank = psutil.Process(node.process.pid)
        assert held_by(rank, secrets) == secrets.keys()
        fork_server, worker = rank.children(recursive=True)
        assert held_by(fork_server, secrets) == held_by(worker, secrets) == {"planted"}
