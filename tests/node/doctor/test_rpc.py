"""Each fault of an RPC node is found, at the URL that has it."""

import socket
import time

import pytest

from tests.chain.anvil import running_anvil
from tests.chain.missing_logs import LossyNode
from tests.chain.proxy import error
from tests.node.doctor.market import Market
from tests.scheduling.postings import ETHER

exhaustive = pytest.mark.exhaustive


@pytest.fixture
def closed_url():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{taken.getsockname()[1]}"


def test_a_dead_url_is_named_without_its_key_and_the_rest_goes_on(doctor, market, closed_url):
    market.register("own")
    found = doctor(url=f"{closed_url}/v2/secret-key,{market.url}")
    found.expect("rpc.reachable", "failed", f"URL 1: Cannot reach the chain at {closed_url}")
    found.expect("rpc.reachable", "ok", "URL 2")
    found.expect("hiring.registered", "ok")
    assert found.named("failed") == {"rpc.reachable"} and "secret-key" not in str(found.all)


@exhaustive
def test_with_no_chain_at_all_the_machine_and_the_folder_are_still_checked(doctor, closed_url):
    for url in (closed_url, "ws://127.0.0.1"):
        found = doctor(url=url)
        found.expect("rpc.reachable", "failed")
        assert {"profile.portable", "disk.free"} <= found.named("ok")
        assert {"funds", "hiring", "clock"} <= found.named("skipped")


@exhaustive
def test_a_url_of_another_chain(doctor, market, real):
    doctor(url=f"{market.url} {real.url}").expect("rpc.chain", "failed", "chain 4242.* 31337")


@exhaustive
def test_a_chain_before_cancun_has_no_contract_either(doctor):
    with running_anvil("--accounts", "1", hardfork="shanghai") as url:
        found = doctor(url=url)
    found.expect("rpc.cancun", "failed")
    found.expect("rpc.contract", "failed", "no TDML jobs contract.*Check the address")


@exhaustive
def test_a_real_chain_has_no_default_contract(doctor, real):
    doctor(url=real.url, TDML_CONTRACT=None).expect("rpc.contract", "failed", "Give --contract")


@exhaustive
def test_a_node_that_syncs_or_is_behind_another(doctor, market, proxy):
    proxy.faults["eth_syncing"] = lambda *_: {"result": {"currentBlock": "0x1"}}
    doctor(url=proxy.url).expect("rpc.lag", "failed", "syncing")
    head = market.connection.request("eth_getBlockByNumber", ["latest", False])
    proxy.faults = {"eth_getBlockByNumber": lambda *_: {"result": head}}
    market.connection.request("anvil_mine", [hex(50), "0x1"])
    found = doctor(url=f"{market.url},{proxy.url}")
    found.expect("rpc.lag", "failed", "URL 2.*50 blocks behind URL 1")


@exhaustive
@pytest.mark.parametrize(("shift", "side"), [(3600, "ahead of"), (-3600, "behind")])
def test_a_wrong_clock(doctor, real, monkeypatch, shift, side):
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + shift)
    found = doctor(url=real.url)
    found.expect("clock", "warning", rf"3,\d\d\d s {side}")
    found.expect("rpc.lag", "warning" if shift > 0 else "ok")


@exhaustive
def test_a_narrow_log_range_and_no_websocket(doctor, market, proxy):
    def narrow(params, forward):
        first, last = (int(params[0][each], 16) for each in ("fromBlock", "toBlock"))
        return forward() if last - first < 10 else error("up to a 10 block range", -32600)

    proxy.faults["eth_getLogs"], proxy.websocket = narrow, "closed"
    found = doctor(url=proxy.url)
    found.expect("rpc.log_range", "warning", "logs of 10 blocks")
    found.expect("rpc.websocket", "note", "polls")
    proxy.faults["eth_getLogs"] = lambda *_: error("the method does not exist", -32601)
    doctor(url=proxy.url).expect("rpc.log_range", "failed", "no logs at all")


@exhaustive
@pytest.mark.parametrize("refuses", [False, True])
def test_a_pruned_node_whether_or_not_it_says_so(doctor, market, refuses):
    market.register("own", stake=ETHER // 2)
    lost, last_pruned = market.post(), market.connection.head().number
    job = market.open_job()
    with LossyNode(market.url) as node:
        node.prune(last_pruned, refuses=refuses)
        beside, alone = doctor(url=f"{market.url},{node.url}"), doctor(url=node.url)
    beside.expect("rpc.pruning", "ok", "URL 1")
    beside.expect("rpc.pruning", "warning", "URL 2.*pruned")
    assert "rpc.log_range" not in beside.named("failed") | beside.named("warning")
    alone.expect("rpc.pruning", "warning", "pruned")
    alone.expect("hiring.jobs", "warning", f"unsettled jobs {lost},")
    alone.expect("hiring.job", "warning", "free stake", job)


@exhaustive
def test_version_1_cannot_be_read_behind_a_pruned_node(doctor, market):
    with Market(market.url, version=1) as old, LossyNode(market.url) as node:
        old.post()
        node.prune(market.connection.head().number)
        found = doctor(url=node.url, TDML_CONTRACT=old.contract)
    found.expect("rpc.history", "failed", "pruned")
    assert "hiring" in found.named("skipped")
