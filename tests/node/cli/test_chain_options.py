"""Several RPC URLs and the ceiling on fees, as flags and as variables."""

import pytest

from tests.chain.proxy import Proxy, error
from tests.node.commands import Command


@pytest.mark.parametrize("form", ["repeated", "commas", "variable"])
def test_a_command_goes_on_to_the_second_url(tdml_node, chain_url, form):
    with Proxy() as down:
        down.faults["*"] = lambda *_: 503
        first = f"{down.url}/v2/SECRET-KEY"
        flags = {
            "repeated": ["--rpc-url", first, "--rpc-url", chain_url],
            "commas": ["--rpc-url", f"{first},{chain_url}"],
        }.get(form, [])
        variables = {"TDML_RPC_URL": f"{first}, {chain_url},"}
        result = tdml_node("deploy", *flags, **variables if form == "variable" else {})
    assert result.exit_code == 0 and "SECRET" not in result.output
    assert down.methods


@pytest.mark.parametrize(
    ("given", "cause"),
    [("50", "Write '50 gwei'"), ("0 gwei", "above 0"), ("1 ether", "unit of gas")],
)
def test_a_ceiling_that_cannot_be_meant_is_refused(tdml_node, given, cause):
    result = tdml_node("trainer", TDML_MAX_FEE=given)
    assert result.exit_code == 2 and cause in result.output


def test_a_command_sends_nothing_above_the_ceiling(tdml_node, monkeypatch):
    monkeypatch.setattr("tdml.chain.sender._HOLD_SECONDS", 0)
    result = tdml_node("account", "admit", "0x" + "12" * 20, "--max-fee", "0.5 gwei")
    assert result.exit_code == 1 and "the ceiling on fees is 0.5 gwei" in result.output


@pytest.mark.exhaustive
def test_a_daemon_started_on_a_spent_quota_waits_for_it(chain_url, contract, tmp_path):
    with Proxy(chain_url) as proxy:
        proxy.faults["*"] = lambda *_: (402, error("daily request count exceeded", -32005))
        flags = "--rpc-url", f"{proxy.url}/SECRET-KEY", "--contract", contract
        with Command(tmp_path, "server", *flags) as node:
            node.says("limits our calls")
            proxy.faults.clear()
            assert node.address() and "SECRET" not in node.log
