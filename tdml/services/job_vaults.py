"""A job's vaults. Each kind of blob has its own key, so that a seat opens only what it needs."""

from collections.abc import Iterable, Mapping

from tdml.core import Digest, decode, encode
from tdml.core.blobs import DiscardedBlobs
from tdml.crypto.encryption import encrypt_to, new_key
from tdml.crypto.keys import Identity
from tdml.judging.context import Stores
from tdml.protocol.state import AttemptState
from tdml.rpc.errors import RefusedError
from tdml.storage.store import Store
from tdml.storage.vault import Vault

SPEC, MODELS, FOLDS, REPORTS, WORK = "spec", "models", "folds", "reports", "work"
_SHARD = "shard-"


def shard_name(shard: int) -> str:
    return f"{_SHARD}{shard}"


def work_name(attempt: AttemptState) -> str:
    return f"{WORK}/{attempt.round}-{attempt.attempt}"


class JobVaults:
    def __init__(self, store: Store, keys: Mapping[str, bytes]) -> None:
        self.store, self._keys = store, dict(keys)

    @staticmethod
    def create(store: Store, shards: int) -> "JobVaults":
        names = [SPEC, MODELS, FOLDS, REPORTS, WORK, *map(shard_name, range(shards))]
        return JobVaults(store, {name: new_key() for name in names})

    @staticmethod
    def decrypt(store: Store, keys: bytes, spec: Digest, identity: Identity) -> "JobVaults":
        return JobVaults(store, decode(identity.decrypt(keys, spec.encode()), dict[str, bytes]))

    def encrypt(self, recipient: bytes, spec: Digest, names: Iterable[str] | None = None) -> bytes:
        """The named keys, or all of them, for the owner of the public key `recipient` alone."""
        keys = self._keys if names is None else {name: self._keys[name] for name in names}
        return encrypt_to(recipient, encode(keys), spec.encode())

    @property
    def names(self) -> list[str]:
        return list(self._keys)

    def __contains__(self, name: str) -> bool:
        return name.partition("/")[0] in self._keys

    def __getitem__(self, name: str) -> Vault:
        if name not in self:
            raise RefusedError(f"There is no key here to the vault {name[:40]!r}.")
        return Vault(self.store.under(name), self._keys[name.partition("/")[0]])

    def stores(self, attempt: AttemptState) -> Stores:
        shards = [name for name in self._keys if name.startswith(_SHARD)]
        return Stores(
            models=self[MODELS],
            artifacts=self[work_name(attempt)],
            shards={int(name.removeprefix(_SHARD)): self[name] for name in shards},
            folds=self[FOLDS] if FOLDS in self else DiscardedBlobs(),
        )
