"""An RPC provider with the faults of public ones, in their own words. It speaks HTTP only."""

import random
import threading
import time
from collections import Counter, deque

from tests.chain.proxy import Proxy, error

CALLS_PER_SECOND = 10
LOG_RANGE_BLOCKS = 10
_RATE_LIMITS = (
    (429, error("25/second request limit reached - reduce calls per second", -32007)),
    (200, error("request limit reached", -32011)),
    (429, error("Your app has exceeded its compute units per second capacity.", 429)),
    (429, error("project ID request rate exceeded", -32005), {"Retry-After": "1"}),
    429,
)
_LOG_RANGE = error(
    "Under the Free tier plan, you can make eth_getLogs requests with up to a 10 block range.",
    -32600,
)
_LIMITED_SHARE, _DROPPED_SHARE = 0.04, 0.02
"""Of all calls. Other customers use up a shared limit too."""


class HostileProvider(Proxy):
    """`happened` counts each fault. Logs before `first_kept_block` are left out without a word."""

    def __init__(self, upstream, seed):
        super().__init__(upstream, websocket="closed")
        self.happened, self.first_kept_block = Counter(), 0
        self._random, self._lock = random.Random(seed), threading.Lock()
        self._recent = deque(maxlen=CALLS_PER_SECOND)
        self._sent = 0
        self._gave_logs = {}

    def has_read(self, block):
        """Whether its caller got that block's logs, and has since asked for the head twice."""
        since = self.methods[self._gave_logs.get(block, len(self.methods)) :]
        return since.count("head") >= 2

    def answer(self, request):
        method, params = request["method"], request["params"]
        fault = self._choose_fault(method)
        if fault == "rate limit":
            return self._random.choice(_RATE_LIMITS)
        if fault == "request dropped":
            return None
        if method == "eth_getLogs" and _span(params[0]) > LOG_RANGE_BLOCKS:
            self.happened["log range"] += 1
            return _LOG_RANGE
        answer = super().answer(request)
        if fault:
            return None
        if method == "eth_getBlockByNumber" and params[0] == "latest":
            self.methods.append("head")
        if method == "eth_getLogs" and isinstance(answer, dict) and "result" in answer:
            return answer | {"result": self._without_pruned(answer["result"])}
        return answer

    def _choose_fault(self, method):
        with self._lock:
            now, draw = time.monotonic(), self._random.random()
            crowded = len(self._recent) == CALLS_PER_SECOND and now - self._recent[0] < 1
            if crowded or draw < _LIMITED_SHARE:
                fault = "rate limit"
            elif draw < _LIMITED_SHARE + _DROPPED_SHARE:
                fault = "request dropped"
            elif method == "eth_sendRawTransaction":
                self._sent += 1
                fault = "transaction's answer dropped" if self._sent % 3 == 1 else None
            else:
                fault = "answer dropped" if draw > 1 - _DROPPED_SHARE else None
            if fault != "rate limit":
                self._recent.append(now)
            self.happened.update(filter(None, [fault]))
            return fault

    def _without_pruned(self, logs):
        kept = [log for log in logs if int(log["blockNumber"], 16) >= self.first_kept_block]
        self.happened["logs pruned"] += len(logs) - len(kept)
        self._gave_logs |= {int(log["blockNumber"], 16): len(self.methods) for log in kept}
        return kept


def _span(query):
    return int(query.get("toBlock", "0x0"), 16) - int(query.get("fromBlock", "0x0"), 16) + 1
