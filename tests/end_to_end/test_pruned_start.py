import pytest

from benchmarks.rpc_calls import Network
from tdml.chain.upgrades import read_ledger
from tdml.crypto.keys import keystore_address
from tests.chain.anvil import running_anvil
from tests.chain.missing_logs import LossyNode


@pytest.mark.exhaustive
def test_a_new_trainer_joins_an_upgraded_network_of_which_all_logs_are_pruned(tmp_path):
    with running_anvil("--accounts", "1") as url, LossyNode(url) as node:
        network = Network(url, "both versions", tmp_path)
        node.prune(network.connection.head().number, refuses=True)
        with network.trainer(node.url):
            trainer = keystore_address(network.home / "keystore.json")
            assert read_ledger(network.reader).nodes[trainer].stake == 10**18
