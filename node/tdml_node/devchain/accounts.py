"""Accounts as py-evm sees them: undoable changes over the database's flat state."""

from collections.abc import Callable

from eth.db.backends.memory import MemoryDB
from eth.db.journal import JournalDB
from eth_utils.crypto import keccak

_BALANCE, _NONCE, _CODE, _STORAGE, _WARM = b"b", b"n", b"c", b"s", b"w"


class Accounts:
    """Stands in for py-evm's `AccountDB` during one transaction, under the same method names.

    Nobody asks a dev chain for Merkle proofs, so it spares itself the trie.
    """

    def __init__(self, read: Callable[[bytes], bytes]) -> None:
        self.state_root, self._read, self._journal = b"", read, JournalDB(MemoryDB())
        self.record, self.commit = self._journal.record, self._journal.commit
        self.discard = self._journal.discard

    def changes(self) -> dict[bytes, bytes]:
        written = self._journal.diff().pending_items()
        return {key: new for key, new in written if key[:1] != _WARM and new != self._read(key)}

    def get(self, key: bytes) -> bytes:
        return self._journal[key] if key in self._journal else self._read(key)

    def get_number(self, key: bytes) -> int:
        return int.from_bytes(self.get(key))

    def set_number(self, key: bytes, value: int) -> None:
        self._journal[key] = value.to_bytes(32).lstrip(b"\0")

    def get_balance(self, address: bytes) -> int:
        return self.get_number(_BALANCE + address)

    def set_balance(self, address: bytes, balance: int) -> None:
        self.set_number(_BALANCE + address, balance)

    def get_nonce(self, address: bytes) -> int:
        return self.get_number(_NONCE + address)

    def increment_nonce(self, address: bytes) -> None:
        self.set_number(_NONCE + address, self.get_nonce(address) + 1)

    def get_code(self, address: bytes) -> bytes:
        return self.get(_CODE + address)

    def set_code(self, address: bytes, code: bytes) -> None:
        self._journal[_CODE + address] = code

    def get_code_hash(self, address: bytes) -> bytes:
        return keccak(self.get_code(address))

    def get_storage(self, address: bytes, slot: int, from_journal: bool = True) -> int:
        """Without `from_journal`, the value as the transaction found it."""
        key = _STORAGE + address + slot.to_bytes(32)
        return int.from_bytes(self.get(key) if from_journal else self._read(key))

    def set_storage(self, address: bytes, slot: int, value: int) -> None:
        self.set_number(_STORAGE + address + slot.to_bytes(32), value)

    def delete_storage(self, address: bytes) -> None:
        # Since Cancun only an account made in this transaction can go, so the disk has none of it.
        for key in self._journal.diff().pending_keys():
            if key.startswith(_STORAGE + address):
                self._journal[key] = b""

    def delete_account(self, address: bytes) -> None:
        self.delete_storage(address)
        for kind in (_BALANCE, _NONCE, _CODE):
            self._journal[kind + address] = b""

    def account_has_code_or_nonce(self, address: bytes) -> bool:
        return bool(self.get_nonce(address) or self.get_code(address))

    def account_exists(self, address: bytes) -> bool:
        return self.account_has_code_or_nonce(address) or self.get_balance(address) > 0

    def account_is_empty(self, address: bytes) -> bool:
        return not self.account_exists(address)

    def touch_account(self, address: bytes) -> None:
        """An empty account and a missing one are the same here, so there is nothing to note."""

    def is_address_warm(self, address: bytes) -> bool:
        return _WARM + address in self._journal

    def mark_address_warm(self, address: bytes) -> None:
        self._journal[_WARM + address] = b""

    def is_storage_warm(self, address: bytes, slot: int) -> bool:
        return _WARM + address + slot.to_bytes(32) in self._journal

    def mark_storage_warm(self, address: bytes, slot: int) -> None:
        self._journal[_WARM + address + slot.to_bytes(32)] = b""
