"""Seeded keys, and transactions sent by standard methods alone."""

import os

from eth_account import Account
from eth_utils import keccak
from web3 import Web3

from tdml.chain.dev import DEV_CHAIN_ID
from tdml.wallet import Wallet
from tests.chain.counter import assemble, deployment


def seeded_wallet(label=""):
    """The same key in every run, and another in each test, since the tests share a chain."""
    return Wallet(keccak(text=os.environ["PYTEST_CURRENT_TEST"] + label))


class User:
    """A funded key on the dev chain or anvil."""

    def __init__(self, url, label=""):
        self.web3, self.wallet = Web3(Web3.HTTPProvider(url)), seeded_wallet(label)
        self.eth, self.address = self.web3.eth, self.wallet.address
        if self.web3.client_version.startswith("anvil"):
            self.ask("anvil_setBalance", self.address, hex(10**20))
        else:
            self.ask("tdml_fund", self.address, hex(10**20), "0x" + self.wallet.secret.hex())

    def ask(self, method, *params):
        """The result as it was sent, or the error object."""
        answer = self.web3.provider.make_request(method, list(params))
        return answer["error"] if "error" in answer else answer["result"]

    def sign(self, **fields):
        fees = {} if "gasPrice" in fields else {"maxFeePerGas": 10**10, "maxPriorityFeePerGas": 1}
        if "nonce" not in fields:
            fields["nonce"] = self.eth.get_transaction_count(self.address)
        fields = {"chainId": DEV_CHAIN_ID, "gas": 3 * 10**6, **fees, **fields}
        return Account.sign_transaction(fields, self.wallet.secret).raw_transaction.to_0x_hex()

    def transact(self, **fields):
        sent = self.eth.send_raw_transaction(self.sign(**fields))
        return self.eth.wait_for_transaction_receipt(sent, poll_latency=0.005)

    def deploy(self, source):
        return self.transact(data=deployment(assemble(source))).contractAddress
