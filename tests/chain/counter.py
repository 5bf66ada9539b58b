"""A tiny contract that shows how often it was called, and an assembler for others like it."""

import itertools

from eth.vm import opcode_values
from eth_utils import keccak

from tdml.chain.dev import fund
from tdml.chain.sender import Sender
from tdml.core.units import ETHER
from tdml.wallet import Wallet


def assemble(source):
    """Words are mnemonics, `name:` labels, and numbers or `@name`s to push."""
    code, labels, uses = bytearray(), {}, {}
    for word in source.split():
        if word.endswith(":"):
            labels[word[:-1]] = len(code)
            code.append(opcode_values.JUMPDEST)
        elif word.startswith("@"):
            uses[len(code) + 1] = word[1:]
            code += bytes([opcode_values.PUSH1, 0])
        elif word[0].isdigit():
            number = int(word, 0).to_bytes(32).lstrip(b"\0")
            code += bytes([opcode_values.PUSH0 + len(number)]) + number
        else:
            code.append(getattr(opcode_values, word))
    for position, label in uses.items():
        code[position] = labels[label]
    return bytes(code)


def deployment(code):
    """Creation code that installs `code`."""
    size = bytes([opcode_values.PUSH2]) + len(code).to_bytes(2)
    return size + assemble("DUP1 10 0 CODECOPY 0 RETURN") + code


# Counts and logs each call. With data, it reverts with that data once the count is above zero.
COUNTER = deployment(
    assemble("""
        CALLDATASIZE 0 SLOAD MUL @refuse JUMPI
        0 SLOAD 1 ADD DUP1 0 SSTORE 0 MSTORE CALLER 32 0 LOG1 STOP
        refuse: CALLDATASIZE 0 0 CALLDATACOPY CALLDATASIZE 0 REVERT
    """)
)


_wallets_made = itertools.count()


def new_wallet():
    """Seeded, and never the same twice, since tests share a chain."""
    return Wallet(keccak(b"test wallet %d" % next(_wallets_made)))


def rich_wallet(connection):
    wallet = new_wallet()
    fund(connection, wallet.address, 100 * 10**18)
    return wallet


class Counter:
    deployment = None
    currency = ETHER

    def __init__(self, connection):
        self.connection = connection
        self.sender = Sender(connection, rich_wallet(connection))
        receipt = self.sender.send(None, COUNTER)
        self.address, self.first_block = receipt.contract_address, receipt.block
        self.addresses = [self.address]

    def count(self):
        return int(self.connection.request("eth_getStorageAt", [self.address, "0x0", "latest"]), 16)

    def add(self, times=1):
        return [self.sender.send(self.address, b"") for _ in range(times)][-1]


def counts(logs):
    return [int.from_bytes(log.data) for log in logs]
