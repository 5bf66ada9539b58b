"""The rules by which a job's blobs are read from its validator, whoever reads them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property

from tdml.core import Digest, MissingBlobError, decode
from tdml.modes import mode_of
from tdml.modes.base import Mode
from tdml.services.job_vaults import MODELS, SPEC, JobVaults, shard_name
from tdml.training.parts import Snapshot
from tdml.training.spec import MAX_SPEC_BYTES, JobSpec


class JobReader(ABC):
    """A validator reads an upload by these rules too, so it accepts none that a panel refuses."""

    def __init__(self, spec: Digest) -> None:
        self._spec_digest = spec

    @property
    @abstractmethod
    def vaults(self) -> JobVaults: ...

    @abstractmethod
    def _obtain(self, name: str, digests: Iterable[Digest], limit_bytes: int) -> None:
        """See to it that the blobs are in the vault, or raise a `TdmlError`."""

    @cached_property
    def spec(self) -> JobSpec:
        return decode(self._record(SPEC, self._spec_digest), JobSpec)

    @cached_property
    def mode(self) -> Mode:
        return mode_of(self.spec)

    @cached_property
    def blob_limit_bytes(self) -> int:
        return self.mode.blob_limit_bytes()

    def fetch(self, name: str, digests: Iterable[Digest], limit_bytes: int = 0) -> None:
        self._obtain(name, digests, limit_bytes or self.blob_limit_bytes)

    def fetch_model(
        self,
        digest: Digest,
        wanted: Callable[[Snapshot], list[Digest]] = lambda whole: whole.digests,
    ) -> Snapshot:
        snapshot = decode(self._record(MODELS, digest), Snapshot)
        self.fetch(MODELS, wanted(snapshot))
        return snapshot

    def fetch_shard(self, shard: int) -> None:
        self.fetch(shard_name(shard), self.spec.shards[shard].digests)

    def _record(self, name: str, digest: Digest) -> bytearray:
        self.fetch(name, [digest], MAX_SPEC_BYTES)
        try:
            return self.vaults[name].get(digest)
        except MissingBlobError:  # the copy here was damaged
            self.fetch(name, [digest], MAX_SPEC_BYTES)
            return self.vaults[name].get(digest)
