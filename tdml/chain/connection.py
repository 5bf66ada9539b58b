"""Balances, code, blocks and logs from any Ethereum node."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from tdml.chain.dev import DEV_CHAIN_CLIENT
from tdml.chain.errors import ChainError as ChainError
from tdml.chain.errors import RateLimitedError as RateLimitedError
from tdml.chain.errors import RevertError as RevertError
from tdml.chain.errors import RpcRefusedError as RpcRefusedError
from tdml.chain.errors import UnreachableError as UnreachableError
from tdml.chain.errors import WrongUrlError
from tdml.chain.jsonrpc.answers import is_about_size
from tdml.chain.jsonrpc.provider import Provider
from tdml.chain.jsonrpc.subscription import HeadSubscription, Topics
from tdml.core import Record
from tdml.wallet import Address, checksummed


class Log(Record, frozen=True):
    """One event. Hashes are 0x-prefixed hex, and `index` counts within the block."""

    address: Address
    topics: tuple[bytes, ...]
    data: bytes
    block: int
    block_hash: str
    timestamp: int
    transaction: str
    index: int


class TransactionReceipt(Record, frozen=True):
    transaction: str
    block: int
    gas_used: int
    logs: tuple[Log, ...]
    contract_address: Address | None


class Transaction(Record, frozen=True):
    sender: Address
    nonce: int
    to: Address | None
    data: bytes


class BlockHeader(Record, frozen=True):
    number: int
    hash: str
    timestamp: int
    parent_hash: str
    bloom: int | None = None
    """Its `logsBloom`, if that can be relied on."""


@contextlib.contextmanager
def expecting_answers() -> Iterator[None]:
    """Treats a result of the wrong shape, such as a struggling node's null, as no answer."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnreachableError(f"The chain gave a malformed answer: {error!r:.200}.") from error


