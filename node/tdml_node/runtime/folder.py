"""A node's folder: its keystore, its journal and its blobs, for one daemon at a time."""

from pathlib import Path

from filelock import FileLock, Timeout

from tdml.core import Record, StorageError, TdmlError, decode, encode
from tdml.core.files import write_atomically
from tdml.crypto.keys import load_keystore, save_keystore
from tdml.wallet import Wallet


class _Stamp(Record, frozen=True):
    role: str


class NodeFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.keystore = path / "keystore.json"
        self.journal = path / "journal.json"
        self._lock = FileLock(path / "lock", timeout=1, thread_local=False)

    def claim(self, role: str) -> None:
        """Take the folder until this process ends."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise TdmlError(
                f"Another daemon is using {self.path}. Stop it, or give this one its own --home."
            ) from None
        except OSError as error:
            raise StorageError(
                f"Cannot use {self.path}: {error.strerror}. Give another --home."
            ) from None
        stamp = self.path / "node.json"
        if not stamp.exists():
            write_atomically(stamp, encode(_Stamp(role)))
        if (owner := decode(stamp.read_bytes(), _Stamp).role) != role:
            raise TdmlError(f"{self.path} belongs to a {owner}. Give this {role} its own --home.")

    def wallet(self, password: str, *, light: bool = False) -> Wallet:
        """The node's key, made and saved on first use."""
        if self.keystore.exists():
            return load_keystore(self.keystore, password)
        wallet = Wallet()
        save_keystore(self.keystore, wallet, password, light=light)
        return wallet
