"""What each dataset has spent, and the folder that keeps that for all of a member's daemons."""

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import field
from msgspec.structs import replace

from tdml.core import (
    DamagedFileError,
    Digest,
    FormatError,
    MissingBlobError,
    Record,
    StorageError,
    TdmlError,
    digest_of,
)
from tdml.privacy.accounting import ROW_COUNT, Mechanism
from tdml.storage.folder import FolderStore
from tdml.storage.records import RecordFile, has_record, read_record, write_record

_ACCOUNTS, _FINGERPRINTS, _LAST_SEEN = "accounts", "fingerprints", "privacy-last-seen"
_LOCK_SECONDS = 120

_log = logging.getLogger(__name__)


class PrivacyLimitError(TdmlError):
    """The member's rows may not be used for that work, or it cannot tell that they may."""


class DatasetFile(Record, frozen=True):
    account: int
    """Files that may hold the same people have the same."""
    fingerprints: Digest
    noised_rows: int | None = None
    """Drawn once, and charged as `ROW_COUNT`."""


class Charge(Record, frozen=True):
    """What one seat has spent of one file under one plan."""

    seat: str
    file: Digest
    spent: Mechanism
    reserved_steps: int = 0
    reserved_until: float = 0
    """By the machine's clock, so that a daemon which never comes back frees what it held."""

    def reserved(self, now: float) -> int:
        return self.reserved_steps if now < self.reserved_until else 0


class Accounts(Record, frozen=True):
    key: bytes
    """Keys the fingerprints, and tells these accounts from any that were begun afresh."""
    serial: int = 0
    files: dict[Digest, DatasetFile] = field(default_factory=dict)
    """By the digest of their bytes."""
    paths: dict[str, Digest] = field(default_factory=dict)
    """What was last seen at each."""
    charges: tuple[Charge, ...] = ()
    signed: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By seat, the last round and attempt for which it has signed a commitment."""

    def files_with(self, file: Digest) -> list[Digest]:
        """All that share its account."""
        account = self.files[file].account
        return [digest for digest, each in self.files.items() if each.account == account]

    def history(self, file: Digest, reserved_at: float | None = None) -> list[Mechanism]:
        """All releases from the file's account, and with a time, those then reserved too."""
        files = self.files_with(file)
        counts = [ROW_COUNT for each in files if self.files[each].noised_rows is not None]
        return counts + [
            each.spent
            if reserved_at is None
            else replace(each.spent, steps=each.spent.steps + each.reserved(reserved_at))
            for each in self.charges
            if each.file in files
        ]

    def history_of_seat(self, seat: str) -> list[Mechanism]:
        own = [each for each in self.charges if each.seat == seat]
        return [ROW_COUNT] * len({each.file for each in own}) + [each.spent for each in own]


class _LastSeen(Record, frozen=True):
    key: bytes
    serial: int


class AccountStore:
    """Each daemon notes in its `home` how far the accounts had come, and refuses older ones."""

    def __init__(self, folder: Path, home: Path | None = None) -> None:
        self.folder, self._store = folder, FolderStore(folder)
        self._file = RecordFile(folder / _ACCOUNTS, Accounts, "Do not delete it.")
        self._home = FolderStore(home) if home else None
        self._threads, self._processes = threading.Lock(), FileLock(folder / "lock")

    def was_begun(self) -> bool:
        return has_record(self._store, _ACCOUNTS) or (self.folder / _FINGERPRINTS).exists()

    @contextmanager
    def locked(self) -> Iterator[Accounts]:
        """The accounts as they stand. Nobody else reads or writes them meanwhile."""
        with self._threads:
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                held = self._processes.acquire(_LOCK_SECONDS)
            except Timeout:
                raise StorageError(f"Another process does not let go of {self.folder}.") from None
            except OSError as error:
                raise StorageError(
                    f"Cannot use {error.filename or self.folder}: {error.strerror}. Let this user "
                    "write to it. A new --privacy-folder would forget what the rows have spent."
                ) from None
            with held:
                yield self._read()

    def save(self, accounts: Accounts) -> Accounts:
        """While `locked`. It returns once they are on the disk."""
        accounts = replace(accounts, serial=accounts.serial + 1)
        write_record(self._store, _ACCOUNTS, accounts, copy_synced=True)
        self._note_seen(accounts)
        return accounts

    def keep_fingerprints(self, prints: bytes) -> Digest:
        self._store.write(f"{_FINGERPRINTS}/{(digest := digest_of(prints))}", prints)
        return digest

    def fingerprints(self, digest: Digest) -> bytes | None:
        """None if they are lost."""
        with suppress(MissingBlobError, DamagedFileError):
            prints = b"".join(self._store.read(f"{_FINGERPRINTS}/{digest}"))
            if digest_of(prints) == digest:
                return prints
        return None

    def check(self) -> None:
        """Raise if the accounts could not be used. It writes nothing, and takes no lock."""
        self._load(restore=False)

    def _read(self) -> Accounts:
        accounts, seen = self._load(restore=True)
        if accounts is None:
            return self.save(Accounts(secrets.token_bytes(32)))
        if seen != _LastSeen(accounts.key, accounts.serial):
            self._note_seen(accounts)
        return accounts

    def _load(self, *, restore: bool) -> tuple[Accounts | None, _LastSeen | None]:
        """The accounts are None only if none were ever begun."""
        home = self._home
        try:
            # This one first: it is written last, so a save in between cannot put it ahead.
            seen = read_record(home, _LAST_SEEN, _LastSeen, restore=restore) if home else None
            accounts = self._file.read(restore=restore)
        except (FormatError, DamagedFileError) as error:
            raise self._lost("are damaged or cannot be read", f"{error} ") from None
        if accounts is None and (self.was_begun() or (home and has_record(home, _LAST_SEEN))):
            raise self._lost("are damaged or missing")
        if accounts and seen and (seen.key != accounts.key or seen.serial > accounts.serial):
            raise self._lost("are not the ones that this node last used, or are an older copy")
        return accounts, seen

    def _note_seen(self, accounts: Accounts) -> None:
        try:
            if self._home:
                write_record(self._home, _LAST_SEEN, _LastSeen(accounts.key, accounts.serial))
        except StorageError as error:  # raising would have a saved charge made again
            _log.warning("%s", error)

    def _lost(self, how: str, cause: str = "") -> PrivacyLimitError:
        return PrivacyLimitError(
            f"The privacy accounts in {self.folder} {how}, so what the rows have spent is unknown. "
            f"{cause}Put the folder back as it last was, or name its new place with "
            "--privacy-folder."
        )
