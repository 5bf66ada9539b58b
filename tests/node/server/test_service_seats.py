from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tdml.protocol.state import JobStatus
from tdml.rpc import RefusedError
from tdml.services.messages import JobId
from tdml_node.server import service_seats
from tests.serving.histories import SERVICE


@pytest.mark.parametrize(
    ("caller", "number", "changes", "why"),
    [
        ("a stranger", 1, {}, "neither the owner nor a stage"),
        ("trainer", 2, {}, "no replica of job 2"),
        ("trainer", 1, {"status": JobStatus.ENDED}, "no replica of job 1"),
        (SERVICE.client, 1, {"pipelines": ()}, "no replica of job 1"),
    ],
)
def test_a_server_relays_only_for_its_own_replica(monkeypatch, caller, number, changes, why):
    monkeypatch.setattr(service_seats, "service_of", bool)
    ledger = SimpleNamespace(jobs={1: replace(SERVICE, **changes)})
    node = SimpleNamespace(
        address="server", watch=SimpleNamespace(ledger=ledger, catch_up=list, refresh=list)
    )
    with pytest.raises(RefusedError, match=why):
        service_seats.ServiceSeats(node).serve(caller, JobId(number), None)
