"""Checks of each RPC URL on its own, since a spare one must work on the day that it is needed."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tdml.chain.connection import BlockHeader, Connection
from tdml.chain.contracts import Contracts
from tdml.chain.dev import has_play_money
from tdml.chain.errors import ChainError, RateLimitedError, RevertError, RpcRefusedError
from tdml.chain.jsonrpc.provider import CONNECT_SECONDS, split_urls
from tdml.chain.ledger import Ledger
from tdml.chain.reading.block_search import blocks_recorded
from tdml.chain.timing.clock import ChainClock
from tdml.chain.timing.pacing import block_time
from tdml_node.doctor.report import Report, Status

ANSWER_SECONDS = 5.0

_USE_CANCUN = "0x5f5c5f5f5e60015ff3"  # PUSH0 TLOAD PUSH0 PUSH0 MCOPY PUSH1 1 PUSH0 RETURN
_LOG_SPANS = (100_000, 10_000, 2_000, 1_000, 500, 100, 10, 1)
_SLOW_LOG_SPAN = 500
_NO_EVENT = bytes(32)
_LAG_SECONDS, _LAG_BLOCKS = 60, 3
_CLOCK_SECONDS = 30
_ANOTHER = "Use another node or provider, or put one first in --rpc-url."


@dataclass(frozen=True)
class RpcNode:
    url: str
    name: str
    """It holds no key."""
    connection: Connection
    head: BlockHeader


def find_rpc_nodes(report: Report, rpc_url: str | Sequence[str]) -> list[RpcNode]:
    """Those that answer, and are of the chain that the first of them is."""
    urls, found = split_urls(rpc_url), list[RpcNode]()
    for number, url in enumerate(urls, 1):
        label = f"URL {number}" if len(urls) > 1 else "RPC URL"
        with report.about(label).checking("rpc.reachable"):
            connection, began = Connection(url, answer_seconds=ANSWER_SECONDS), time.monotonic()
            head, name = connection.head(), f"{label} {connection.origin}"
            took_ms, own = (time.monotonic() - began) * 1000, report.about(name)
            own.ok("rpc.reachable", f"It answers in {took_ms:.0f} ms, at block {head.number:,}.")
            if found and connection.chain_id != found[0].connection.chain_id:
                first = f"{found[0].name} is chain {found[0].connection.chain_id}"
                text = f"It is chain {connection.chain_id}, and {first}."
                own.fail("rpc.chain", text, "Give URLs of one chain only.")
                continue
            money = "play money" if has_play_money(connection) else "real money"
            own.ok("rpc.chain", f"Chain {connection.chain_id}, with {money}.")
            found.append(RpcNode(url, name, connection, head))
    return found


def check_rpc_nodes(report: Report, nodes: Sequence[RpcNode], contract: str | None) -> None:
    for node in nodes:
        own = report.about(node.name)
        with own.checking("rpc.cancun"):
            _check_cancun(own, node.connection)
        with own.checking("rpc.lag"):
            _check_lag(own, node, nodes)
        with own.checking("rpc.websocket"):
            _check_websocket(own, node.connection)
        if contract is None:
            continue
        contracts = None
        with own.checking("rpc.contract"):
            contracts = Contracts(node.connection, contract)
            own.ok("rpc.contract", f"{contracts.address} is version {contracts.version}.")
        if contracts:
            with own.checking("rpc.log_range"):
                _check_log_range(own, contracts, node.head.number)


def check_pruning(report: Report, node: RpcNode, contracts: Contracts, ledger: Ledger) -> None:
    """It asks for the oldest log that is known to exist."""
    first = next((each.registered for each in ledger.nodes.values()), None)
    blocks = range(contracts.first_block, contracts.first_block + 1)
    if first:  # a ledger that began from the contracts' state has the number that they saw
        blocks = blocks_recorded(node.connection, first.block, first.timestamp, node.head.number)
    try:
        found = node.connection.logs(contracts.addresses, blocks[0], blocks[-1])
        cause = None if found or first is None else "it gives none, though there are some"
    except RateLimitedError:
        raise
    except ChainError as error:
        cause = str(error).partition(". ")[0].removesuffix(".")
    if cause:
        report.add(
            "rpc.pruning",
            Status.FAILED if contracts.version == 1 else Status.WARNING,
            f"It lacks the logs of block {blocks[0]:,}, so it is pruned: {cause}.",
            "Add a node that keeps all logs to --rpc-url. With this one alone, the daemon cannot "
            "catch up after a stop that outlasts what it keeps.",
        )
    elif first is None:
        report.note("rpc.pruning", "No old log is known by which to tell whether it is pruned.")
    else:
        report.ok("rpc.pruning", f"It has the deployment's logs from block {blocks[0]:,}.")


def check_clock(report: Report, connection: Connection) -> float:
    """Returns the chain's time."""
    head = connection.head()
    now = ChainClock(connection).read(head)
    ahead_seconds = time.time() - now
    # With no pending block, a node's time is that of its head, which `rpc.lag` judges.
    unknown = ahead_seconds > 0 and now - head.timestamp < 1
    if abs(ahead_seconds) <= _CLOCK_SECONDS:
        report.ok("clock", f"This machine's clock is within {_CLOCK_SECONDS} s of the chain's.")
    else:
        side = "ahead of" if ahead_seconds > 0 else "behind"
        report.warn(
            "clock",
            f"This machine's clock is {abs(ahead_seconds):,.0f} s {side} the chain's"
            f"{', or the RPC node lags' * unknown}. Deadlines follow the chain, but S3, TLS and "
            "the privacy that jobs reserve follow the machine.",
            "Turn on time synchronisation, as with `timedatectl set-ntp true`.",
        )
    return now


