"""A job's vaults. Each kind of blob has its own key, so that a seat opens only what it needs."""

from collections.abc import Iterable, Mapping

from tdml.blobs import DiscardedBlobs
from tdml.digests import Digest
from tdml.protocol.case import Stores
from tdml.protocol.state import AttemptState
from tdml.records import decode, encode
from tdml.wire.errors import RefusedError
from tdml.wire.keys import Identity
from tdml.wire.sealing import new_key, seal_to
from tdml.wire.stores import Store
from tdml.wire.vault import Vault

SPEC, MODELS, FOLDS, REPORTS, WORK = "spec", "models", "folds", "reports", "work"


def shard_name(pipeline: int) -> str:
    return f"shard-{pipeline}"


def work_name(attempt: AttemptState) -> str:
    return f"{WORK}/{attempt.round}-{attempt.attempt}"


def key_names(pipelines: int) -> list[str]:
    return [SPEC, MODELS, FOLDS, REPORTS, WORK, *map(shard_name, range(pipelines))]


class JobVaults:
    def __init__(self, store: Store, keys: Mapping[str, bytes]) -> None:
        self.store, self._keys = store, dict(keys)

    @staticmethod
    def create(store: Store, pipelines: int) -> "JobVaults":
        return JobVaults(store, {name: new_key() for name in key_names(pipelines)})

    @staticmethod
    def unseal(store: Store, sealed_keys: bytes, spec: Digest, identity: Identity) -> "JobVaults":
        return JobVaults(
            store, decode(identity.unseal(sealed_keys, spec.encode()), dict[str, bytes])
        )

    def seal(self, recipient: bytes, spec: Digest, names: Iterable[str] | None = None) -> bytes:
        """The named keys, or all of them, for the owner of the sealing key `recipient` alone."""
        keys = self._keys if names is None else {name: self._keys[name] for name in names}
        return seal_to(recipient, encode(keys), spec.encode())

    def __contains__(self, name: str) -> bool:
        return name.partition("/")[0] in self._keys

    def __getitem__(self, name: str) -> Vault:
        if name not in self:
            raise RefusedError(f"There is no key here to the vault {name[:40]!r}.")
        return Vault(self.store.under(name), self._keys[name.partition("/")[0]])

    def stores(self, attempt: AttemptState) -> Stores:
        names = {each.index: shard_name(each.index) for each in attempt.pipelines}
        return Stores(
            models=self[MODELS],
            work=self[work_name(attempt)],
            shards={pipeline: self[name] for pipeline, name in names.items() if name in self},
            folds=self[FOLDS] if FOLDS in self else DiscardedBlobs(),
        )
