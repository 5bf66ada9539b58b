import pytest

from tdml.chain.connection import BlockHeader, Log
from tdml.chain.contracts import DEPLOYMENTS
from tdml.chain.jsonrpc.subscription import LogSubscription

OWN, OTHER = "0x" + "Aa" * 20, "0x" + "bb" * 20
HEAD = BlockHeader(9, "0x9", 0, "0x8")


def wakes(version, event, seat=None):
    deployment = DEPLOYMENTS[version]
    inputs = deployment.artifacts.entries("event")[event]["inputs"]
    word = {"seat": bytes.fromhex((seat or OTHER)[2:].zfill(64))}
    indexed = [word.get(each["name"], bytes(32)) for each in inputs if each["indexed"]]
    log = Log(OWN, (deployment.topic(event), *indexed), b"", 7, "0x7", 0, "0x", 0)
    return LogSubscription(None, [], deployment.concerning(OWN)).due(HEAD, [log]) == 7


@pytest.mark.parametrize("version", DEPLOYMENTS)
def test_a_seat_is_woken_by_its_own_commitment_and_by_all_else_but_deliveries(version):
    events = DEPLOYMENTS[version].kinds
    assert [event for event in events if not wakes(version, event, OWN)] == ["Delivered"]


def test_a_seat_is_not_woken_by_anothers_commitment():
    assert not wakes(max(DEPLOYMENTS), "Committed", OTHER)