def _check_cancun(report: Report, connection: Connection) -> None:
    cause = None
    try:
        if connection.request("eth_call", [{"data": _USE_CANCUN}, "latest"]) != "0x00":
            cause = "they give a wrong result"
    except (RevertError, RpcRefusedError) as error:
        cause = str(error).removesuffix(".")
    if not cause and "baseFeePerGas" not in connection.request(
        "eth_getBlockByNumber", ["latest", False]
    ):
        cause = "its blocks have no base fee"
    if cause:
        text = f"It does not run Cancun's instructions, which the contracts need: {cause}."
        report.fail("rpc.cancun", text, "Use a chain at Cancun or later, or upgrade the node.")
    else:
        report.ok("rpc.cancun", "It runs Cancun.")


def _check_lag(report: Report, node: RpcNode, nodes: Sequence[RpcNode]) -> None:
    connection, syncing = node.connection, None
    with suppress(RpcRefusedError):
        syncing = connection.request("eth_syncing")
    # The others' heads are older than this one, so no block that came meanwhile counts as lag.
    head, best = connection.head(), max(nodes, key=lambda each: each.head.number)
    behind_blocks, age_seconds = best.head.number - head.number, time.time() - head.timestamp
    allowed_blocks = max(_LAG_BLOCKS, _LAG_BLOCKS / (block_time(connection).seconds or 1))
    if syncing:
        report.fail("rpc.lag", "It is still syncing.", f"Wait until it is done. {_ANOTHER}")
    elif behind_blocks > allowed_blocks:
        report.fail("rpc.lag", f"It is {behind_blocks:,} blocks behind {best.name}.", _ANOTHER)
    elif age_seconds > _LAG_SECONDS and not has_play_money(connection):
        report.warn(
            "rpc.lag",
            f"Its newest block is {age_seconds:,.0f} s old. It lags, or this machine's clock is "
            "ahead, or the chain makes blocks only for transactions.",
            f"Compare block {head.number:,} with a block explorer's newest. {_ANOTHER}",
        )
    else:
        report.ok("rpc.lag", f"Its newest block is {max(0, age_seconds):,.0f} s old.")


def _check_websocket(report: Report, connection: Connection) -> None:
    if connection.heads.wait(None, CONNECT_SECONDS):
        report.ok("rpc.websocket", "It announces blocks over WebSocket.")
    else:
        report.note(
            "rpc.websocket",
            "It has no WebSocket at this URL, so the daemon polls, and sees new jobs later.",
            "That works. For speed, use a node that serves HTTP and WebSocket on one port.",
        )


def _check_log_range(report: Report, contracts: Contracts, head: int) -> None:
    def refusal_of(first: int, last: int) -> RpcRefusedError | None:
        wanted = {"address": list(contracts.addresses), "topics": ["0x" + _NO_EVENT.hex()]}
        blocks = {"fromBlock": hex(first), "toBlock": hex(last)}
        try:
            contracts.connection.request("eth_getLogs", [wanted | blocks])
        except RpcRefusedError as error:
            return error
        return None

    refusal, is_limited = None, False
    for span in sorted({min(each, head + 1) for each in _LOG_SPANS}, reverse=True):
        first = head + 1 - span
        if refusal := refusal_of(first, head):
            is_limited = refusal_of(first, first) is None  # or else that block is pruned
            continue
        text = f"It gives the logs of {span:,} blocks in one call"
        if not is_limited or span >= _SLOW_LOG_SPAN:
            return report.ok("rpc.log_range", f"{text}.")
        calls = -(-(head + 1 - contracts.first_block) // span)
        slow = f"{text}, and refuses much more. Reading the deployment takes up to {calls:,} calls."
        return report.warn("rpc.log_range", slow, "Use a plan or a node with a wider range.")
    return report.fail("rpc.log_range", f"It gives no logs at all. {refusal}", _ANOTHER)
