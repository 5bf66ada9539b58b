"""What a node's or a provider's error answer means. Each has words and codes of its own."""

import contextlib
import email.utils
import re
import time
from dataclasses import dataclass
from typing import Any

from tdml.chain.errors import (
    ChainError,
    RateLimitedError,
    RevertError,
    RpcRefusedError,
    UnreachableError,
    WrongUrlError,
)


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_RATE = _any_of(
    r"\brate[ _-]?limit|request rate|rate exceeded|throttl|throughput|\brps\b",
    r"too (many|much) (\w+ )?(requests|calls|connections|load)|too frequent|slow down",
    r"(\bper[ -]|\d ?/ ?)(sec(ond)?|s|min(ute)?|hour|day|month)\b",
    r"\b(daily|monthly|hourly)\b|(requests?|calls?) (limit|count|quota)",
)
_SIZE = _any_of(
    r"range|results|\bsize|too (large|big|wide)|too many (logs|blocks)|\d+k? (logs|blocks)",
    r"blocks? (distance|span)|(logs|response) .*(limit|exceed)|limit the query|query exceeds",
)
_QUOTA = _any_of(
    r"quota|credits|capacity|compute units|\bcu limit|usage limit|payment required|billing",
    r"(reached|exceeded|over) .*(plan|tier)\b",
)
_LIMIT = _any_of(r"limit (is |was )?(exceeded|reached)")
_LIMIT_CODES = (402, 429, -32005, -32007, -32011, -32012, -32029, -32090, -32097)
_TIMEOUT = _any_of(r"time[d ]*out|deadline exceeded")
_PASSING = _any_of(
    r"header not found|unknown block|try again|temporar|unavailable|busy|in progress|overload",
    r"no (server|backend|healthy|upstream)",
)
_PASSING_CODES = (-32603, -32002)
_LASTING = _any_of(r"nonce|underpriced|funds|already|\bgas\b|outofgas|evm error|prun|in-flight")
_REVERT_DATA = re.compile(r"0x((?:[0-9a-fA-F]{2})*)(?: \(supplied gas \d+\))?\Z")
_NETHERMIND_EXECUTION = -32015
_WAIT = re.compile(
    r"(?:retry|try again) (?:in|after) ((?:[\d.]+ ?(?:ms|milli|[smh])[a-z]*)+)", re.I
)
_UNIT_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class ErrorAnswer:
    """`reason` holds no secret. `from_node` is whether the answer was a JSON-RPC error."""

    origin: str
    method: str
    reason: str
    from_node: bool = True
    status: int = 200
    code: object = None
    data: Any = None
    retry_after: str = ""
    spans_blocks: bool = False
    """The request was for the logs of several blocks, so a narrower one may be served."""

    def as_error(self) -> ChainError:
        if self._is_revert():
            message = f"The contract refused the call: {self.reason.rstrip('.')}."
            return RevertError(message, self._revert_data() or b"")
        said = repr(self.reason) if self.from_node else f"HTTP status {self.status}"
        if self._is_rate_limit():
            return RateLimitedError(
                f"The provider at {self.origin} limits our calls: it answers with {said}. "
                "If that lasts, raise the plan's limit or add another RPC URL.",
                self._retry_seconds(),
            )
        if self._is_passing():
            return unreachable(self.origin, f"it keeps answering {self.method} with {said}")
        if self.from_node:
            denied = self.status in (401, 403) and not _SIZE.search(self.reason)
            message = f"The chain at {self.origin} refused {self.method}: {self.reason}."
            return (WrongUrlError if denied else RpcRefusedError)(message, self.reason)
        return (RpcRefusedError if self.status in (400, 413) else WrongUrlError)(
            f"{self.origin} answered with {said if self.status != 200 else 'no JSON-RPC result'}. "
            "Check that the RPC URL names an Ethereum node, and any key in it."
        )

    def _is_revert(self) -> bool:
        if self.code == _NETHERMIND_EXECUTION and isinstance(self.data, str):
            return self._revert_data() is not None or "revert" in (self.data + self.reason).lower()
        return self.from_node and (self.code == 3 or "revert" in self.reason.lower())

    def _revert_data(self) -> bytes | None:
        data = self.data.get("data") if isinstance(self.data, dict) else self.data
        found = _REVERT_DATA.search(data) if isinstance(data, str) else None
        return bytes.fromhex(found[1]) if found else None

    def _is_rate_limit(self) -> bool:
        if not self.from_node:  # A web page can hold any words.
            worded = self.status not in (404, 413) and _RATE.search(self.reason)
            return self.status in (402, 429) or bool(worded)
        if _RATE.search(self.reason):
            return True
        if self.spans_blocks and _SIZE.search(self.reason):
            return False
        if self.status in (402, 429) or self.code in (402, 429) or _QUOTA.search(self.reason):
            return True
        if _SIZE.search(self.reason) or _LASTING.search(self.reason):
            return False
        # A bare "limit exceeded" is also how some nodes refuse a range, so a narrower one is tried.
        if self.code == -32005 or self.code not in _LIMIT_CODES:
            return not self.spans_blocks and bool(self.code == -32005 or _LIMIT.search(self.reason))
        return True

    def _is_passing(self) -> bool:
        if not self.from_node:
            return self.status >= 500 or self.status in (407, 408)
        if _SIZE.search(self.reason) or _LASTING.search(self.reason):
            return False
        if _TIMEOUT.search(self.reason):
            return not self.spans_blocks
        passing = self.code in _PASSING_CODES or self.status in (502, 503, 504)
        return passing or bool(_PASSING.search(self.reason))

    def _retry_seconds(self) -> float:
        with contextlib.suppress(ValueError):
            return max(0.0, float(self.retry_after))
        with contextlib.suppress(ValueError):
            date = email.utils.parsedate_to_datetime(self.retry_after)
            return max(0.0, date.timestamp() - time.time())
        match self.data:
            case {"backoff_seconds": int(s) | float(s)} | {"rate": {"backoff_seconds": int(s)}}:
                return max(0.0, s)
            case {"try_again_in": str(duration)}:
                return _seconds_in(duration)
        return _seconds_in(found[1]) if (found := _WAIT.search(self.reason)) else 0.0


def is_about_size(reason: str) -> bool:
    """Whether a refusal says that too much was asked for."""
    return bool(_SIZE.search(reason)) and not _LASTING.search(reason)


def unreachable(origin: str, cause: str) -> UnreachableError:
    return UnreachableError(
        f"Cannot reach the chain at {origin}: {cause}. "
        "Check that it is running and that the RPC URL is right."
    )


def _seconds_in(duration: str) -> float:
    """Of "10m0s", "1.5 seconds" and the like."""
    parts = re.findall(r"(\d+(?:\.\d+)?) ?(ms|milli|[smh])", duration.lower())
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
