"""The samples that wait for their replay."""

import threading
from contextlib import suppress

from tdml.core import Bytes, Record, StorageError
from tdml.rpc.errors import NotYetError
from tdml.serving.evidence import Claim
from tdml.storage.records import read_record, write_record
from tdml.storage.vault import Vault
from tdml.wallet import Address

MAX_SAMPLES = 64
MAX_BYTES = 256 * 2**20
"""Of their inputs together. One sample is taken whatever its size."""
_INDEX = "queue"


class Queued(Record, frozen=True):
    seats: tuple[Address, ...]
    claims: tuple[Claim, ...]
    """By stage, like `seats`."""
    size_bytes: int

    @property
    def input(self) -> str:
        return self.claims[0].signed.answer.input


class _Index(Record, frozen=True):
    samples: tuple[Queued, ...] = ()
    replayed: int = 0
    dropped: int = 0


class SampleQueue:
    """It survives a restart. Its properties read memory alone, and take no lock."""

    def __init__(self, vault: Vault) -> None:
        """The vault's store must hold nothing else."""
        self._vault, self._lock = vault, threading.Lock()
        self._index = read_record(vault.store, _INDEX, _Index) or _Index()

    @property
    def samples(self) -> tuple[Queued, ...]:
        """The oldest first. One stays here until it is `finish`ed."""
        return self._index.samples

    @property
    def replayed(self) -> int:
        return self._index.replayed

    @property
    def dropped(self) -> int:
        return self._index.dropped

    def add(self, sample: Queued, packed: Bytes) -> bool:
        """False if it is queued already. Raises `NotYetError` while the queue is full."""
        with self._lock:
            if sample in (held := self.samples):
                return False
            size_bytes = sum(each.size_bytes for each in (*held, sample))
            if held and (len(held) >= MAX_SAMPLES or size_bytes > MAX_BYTES):
                raise NotYetError(f"The validator has {len(held)} samples to replay first.")
            self._vault.put(packed)
            index = _Index((*held, sample), self.replayed, self.dropped)
            write_record(self._vault.store, _INDEX, index)
            self._index = index
            return True

    def input_of(self, sample: Queued) -> bytearray:
        return self._vault.get(sample.input)

    def finish(self, sample: Queued, *, replayed: bool) -> None:
        with self._lock:
            left = tuple(each for each in self.samples if each != sample)
            self._index = _Index(left, self.replayed + replayed, self.dropped + (not replayed))
            with suppress(StorageError):  # at worst it is replayed again after a restart
                write_record(self._vault.store, _INDEX, self._index)
                if all(each.input != sample.input for each in left):
                    self._vault.delete(sample.input)
