"""A node's folder: its keystore, its journal and its blobs, for one daemon at a time."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from filelock import FileLock, Timeout
from msgspec import convert

from tdml.core import DamagedFileError, Record, StorageError, TdmlError, encode
from tdml.core.files import write_atomically
from tdml.crypto.keys import load_keystore, save_keystore
from tdml.storage.records import RecordFile
from tdml.wallet import Wallet

if TYPE_CHECKING:
    from tdml.chain.contracts import Contracts

_log = logging.getLogger(__name__)


class _Stamp(Record, frozen=True):
    role: Literal["trainer", "server", "validator", "chain"]


def deployment_name(contracts: "Contracts") -> str:
    """Its part of a node's store. Job numbers repeat from one deployment to the next."""
    return f"{contracts.connection.chain_id}-{contracts.address}"


class NodeFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.keystore = path / "keystore.json"
        self.journal = path / "journal.json"
        self.lock_file = path / "lock"
        self._stamp = RecordFile(path / "node.json", _Stamp, "It only names the folder's role.")
        self.chain = path / "chain"
        """What has been read of the chain."""
        self._lock = FileLock(self.lock_file, timeout=1, thread_local=False)

    def role(self) -> str | None:
        """That of the daemon which first claimed it."""
        return stamp.role if (stamp := self._stamp.read()) else None

    def check_role(self, role: str) -> None:
        if (owner := self.role()) not in (None, role):
            raise TdmlError(f"{self.path} belongs to a {owner}. Give this {role} its own --home.")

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
                f"Cannot use {error.filename or self.path}: {error.strerror}. Let this user write "
                "to it, or give another --home."
            ) from None
        try:
            self.check_role(role)
            if self.role():
                return
        except DamagedFileError as error:
            _log.warning("%s It is written afresh, for a %s.", error, role)
        # With no digest in front, so that the first release can still start in this folder.
        write_atomically(self._stamp.path, encode(convert({"role": role}, _Stamp)))

    def wallet(self, password: str, *, light: bool = False) -> Wallet:
        """The node's key, made and saved on first use."""
        if self.keystore.exists():
            return load_keystore(self.keystore, password)
        wallet = Wallet()
        save_keystore(self.keystore, wallet, password, light=light)
        return wallet
