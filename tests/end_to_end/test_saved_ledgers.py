from functools import partial

import pytest
from safetensors.torch import save_file

from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts
from tdml.chain.disk.log_store import LogStore
from tdml.chain.ledger import Ledger
from tests.chain.fixtures import short_memory  # noqa: F401
from tests.chain.histories import check_every_block, check_random_walk
from tests.end_to_end.jobs import blobs, small_job, small_model
from tests.end_to_end.networks import QuickNetwork
from tests.end_to_end.test_gradient_mode import gradient_job
from tests.end_to_end.test_serving import QUICK


@pytest.mark.exhaustive
@pytest.mark.usefixtures("short_memory")
def test_the_ledger_of_jobs_in_every_mode_is_restored_and_rewound_exactly(tmp_path):
    rows, labels = blobs(256)
    save_file({"0": rows, "1": labels}, file := tmp_path / "rows")
    with QuickNetwork(2, 2, datasets={"visits": [file] * 2}) as network:
        client = network.client()
        client.submit(small_job(pipelines=2)).wait()
        client.submit(small_job(train="visits", pipelines=2)).wait()
        client.submit(gradient_job(pipelines=2, servers=2, rounds=1)).wait()
        client.predict(small_model(), rows, batch_size=64, pipelines=2)
        with client.serve(small_model(), example=rows[:1], replicas=2, **QUICK) as service:
            service.predict(rows[:3])
        connection = Connection(network.rpc_url)
        contracts = Contracts(connection, network.contract)
        logs = connection.logs(contracts.addresses, 0, connection.head().number)
    new_ledger = partial(Ledger, contracts.deployment)
    check_every_block(logs, new_ledger, partial(LogStore, tmp_path / "every"))
    check_random_walk([logs], new_ledger, partial(LogStore, tmp_path / "random"), 0, 100)
