"""A lean JSON-RPC client for any Ethereum node."""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import urllib3

from tdml.errors import TdmlError
from tdml.records import OpenRecord, Record
from tdml.wallet import Address, checksummed

DEV_CHAIN_CLIENT = "tdml-devchain/1"
"""The dev chain's `web3_clientVersion`. Its number is the version of the `tdml_` methods."""

_RETRY_SECONDS = 1.5
_CONNECT_SECONDS = 2.0
_MAX_ANSWER_BYTES = 128 << 20
_PASSING_CODES = {-32603, -32005, -32002, 429}
_PASSING = re.compile(
    r"header not found|unknown block|time[d ]*out|try again|rate.?limit|too many requests|"
    r"temporar|unavailable|busy|in progress",
    re.IGNORECASE,
)
_LASTING = re.compile(
    r"range|results|too (large|big|many (logs|blocks))|size|nonce|underpriced|funds|already|"
    r"out ?of ?gas|evm error",
    re.IGNORECASE,
)


class ChainError(TdmlError):
    """The chain did not do what was asked."""


class UnreachableError(ChainError):
    """The node gives no usable answer for now. Asking again later may work."""


class RpcRefusedError(ChainError):
    """The node understood a request and refused it. `reason` is in the node's own words."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class RevertError(ChainError):
    """A contract refused a call. `data` is its ABI-encoded error, and may be empty."""

    def __init__(self, message: str, data: bytes = b"") -> None:
        super().__init__(message)
        self.data = data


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


class Block(Record, frozen=True):
    number: int
    hash: str
    timestamp: int


class _Failure(OpenRecord, frozen=True):
    code: int = 0
    message: str = ""
    data: Any = None


class _Answer(OpenRecord, frozen=True):
    result: Any = msgspec.UNSET
    error: _Failure | None = None


class _PassingError(Exception):
    """A fault that is worth another try."""


@contextlib.contextmanager
def expecting_answers() -> Iterator[None]:
    """Treats a result of the wrong shape, such as a struggling node's null, as no answer."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnreachableError(f"The chain gave a malformed answer: {error!r:.200}.") from error


