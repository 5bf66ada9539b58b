from types import SimpleNamespace

from tdml.protocol.state import AttemptState, JobState, JobStatus, PipelineState, Stamp
from tdml.services.messages import AttemptId
from tdml_node.server.relay import Relay
from tests.contracts.world import make_terms


def test_an_attempt_that_a_reorg_opens_anew_gets_routes_for_its_new_seats(tmp_path):
    def admitted(block, *trainers):
        at, seats = Stamp(block, 0, ""), (PipelineState(0, "server", trainers=trainers),)
        attempt = AttemptState(1, 1, seats, "", "", 0, 0, at)
        given = 1, "client", make_terms(), b"", 0, 0, JobStatus.TRAINING, 0, "", at, seats
        jobs[1] = JobState(*given, current=attempt)
        return relay.admit("ann", AttemptId(1, 1, 1))[1]

    jobs = {}
    placement = SimpleNamespace(rank=lambda seat: seat.stage, group=int, servers_compute=False)
    remote = SimpleNamespace(mode=SimpleNamespace(placement=placement), blob_limit_bytes=100)
    node = SimpleNamespace(
        address="server",
        deployment="test",
        settings=SimpleNamespace(home=tmp_path, disk_bytes=1000),
        watch=SimpleNamespace(ledger=SimpleNamespace(jobs=jobs), refresh=list, catch_up=list),
        remote=lambda _: remote,
    )
    relay = Relay(node)
    old = admitted(7, "ann", "bob")
    assert admitted(7, "ann", "bob") is old
    assert admitted(8, "cat", "ann")._routes == {(0, 1): "cat", (1, 0): "ann"}
    assert old._closed
