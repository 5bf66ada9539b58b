"""Calls one chain through one URL or several, and rides out faults and rate limits."""

import contextlib
import logging
import math
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextvars import ContextVar
from functools import partial
from typing import Any

from tdml.chain.errors import (
    ChainError,
    RateLimitedError,
    UnreachableError,
    WrongChainError,
    WrongUrlError,
)
from tdml.chain.jsonrpc.endpoint import CONNECT_SECONDS as CONNECT_SECONDS
from tdml.chain.jsonrpc.endpoint import Endpoint
from tdml.core.background import in_background

_RETRY_SECONDS = 1.5
_REVIEW_SECONDS = 60.0
_MAX_REVIEW_SECONDS = 900.0
_NOTICE_SECONDS = 3.0
_BETWEEN_URLS = re.compile(r"[\s,;]+(?=[a-zA-Z]+://)")
_rate_limit_seconds = ContextVar("rate_limit_seconds", default=120.0)

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def waiting_out_rate_limits(seconds: float) -> Iterator[None]:
    """How long each call of this thread waits before it raises `RateLimitedError`."""
    token = _rate_limit_seconds.set(seconds)
    try:
        yield
    finally:
        _rate_limit_seconds.reset(token)


def split_urls(rpc_url: str | Sequence[str]) -> list[str]:
    """In order, once each. A comma within a URL's key or password stays where it is."""
    texts = [rpc_url] if isinstance(rpc_url, str) else list(map(str, rpc_url))
    urls = (url.strip(",; \t\r\n") for text in texts for url in _BETWEEN_URLS.split(text))
    return list(dict.fromkeys(filter(None, urls))) or [""]


