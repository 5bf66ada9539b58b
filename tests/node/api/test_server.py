import socket

import pytest

from tdml.core import TdmlError
from tdml.protocol.reasons import Reason
from tdml.protocol.terms import Role
from tdml_node.api import serve
from tests.chain.anvil import running_anvil
from tests.chain.devchain import DevChain
from tests.contracts.world import ADDRESS
from tests.node.api.live import MONEY, Api, LiveWorld


def test_figures_equal_the_contracts_before_and_after_a_reorg(tmp_path):
    with running_anvil("--accounts", "1") as url:
        world = LiveWorld(url)
        with Api(world, tmp_path) as api:
            world.start_job(rounds=1)
            world.check(api.synced())
            world.judge(0.5, t1=Reason.REPLAY_MISMATCH)
            world.check(api.synced())
            assert api.get("/v1/jobs/1")["slashed"] == {ADDRESS["t1"]: str(MONEY["bond"])}
            dropped = api.get("/v1/ledger", limit=1)["next_cursor"]

            with api.stream(kind="JobSettled") as messages:
                next(messages)
                world.connection.request("anvil_reorg", [1, []])
                assert next(name for name, *_ in messages if name != "status") == "reset"
                assert api.http.get(f"/v1/ledger?cursor={dropped}").status_code == 409
                assert api.synced().get("/v1/jobs/1")["status"] == "judging"
                world.check(api)
                world.judge(0.25)
                assert next(name for name, *_ in messages if name != "status") == "entry"

            world.check(api.synced())
            assert api.get("/v1/jobs/1")["slashed"] == {}
            assert api.get(f"/v1/nodes/{ADDRESS['t1']}")["verdicts"]["fraud"] == 0


def test_a_killed_api_serves_its_index_without_the_chain_and_resumes_with_it(tmp_path):
    with DevChain(tmp_path / "chain") as chain:
        world = LiveWorld(chain.url)
        world.t0.register(Role.TRAINER, b"", 5)
        with Api(world, tmp_path / "api") as api:
            before = api.synced().every("/v1/nodes")
            api.kill()
            world.t0.stake(2)
            chain.kill()
            api.start()
            assert api.every("/v1/nodes") == before
            health = api.http.get("/healthz")
            assert health.status_code == 503
            assert "Cannot reach the chain" in health.json()["problem"]

            chain.start()
            world.check(api.synced())
            assert api.every("/v1/nodes")[0]["stake"] == "7"

            with api.stream() as messages:
                next(messages)
                api.process.terminate()
                assert list(messages) == [], "the stream ends, and is not cut"
            assert api.process.wait(30) == 0, "a clean stop, and torch was never imported"


def test_what_stops_a_start_is_named(history, api, tmp_path):
    def start(contract=history.reader.address, folder=tmp_path, port=0, **options):
        serve(history.rpc_url, contract, folder, "127.0.0.1", port, pytest.fail, **options)

    with pytest.raises(TdmlError, match="no TDML jobs contract"):
        start(contract=ADDRESS["stranger"])
    with pytest.raises(TdmlError, match="Another API uses"):
        start(folder=api.folder)
    with pytest.raises(TdmlError, match="0 or more"):
        start(confirmations=-1)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(TdmlError, match="Cannot listen"),
    ):
        start(port=taken.getsockname()[1])