class Connection(Provider):
    """Safe to share between threads, and to keep across a fork.

    A node that is down raises `UnreachableError` within about two seconds. One that takes a
    request and says nothing gets `answer_seconds`, since it may only be busy.
    """

    def __init__(
        self,
        rpc_url: str | Sequence[str],
        *,
        answer_seconds: float = 15.0,
        max_fee_wei: int | None = None,
    ) -> None:
        super().__init__(rpc_url, answer_seconds)
        self.max_fee_wei = max_fee_wei
        """The most that a sender on this connection pays for a unit of gas. None is the default."""
        self._heads: dict[int, HeadSubscription] = {}

    def __repr__(self) -> str:
        return f"Connection({self.origin})"

    @cached_property
    @expecting_answers()
    def chain_id(self) -> int:
        return self._chain_id or int(self.request("eth_chainId"), 16)

    @cached_property
    def is_dev_chain(self) -> bool:
        """Whether this is TDML's own dev chain. Other tools use its chain id too."""
        try:
            return bool(self.request("web3_clientVersion") == DEV_CHAIN_CLIENT)
        except RpcRefusedError:
            return False

    @property
    def heads(self) -> HeadSubscription:
        """Shared by this process's followers and senders."""
        return self._heads.setdefault(os.getpid(), HeadSubscription(self))

    @expecting_answers()
    def call(self, to: Address, data: bytes, block: int | None = None) -> bytes:
        """Run a read-only call against the state after `block`, or else the latest."""
        return _bytes(
            self.request("eth_call", [{"to": to, "data": "0x" + data.hex()}, _tag(block)])
        )

    @expecting_answers()
    def balance(self, address: Address, block: int | None = None) -> int:
        return int(self.request("eth_getBalance", [address, _tag(block)]), 16)

    @expecting_answers()
    def gas_price(self) -> int:
        return int(self.request("eth_gasPrice"), 16)

    def code(self, address: Address, block: int | None = None) -> bytes:
        return _bytes(self.request("eth_getCode", [address, _tag(block)]))

    @expecting_answers()
    def block(self, number: int | str) -> BlockHeader | None:
        """The block at this height or tag, or None if the chain has none."""
        tag = hex(number) if isinstance(number, int) else number
        found = self.request("eth_getBlockByNumber", [tag, False])
        return None if found is None else self.parse_header(found)

    @expecting_answers()
    def head(self) -> BlockHeader:
        return self.parse_header(self.request("eth_getBlockByNumber", ["latest", False]))

    @expecting_answers()
    def transaction(self, hash: str, block: int) -> Transaction | None:
        """None unless it was mined in that block. Nodes drop old hashes from their index."""
        found = None
        with contextlib.suppress(RpcRefusedError):
            found = self.request("eth_getTransactionByHash", [hash])
        if found is None and (whole := self.request("eth_getBlockByNumber", [hex(block), True])):
            found = next((each for each in whole["transactions"] if each["hash"] == hash), None)
        if found is None or found["blockNumber"] != hex(block):
            return None
        to = checksummed(found["to"]) if found.get("to") else None
        sender, nonce = checksummed(found["from"]), int(found["nonce"], 16)
        return Transaction(sender, nonce, to, _bytes(found["input"]))

    @expecting_answers()
    def logs(
        self,
        addresses: Iterable[Address],
        first_block: int,
        last_block: int,
        topic: bytes | None = None,
        *,
        topics: Topics = (),
    ) -> list[Log]:
        """Every log of `addresses` in the blocks, both ends included, in the chain's order.

        With `topic`, only those of that event. With `topics`, only those that pass that filter.
        """
        addresses = list(addresses)
        wanted: dict[str, object] = {"address": addresses}
        if topic:
            wanted["topics"], topics = ["0x" + topic.hex()], [[topic]]
        elif topics:
            wanted["topics"] = [[f"0x{t.hex()}" for t in some] if some else None for some in topics]
        found: list[Any] = []
        while first_block <= last_block:
            span = min(last_block - first_block + 1, self.endpoint.log_range.blocks)
            blocks = {"fromBlock": hex(first_block), "toBlock": hex(first_block + span - 1)}
            try:
                found += self.request("eth_getLogs", [wanted | blocks])
            except WrongUrlError:
                raise
            except RpcRefusedError as error:
                # Every provider words its limit differently, so any refusal narrows the range.
                if self.endpoint.log_range.note_refusal(span, error.reason):
                    continue
                # Anyone can fill one block with more logs than a provider gives at once.
                crowded = span == 1 and is_about_size(error.reason)
                if not crowded or (entries := self._receipt_logs(first_block)) is None:
                    raise
                found += (entry for entry in entries if _passes(entry, addresses, topics))
            else:
                self.endpoint.log_range.note_success(span)
            first_block += span
        return self.parse_logs(found)

    @expecting_answers()
    def has_receipt_logs(self, block: int) -> bool:
        """Whether it gives any log of that block. A node that prunes logs prunes their receipts."""
        return bool(self._receipt_logs(block))

    def parse_header(self, entry: Any) -> BlockHeader:
        number, timestamp = int(entry["number"], 16), int(entry["timestamp"], 16)
        # Some chains leave every bloom empty.
        bloom: int | None = int(entry.get("logsBloom") or "0x0", 16)
        is_empty = entry.get("gasUsed") == "0x0" and not entry.get("transactions")
        bloom = bloom or (0 if is_empty else None)
        return BlockHeader(number, entry["hash"], timestamp, entry["parentHash"], bloom)

    def parse_logs(self, entries: Iterable[Any]) -> list[Log]:
        """Logs from their JSON form, with block times fetched where the node leaves them out."""
        times: dict[str, int] = {}
        logs = []
        for entry in entries:
            block_hash = entry["blockHash"]
            if block_hash not in times:
                stated = int(entry.get("blockTimestamp") or "0x0", 16)
                times[block_hash] = stated or self._block_time(block_hash)
            logs.append(
                Log(
                    address=checksummed(entry["address"]),
                    topics=tuple(map(_bytes, entry["topics"])),
                    data=_bytes(entry["data"]),
                    block=int(entry["blockNumber"], 16),
                    block_hash=block_hash,
                    timestamp=times[block_hash],
                    transaction=entry["transactionHash"],
                    index=int(entry["logIndex"], 16),
                )
            )
        return sorted(logs, key=lambda log: (log.block, log.index))

    def parse_receipt(self, entry: Any) -> TransactionReceipt:
        created = entry.get("contractAddress")
        return TransactionReceipt(
            transaction=entry["transactionHash"],
            block=int(entry["blockNumber"], 16),
            gas_used=int(entry["gasUsed"], 16),
            logs=tuple(self.parse_logs(entry["logs"])),
            contract_address=checksummed(created) if created else None,
        )

    def _receipt_logs(self, block: int) -> list[Any] | None:
        with contextlib.suppress(RpcRefusedError):
            if (receipts := self.request("eth_getBlockReceipts", [hex(block)])) is not None:
                return [entry for receipt in receipts for entry in receipt["logs"]]
        return None

    def _block_time(self, block_hash: str) -> int:
        block = self.request("eth_getBlockByHash", [block_hash, False])
        if block is None:
            raise UnreachableError(f"The chain at {self.origin} reorganised in mid-read. Retry.")
        return int(block["timestamp"], 16)


def _passes(entry: Any, addresses: Sequence[Address], topics: Topics) -> bool:
    if addresses and entry["address"].lower() not in map(str.lower, addresses):
        return False
    pairs = zip(topics, map(_bytes, entry["topics"]), strict=False)
    return len(topics) <= len(entry["topics"]) and all(not some or t in some for some, t in pairs)


def _tag(block: int | None) -> str:
    return "latest" if block is None else hex(block)


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text[2:])