class Connection:
    """Safe to share between threads, and to keep across a fork.

    A node that is down raises `UnreachableError` within about two seconds. One that takes a
    request and says nothing gets `answer_seconds`, since it may only be busy.
    """

    def __init__(self, rpc_url: str, *, answer_seconds: float = 15.0) -> None:
        try:
            url = urlsplit(rpc_url.strip())
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError
        except ValueError:
            raise ChainError(
                "The RPC URL is not an http or https URL. Give one like http://127.0.0.1:8545."
            ) from None
        # Providers put API keys in the path and the query, so messages name the origin alone.
        self.origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        self._target = (url.path.rstrip("/") or "/") + (f"?{url.query}" if url.query else "")
        self._headers = {"Content-Type": "application/json"}
        login = [unquote(url.username or ""), unquote(url.password or "")]
        if any(login):
            self._headers |= urllib3.make_headers(
                basic_auth=":".join(login), basic_auth_encoding="utf-8"
            )
        self._secrets = [s for s in login + re.split("[/?&=]", self._target) if len(s) > 5]
        self._timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=answer_seconds)
        self._pools: dict[int, urllib3.HTTPConnectionPool] = {}
        self._log_span_blocks: int | None = None

    def __repr__(self) -> str:
        return f"Connection({self.origin})"

    @cached_property
    @expecting_answers()
    def chain_id(self) -> int:
        return int(self.request("eth_chainId"), 16)

    @cached_property
    def is_dev_chain(self) -> bool:
        """Whether this is TDML's own dev chain. Other tools use its chain id too."""
        try:
            return bool(self.request("web3_clientVersion") == DEV_CHAIN_CLIENT)
        except RpcRefusedError:
            return False

    def request(self, method: str, params: Sequence[object] = ()) -> Any:
        """The JSON result of one call. It may be sent more than once, so it must be idempotent."""
        body = msgspec.json.encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        deadline = time.monotonic() + _RETRY_SECONDS
        pause_seconds = 0.02
        while True:
            try:
                return self._interpret(method, self._post(body))
            except _PassingError as fault:
                cause = str(fault)
            if time.monotonic() + pause_seconds > deadline:
                raise UnreachableError(
                    f"Cannot reach the chain at {self.origin}: {cause}. "
                    "Check that it is running and that the RPC URL is right."
                )
            time.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, 0.3)

    @expecting_answers()
    def call(self, to: Address, data: bytes) -> bytes:
        """Run a read-only call against the latest state."""
        return _bytes(self.request("eth_call", [{"to": to, "data": "0x" + data.hex()}, "latest"]))

    @expecting_answers()
    def balance(self, address: Address) -> int:
        return int(self.request("eth_getBalance", [address, "latest"]), 16)

    @expecting_answers()
    def code(self, address: Address) -> bytes:
        return _bytes(self.request("eth_getCode", [address, "latest"]))

    @expecting_answers()
    def block(self, number: int) -> Block | None:
        """The block at this height, or None if the chain is shorter."""
        found = self.request("eth_getBlockByNumber", [hex(number), False])
        return None if found is None else _parse_block(found)

    @expecting_answers()
    def head(self) -> Block:
        return _parse_block(self.request("eth_getBlockByNumber", ["latest", False]))

    @expecting_answers()
    def logs(self, addresses: Iterable[Address], first_block: int, last_block: int) -> list[Log]:
        """Every log of `addresses` in the blocks, both ends included, in the chain's order."""
        wanted = list(addresses)
        found: list[Any] = []
        while first_block <= last_block:
            span = last_block - first_block + 1
            span = min(span, self._log_span_blocks or span)
            blocks = {"fromBlock": hex(first_block), "toBlock": hex(first_block + span - 1)}
            try:
                found += self.request("eth_getLogs", [{"address": wanted, **blocks}])
            except RpcRefusedError:
                # Every provider words its limit differently, so any refusal halves the range.
                if span == 1:
                    self._log_span_blocks = None
                    raise
                self._log_span_blocks = span // 2
                continue
            first_block += span
            if span == self._log_span_blocks:  # One crowded stretch must not slow all the rest.
                self._log_span_blocks = span + span // 8 + 1
        return self.parse_logs(found)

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

    def _block_time(self, block_hash: str) -> int:
        block = self.request("eth_getBlockByHash", [block_hash, False])
        if block is None:
            raise UnreachableError(f"The chain at {self.origin} reorganised in mid-read. Retry.")
        return int(block["timestamp"], 16)

    def _pool(self) -> urllib3.HTTPConnectionPool:
        # A forked child must not talk over its parent's sockets.
        process = os.getpid()
        if (pool := self._pools.get(process)) is None:
            pool = urllib3.connection_from_url(
                self.origin, maxsize=16, timeout=self._timeout, retries=False
            )
            self._pools = {process: pool}
        return pool

    def _post(self, body: bytes) -> _Answer:
        try:
            response = self._pool().urlopen(
                "POST", self._target, body, self._headers, redirect=False, preload_content=False
            )
            content = bytearray()
            for piece in response.stream(1 << 16):
                content += piece
                if len(content) > _MAX_ANSWER_BYTES:
                    response.close()
                    raise RpcRefusedError(f"{self.origin} sent over {_MAX_ANSWER_BYTES} bytes.")
        except urllib3.exceptions.ReadTimeoutError:
            raise _PassingError(f"no answer in {self._timeout.read_timeout:g} s") from None
        except urllib3.exceptions.SSLError as error:
            raise _PassingError(f"TLS failed ({self._redact(str(error))})") from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = getattr(error.__cause__, "strerror", None) or "the connection failed"
            raise _PassingError(cause) from None
        try:
            answer = msgspec.json.decode(content, type=_Answer)
            if answer.error or answer.result is not msgspec.UNSET:
                return answer
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pass
        if response.status >= 500 or response.status in (408, 429):
            raise _PassingError(f"HTTP status {response.status}")
        raise RpcRefusedError(
            f"{self.origin} answered with HTTP status {response.status} and no JSON-RPC result. "
            "Check that the RPC URL names an Ethereum node, and any key in it."
        )

    def _interpret(self, method: str, answer: _Answer) -> Any:
        failure = answer.error
        if failure is None:
            return answer.result
        reason = self._redact(failure.message)[:300]
        if failure.code == 3 or "revert" in reason.lower():
            raise RevertError(f"The contract refused the call: {reason}.", _revert_data(failure))
        passing = failure.code in _PASSING_CODES or _PASSING.search(reason)
        if passing and not _LASTING.search(reason):
            raise _PassingError(f"it keeps answering {method} with {reason!r}")
        raise RpcRefusedError(f"The chain at {self.origin} refused {method}: {reason}.", reason)

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def _parse_block(entry: Any) -> Block:
    return Block(int(entry["number"], 16), entry["hash"], int(entry["timestamp"], 16))


def _revert_data(failure: _Failure) -> bytes:
    data = failure.data.get("data") if isinstance(failure.data, dict) else failure.data
    found = re.search(r"0x((?:[0-9a-fA-F]{2})*)\Z", data) if isinstance(data, str) else None
    return bytes.fromhex(found[1]) if found else b""


def _bytes(text: str) -> bytes:
    return bytes.fromhex(text[2:])
