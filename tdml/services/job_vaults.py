"""A job's vaults. Each kind of blob has its own key, so that a seat opens only what it needs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from tdml.core import Digest, decode, encode
from tdml.core.blobs import DiscardedBlobs, JoinedBlobs
from tdml.crypto.encryption import encrypt_to, new_key
from tdml.crypto.keys import Identity
from tdml.judging.context import Stores
from tdml.protocol.state import AttemptState
from tdml.rpc.errors import RefusedError
from tdml.storage.folder import FolderStore
from tdml.storage.store import Store
from tdml.storage.vault import Vault

SPEC, MODELS, FOLDS, REPORTS, WORK = "spec", "models", "folds", "reports", "work"
_SHARD, _STATE = "shard-", f"{WORK}/state-"
KEPT_STATES = 2
"""Those that the next round begins with, and that an audit of it may go back to."""

Copied = Callable[[str], bool]
"""By a vault's name, whether its blobs are stored twice."""


def shard_name(shard: int) -> str:
    return f"{_SHARD}{shard}"


class Numbered(Protocol):
    @property
    def round(self) -> int: ...

    @property
    def attempt(self) -> int: ...


def work_name(attempt: Numbered) -> str:
    return f"{WORK}/{attempt.round}-{attempt.attempt}"


def state_name(round: int) -> str:
    """Holds the optimizer states that a round ends with."""
    return f"{_STATE}{round}"


def is_state(name: str) -> bool:
    return name.startswith(_STATE)


def _copies_of(name: str) -> str:
    """In a folder beside the vault."""
    folder, slash, last = name.rpartition("/")
    return f"{folder}{slash}copies/{last}"


class JobVaults:
    def __init__(
        self, store: Store, keys: Mapping[str, bytes], copied: Copied | None = None
    ) -> None:
        self.store, self._keys = store, dict(keys)
        # A bucket keeps copies of its own.
        self._copied = copied if isinstance(store, FolderStore) else None

    @staticmethod
    def create(store: Store, shards: int) -> "JobVaults":
        names = [SPEC, MODELS, FOLDS, REPORTS, WORK, *map(shard_name, range(shards))]
        return JobVaults(store, {name: new_key() for name in names})

    @staticmethod
    def decrypt(
        store: Store, keys: bytes, spec: Digest, identity: Identity, copied: Copied | None = None
    ) -> "JobVaults":
        opened = decode(identity.decrypt(keys, spec.encode()), dict[str, bytes])
        return JobVaults(store, opened, copied)

    def encrypt(self, recipient: bytes, spec: Digest, names: Iterable[str] | None = None) -> bytes:
        """The named keys, or all of them, for the owner of the public key `recipient` alone."""
        keys = self._keys if names is None else {name: self._keys[name] for name in names}
        return encrypt_to(recipient, encode(keys), spec.encode())

    @property
    def names(self) -> list[str]:
        return list(self._keys)

    def without_copies(self) -> "JobVaults":
        return JobVaults(self.store, self._keys)

    def __contains__(self, name: str) -> bool:
        return name.partition("/")[0] in self._keys

    def __getitem__(self, name: str) -> Vault:
        if name not in self:
            raise RefusedError(f"There is no key here to the vault {name[:40]!r}.")
        twice = self._copied and self._copied(name)
        copies = self.store.under(_copies_of(name)).unsynced() if twice else None
        return Vault(self.store.under(name), self._keys[name.partition("/")[0]], copies, name)

    def delete(self, name: str) -> None:
        if self._copied:
            self.store.delete_prefix(_copies_of(name))
        self.store.delete_prefix(name)

    def states(self, attempt: AttemptState) -> list[Vault]:
        """Those that the round ends with, begins with, and that the round before began with."""
        return [self[state_name(attempt.round - back)] for back in range(3) if back < attempt.round]

    def drop_old_states(self, attempt: AttemptState, kept: int = KEPT_STATES) -> None:
        """Call it for each round that advances. The states of the last `kept` rounds stay."""
        if attempt.round > kept:
            self.delete(state_name(attempt.round - kept))

    def stores(self, attempt: AttemptState) -> Stores:
        shards = [name for name in self._keys if name.startswith(_SHARD)]
        return Stores(
            carried=JoinedBlobs(*self.states(attempt), self[work_name(attempt)]),
            models=self[MODELS],
            artifacts=self[work_name(attempt)],
            shards={int(name.removeprefix(_SHARD)): self[name] for name in shards},
            folds=self[FOLDS] if FOLDS in self else DiscardedBlobs(),
        )
