from tdml.chain.connection import Connection
from tdml.chain.contracts import Contracts, deploy
from tdml.chain.dev import dev_wallet
from tdml.chain.sender import Sender
from tdml.chain.upgrades import read_ledger
from tdml.chain.watch import Watch
from tdml.crypto.keys import Identity
from tdml.protocol.terms import Role
from tdml_node.runtime.registration import register
from tdml_node.settings import DEV_PASSWORD, NodeSettings
from tests.wallets import seeded_wallet


def test_a_revoked_validator_does_not_admit_itself_again(chain_url, tmp_path, caplog):
    connection, wallet = Connection(chain_url), seeded_wallet()
    sender = Sender(connection, dev_wallet(0))
    owner = Contracts(connection, deploy(sender), sender)
    own = Contracts(connection, owner.address, Sender(connection, wallet))
    settings = NodeSettings(
        role=Role.VALIDATOR,
        rpc_url=chain_url,
        contract=owner.address,
        home=tmp_path,
        password=DEV_PASSWORD,
        memory_bytes=2**30,
    )

    def admitted_after_a_start():
        (watch := Watch(connection, own)).start()
        try:
            register(settings, Identity(wallet), own, watch, None, None)
        finally:
            watch.stop()
        return read_ledger(owner).nodes[wallet.address].admitted

    assert admitted_after_a_start()
    owner.revoke(wallet.address)
    assert not admitted_after_a_start()
    assert "was revoked" in caplog.text
    owner.admit(wallet.address)
    assert admitted_after_a_start()
