"""Refusing replayed calls, with no trust in clocks and nothing kept on disk."""

import secrets
import threading
import time

from tdml.rpc import limits
from tdml.rpc.errors import RefusedError


class StaleChallengeError(Exception):
    """The call was not run, and the caller may sign it again with `challenge`."""

    def __init__(self, challenge: str) -> None:
        self.challenge = challenge


class Challenges:
    """A caller signs a random challenge of the listener's, and a nonce of its own.

    A nonce is remembered for as long as its challenge is accepted. A restart forgets both.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._nonces: dict[str, set[bytes]] = {}
        self._renew(keep={})

    def admit(self, challenge: str, nonce: bytes) -> None:
        with self._lock:
            age_seconds = time.monotonic() - self._issued_at
            nonces = self._nonces[self._current]
            if (
                age_seconds > limits.CHALLENGE_SECONDS
                or self._admitted >= limits.MAX_NONCES_PER_CHALLENGE
            ):
                self._renew(keep={self._current: nonces})  # for calls that are on their way
            if challenge not in self._nonces:
                raise StaleChallengeError(self._current)
            if nonce in self._nonces[challenge]:
                raise RefusedError("This call is a replay of an earlier one.")
            self._nonces[challenge].add(nonce)
            self._admitted += 1

    def _renew(self, keep: dict[str, set[bytes]]) -> None:
        self._current = secrets.token_hex(16)
        self._nonces = keep | {self._current: set()}
        self._issued_at = time.monotonic()
        self._admitted = 0
