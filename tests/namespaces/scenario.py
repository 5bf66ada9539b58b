"""One job with each node on a host of its own. This process is the hub: chain, S3 and client."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tdml.storage.locations import open_store
from tdml_client import Client
from tests.chain.fixtures import eventually
from tests.end_to_end.jobs import small_job
from tests.end_to_end.networks import assert_books_balance
from tests.node.commands import Command
from tests.storage.seaweed import BUCKET, run_seaweed

HUB, DELAY_MS, PARTITION_SECONDS = "10.77.0.1", 50, 20
HOSTS = {"validator": "10.77.0.2", "server": "10.77.0.3", "first": "10.77.0.4", "last": "10.77.0.5"}
NO_INBOUND = """table inet wall { chain in { type filter hook input priority 0;
    tcp flags & (syn | ack) == syn drop; icmp type echo-request drop; }; }"""
CUT_OFF = """table inet cut { chain in { type filter hook input priority 0; policy drop; };
    chain out { type filter hook output priority 0; policy drop; }; }"""


def sh(script):
    return subprocess.run(
        ["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def add_host(name, address, folder):
    """Its link reaches the hub's bridge through a filter that delays both directions."""
    sh(f"""
        ip netns add {name}
        ip link add v-{name} type veth peer name eth0 netns {name}
        ip link add b-{name} up type bridge
        ip tuntap add near-{name} mode tap; ip tuntap add far-{name} mode tap
        ip link set v-{name} master b-{name} up; ip link set near-{name} master b-{name} up
        ip link set far-{name} master hub up
        ip -n {name} addr add {address}/24 dev eth0
        ip -n {name} link set eth0 up; ip -n {name} link set lo up
        vde_switch --daemon --hub --tap near-{name} --sock {folder}/{name}.vde </dev/null >/dev/null
    """)
    wire = ["wirefilter", "-v", f"{folder}/{name}.vde:tap://far-{name}", "-d", str(DELAY_MS)]
    return subprocess.Popen(wire, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def firewall(host, rules):
    subprocess.run(
        ["ip", "netns", "exec", host, "nft", "-f", "-"], input=rules + "\n", text=True, check=True
    )


def main(folder):
    sh(f"""
        mkdir -p /run/netns; mount -t tmpfs none /run/netns
        ip link set lo up; ip link add hub up type bridge; ip addr add {HUB}/24 dev hub
    """)
    wires = [add_host(name, address, folder) for name, address in HOSTS.items()]
    for trainer in ("first", "last"):
        firewall(trainer, NO_INBOUND)
        pings = sh(f"ip netns exec {trainer} ping -c 3 -w 30 {HUB}")
        assert float(re.search(r"= ([\d.]+)/", pings)[1]) >= 2 * DELAY_MS
        assert subprocess.run(["ping", "-q", "-c", "1", "-W", "2", HOSTS[trainer]]).returncode
    (folder / "s3").mkdir()
    with run_seaweed(folder / "s3", HUB) as credentials:
        os.environ.update(credentials)
        run_job(folder)
    assert all(wire.poll() is None for wire in wires)


def run_job(folder):
    url = Command(folder / "chain", "chain", "--host", HUB).says(r"http://[\d.]+:\d+")
    contract = Command(folder / "owner", "deploy", "--rpc-url", url, "--json").answer()["contract"]

    def start(host, *arguments):
        inside = ["ip", "netns", "exec", host]
        variables = {"TDML_RPC_URL": url, "TDML_THREADS": "1", "TDML_DEVICE": "cpu"}
        store = ["--store", f"s3://{BUCKET}/{host}"]
        return Command(folder / host, *arguments, *store, launcher=inside, **variables)

    nodes = [
        start(role, role, "--advertise", f"{HOSTS[role]}:7000") for role in ("validator", "server")
    ]
    nodes += [start(host, "trainer") for host in ("first", "last")]
    addresses = [node.address() for node in nodes]
    with Client(url, contract) as client:
        run = client.submit(small_job(pipelines=1, stages=2, steps_per_round=2, round_timeout=300))
        next(run.follow())
        firewall("last", CUT_OFF)
        try:
            run.wait(PARTITION_SECONDS)
        except TimeoutError:
            sh("ip netns exec last nft delete table inet cut")
        else:
            raise AssertionError("The job finished without one of its stages.")
        result = run.wait(400)
    assert (result.status, result.slashed) == ("completed", {})
    assert sorted(result.payouts) == sorted(addresses)
    assert [each.attempt for each in result.rounds] == [1, 1]
    assert_books_balance(result)
    eventually(lambda: open_store(f"s3://{BUCKET}/validator").used_bytes())
    assert not list(folder.glob("**/blobs"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