class Provider:
    """Uses one endpoint at a time, and the first of them whenever that is sound.

    It changes to another only once that has shown the same chain id, and the newest block that
    was seen so far. So nonces, receipts and state never go back in time.
    """

    def __init__(self, rpc_url: str | Sequence[str], answer_seconds: float) -> None:
        urls = split_urls(rpc_url)
        names = [f"RPC URL {n + 1}" if len(urls) > 1 else "The RPC URL" for n in range(len(urls))]
        self.endpoints = tuple(map(Endpoint, urls, [answer_seconds] * len(urls), names))
        self.endpoint = self.endpoints[0]
        """The one in use."""
        self.switches = 0
        """How often `endpoint` has changed."""
        self._chain_id: int | None = None
        self._chain_ids: dict[Endpoint, int] = {}
        self._height, self._height_since = 0, time.monotonic()
        self._review_seconds, self._reviewed = _REVIEW_SECONDS, time.monotonic()
        self._switched = self._noticed = -math.inf
        self._failures: dict[str, int] = {}

    @property
    def origin(self) -> str:
        """Names the endpoint in use, without any key."""
        return self.endpoint.origin

    @property
    def url(self) -> str:
        return self.endpoint.url

    @property
    def headers(self) -> dict[str, str]:
        return self.endpoint.headers

    @property
    def proxy(self) -> str | None:
        return self.endpoint.proxy.url if self.endpoint.proxy else None

    @property
    def calls(self) -> int:
        """The requests that have been sent, repeats included."""
        return sum(each.calls for each in self.endpoints)

    def request(self, method: str, params: Sequence[object] = ()) -> Any:
        """The JSON result of one call. It may be sent more than once, so it must be idempotent."""
        began = limited_at = time.monotonic()
        left, faults = set[Endpoint](), set[float]()
        if self._chain_id is None and len(self.endpoints) > 1:
            self._compare_chains()
        while True:
            endpoint, not_before = self.endpoint, 0.0
            throttle = endpoint.throttle
            error = throttle.problem
            if throttle.take_turn():
                try:
                    return self._call(endpoint, method, params)
                except (UnreachableError, WrongUrlError) as failure:
                    # Other methods' successes end the throttle's pause, but not this one.
                    failures = self._failures[method] = min(self._failures.get(method, 0) + 1, 9)
                    error, not_before = failure, time.monotonic() + 0.01 * 2**failures
            if error and endpoint not in left and self._leave(endpoint, str(error)):
                left.add(endpoint)
                continue
            if isinstance(error, RateLimitedError):
                give_up, limited_at = began + _rate_limit_seconds.get(), time.monotonic()
                if time.monotonic() + throttle.wait_seconds > give_up:
                    raise error
                self._notice(error, began)
            elif isinstance(error, WrongUrlError) and throttle.failed_at >= began:
                raise error
            elif error and throttle.failed_at >= began:  # An older fault may be over.
                faults.add(throttle.failed_at)
                # One answer that is dropped can take longer than all the time for retries.
                tried = len(faults) > 1 or time.monotonic() > began + _rate_limit_seconds.get()
                give_up = limited_at + _RETRY_SECONDS
                if tried and max(not_before, time.monotonic() + throttle.wait_seconds) > give_up:
                    time.sleep(max(0.0, give_up - time.monotonic()))
                    raise error
            time.sleep(max(not_before - time.monotonic(), min(throttle.wait_seconds, 0.1)))
            left.clear()

    def fail_over(self, reason: str) -> bool:
        """The endpoint in use lags or lacks history. False if no other can take over for now."""
        return self._leave(self.endpoint, reason)

    def _call(self, endpoint: Endpoint, method: str, params: Sequence[object]) -> Any:
        if len(self.endpoints) > 1:
            self._check_chain(endpoint)
        result = endpoint.request(method, params)
        self._failures.pop(method, None)
        if len(self.endpoints) > 1:
            self._note_height(method, params, result)
            if time.monotonic() > self._reviewed + self._review_seconds:
                self._reviewed = time.monotonic()
                in_background(self._review)
        return result

    def _compare_chains(self) -> None:
        """A mistake in a spare URL must show at the start, and not on the day that it is needed."""
        ready = [each for each in self.endpoints if not each.throttle.wait_seconds]
        wait([in_background(partial(self._ask_chain_id, each)) for each in ready], CONNECT_SECONDS)
        known = {n: self._chain_ids.get(each) for n, each in enumerate(self.endpoints)}
        if len(set(known.values()) - {None}) > 1:
            chains = ", ".join(
                f"URL {n + 1} ({self.endpoints[n].origin}) is chain {chain_id}"
                for n, chain_id in known.items()
                if chain_id is not None
            )
            raise WrongChainError(f"The RPC URLs differ: {chains}. Give URLs of one chain only.")
        self._chain_id = next((each for each in known.values() if each is not None), None)
        if self.endpoint not in self._chain_ids and self._chain_id is not None:
            self.fail_over(str(self.endpoint.problem or f"{self.origin} is slow to answer."))

    def _ask_chain_id(self, endpoint: Endpoint) -> int:
        if endpoint not in self._chain_ids:
            self._chain_ids[endpoint] = _ask_number(endpoint, "eth_chainId")
        return self._chain_ids[endpoint]

    def _check_chain(self, endpoint: Endpoint) -> None:
        chain_id = self._ask_chain_id(endpoint)
        self._chain_id = self._chain_id or chain_id
        if chain_id != self._chain_id:
            error = WrongUrlError(
                f"{endpoint.origin} is chain {chain_id}, and the other RPC URLs are chain "
                f"{self._chain_id}. Give URLs of one chain only."
            )
            endpoint.throttle.note_failure(time.monotonic(), error)
            raise error

    def _note_height(self, method: str, params: Sequence[object], result: Any) -> None:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            if method == "eth_blockNumber":
                self.note_block(int(result, 16))
            elif method == "eth_getBlockByNumber" and params[0] != "pending":
                self.note_block(int(result["number"], 16))
            elif method == "eth_getTransactionReceipt" and int(result["blockHash"], 16):
                self.note_block(int(result["blockNumber"], 16))

    def note_block(self, number: int) -> None:
        """This block has been seen, so an endpoint that lacks it cannot take over."""
        if number > self._height:
            self._height, self._height_since = number, time.monotonic()

    def _leave(self, endpoint: Endpoint, reason: str) -> bool:
        at = self.endpoints.index(endpoint)
        for other in self.endpoints[at + 1 :] + self.endpoints[:at]:
            if self.endpoint is endpoint and self._has_block(other, self._height):
                self._switch(endpoint, other, reason)
        return self.endpoint is not endpoint

    def _has_block(self, endpoint: Endpoint, number: int) -> bool:
        if endpoint.problem and not endpoint.throttle.take_turn():
            return False
        began = time.monotonic()
        try:
            self._check_chain(endpoint)
            height = _ask_number(endpoint, "eth_blockNumber")
        except ChainError:
            return False
        if height < min(number, self._height):
            behind = f"{endpoint.origin} is at block {height}, and {self._height} has been seen."
            endpoint.throttle.note_failure(began, UnreachableError(behind))
        return height >= number

    def _review(self) -> None:
        """Go back to an earlier endpoint that is sound again, or leave one that has stalled."""
        used = self.endpoint
        for other in self.endpoints[: self.endpoints.index(used)]:
            if self._has_block(other, self._height):
                return self._switch(used, other, f"{other.origin} answers again.")
        if time.monotonic() - self._height_since < _REVIEW_SECONDS:
            return None
        with contextlib.suppress(ChainError):  # Perhaps nobody has asked for the head.
            self.note_block(_ask_number(used, "eth_blockNumber"))
        for other in self.endpoints:
            if other is not used and self._has_block(other, self._height + 3):
                return self._switch(used, other, f"{used.origin} stays at block {self._height}.")
        return None

    def _switch(self, old: Endpoint, new: Endpoint, reason: str) -> None:
        if self.endpoint is not old:
            return
        now = time.monotonic()
        if old is self.endpoints[0]:  # One that fails again at once is given longer to mend.
            again = now - self._switched < self._review_seconds
            longer = min(2 * self._review_seconds, _MAX_REVIEW_SECONDS)
            self._review_seconds = longer if again else _REVIEW_SECONDS
        level = logging.WARNING if now - self._switched > _NOTICE_SECONDS else logging.DEBUG
        self.switches += 1
        self.endpoint, self._switched, self._reviewed = new, now, now
        number = self.endpoints.index(new) + 1
        _log.log(level, "%s Changing to RPC URL %d, %s.", reason, number, new.origin)

    def _notice(self, error: RateLimitedError, began: float) -> None:
        now = time.monotonic()
        lasting = now + self.endpoint.throttle.wait_seconds - began > _NOTICE_SECONDS
        if lasting and now - self._noticed > _MAX_REVIEW_SECONDS:
            self._noticed = now
            _log.warning("%s Slowing down.", error)


def _ask_number(endpoint: Endpoint, method: str) -> int:
    try:
        return int(endpoint.request(method), 16)
    except (TypeError, ValueError):
        error = UnreachableError(f"{endpoint.origin} gave a malformed answer to {method}.")
        endpoint.throttle.note_failure(time.monotonic(), error)
        raise error from None
