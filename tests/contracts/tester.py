"""eth-tester behind the few methods of `Connection` and `Sender` that `Contracts` uses."""

from eth.vm.forks import CancunVM
from eth.vm.spoof import SpoofTransaction
from eth_keys.datatypes import PrivateKey
from eth_tester import PyEVMBackend
from eth_utils import to_checksum_address

from tdml.chain.connection import Log, RevertError, TransactionReceipt
from tdml.wallet import Wallet

GAS_LIMIT = 2**24  # EIP-7825: the most that one transaction may use.
GAS_PRICE_WEI = 10**9
START_TIME = 4_000_000_000  # Ahead of the wall clock, which py-evm would otherwise follow.


class EthTesterChain:
    """Mines one block a second of its own clock, and keeps no transaction that reverts."""

    def __init__(self, wallets):
        account = {"balance": 10**30, "nonce": 0, "code": b"", "storage": {}}
        self._backend = PyEVMBackend(
            genesis_state={_raw(wallet.address): account for wallet in wallets},
            vm_configuration=((0, CancunVM),),
        )
        self._chain = self._backend.chain
        self._reader = wallets[0].address
        self.chain_id = self._chain.chain_id
        self.now = START_TIME
        """The timestamp that the next transaction sees."""
        self.logs = ()

    def snapshot(self):
        return self._chain.header, self.now, self.logs

    def restore(self, snapshot):
        self._chain.header, self.now, self.logs = snapshot

    def balance(self, address):
        return self._chain.get_vm().state.get_balance(_raw(address))

    def code(self, address, block):
        header = self._chain.get_canonical_block_header_by_number(block)
        return self._chain.get_vm(header).state.get_code(_raw(address))

    def request(self, method, params):
        assert (method, params) == ("eth_getBlockByNumber", ["latest", False])
        return {"number": hex(self._chain.header.block_number - 1)}

    def call(self, to, data, block=None):
        vm = self._chain.get_vm()
        unsigned = self._unsigned(vm, self._reader, to, data, 0)
        computation = vm.state.apply_transaction(
            SpoofTransaction(unsigned, from_=_raw(self._reader))
        )
        _raise_if_failed(computation)
        return computation.output

    def transact(self, wallet, to, data, value):
        chain = self._chain
        before = chain.header = chain.header.copy(timestamp=self.now)
        unsigned = self._unsigned(chain.get_vm(), wallet.address, to, data, value)
        signed = unsigned.as_signed_transaction(PrivateKey(wallet.secret))
        _, receipt, computation = chain.apply_transaction(signed)
        if computation.is_error:
            chain.header = before
        _raise_if_failed(computation)
        (block_hash,) = self._backend.mine_blocks()
        block, transaction = before.block_number, "0x" + signed.hash.hex()
        where = (block, "0x" + block_hash.hex(), self.now, transaction)
        logs = tuple(
            Log(
                to_checksum_address(log.address),
                tuple(topic.to_bytes(32) for topic in log.topics),
                log.data,
                *where,
                index,
            )
            for index, log in enumerate(receipt.logs)
        )
        self.now += 1
        self.logs += logs
        created = None if to else to_checksum_address(computation.msg.storage_address)
        return TransactionReceipt(transaction, block, receipt.gas_used, logs, created)

    def _unsigned(self, vm, sender, to, data, value):
        return vm.create_unsigned_transaction(
            nonce=vm.state.get_nonce(_raw(sender)),
            gas_price=GAS_PRICE_WEI,
            gas=GAS_LIMIT,
            to=_raw(to) if to else b"",
            value=value,
            data=data,
        )


class EthTesterSender:
    def __init__(self, chain: EthTesterChain, wallet: Wallet):
        self.address = wallet.address
        self.connection = self._chain = chain
        self._wallet = wallet

    def send(self, to, data, value=0):
        return self._chain.transact(self._wallet, to, data, value)


def _raise_if_failed(computation):
    if computation.is_error:
        raise RevertError(f"Reverted: {computation.error!r}.", computation.output)


def _raw(address):
    return bytes.fromhex(address[2:])
