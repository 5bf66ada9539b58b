"""Finding a file's account, under whatever name or path it comes, and however it was edited."""

import logging
from pathlib import Path

from msgspec.structs import replace
from safetensors import SafetensorError

from tdml.core import Digest, TdmlError
from tdml_node.privacy.accounts import Accounts, AccountStore, DatasetFile
from tdml_node.privacy.fingerprints import digest_file, fingerprint_rows, share_a_row

_log = logging.getLogger(__name__)


class DatasetFiles:
    """A new file joins the account of each that has one of its rows, or that had its path."""

    def __init__(self, store: AccountStore) -> None:
        self._store = store
        self._digests: dict[Path, tuple[object, Digest]] = {}

    def identify(self, path: Path) -> Digest:
        """The digest of the file as it is now, which from then on has an account."""
        try:
            return self._identify(path)
        except (OSError, SafetensorError) as error:
            raise TdmlError(f"Cannot read the dataset {path}: {error}.") from None

    def _identify(self, path: Path) -> Digest:
        stamp, places = _stamp(path), {str(path.absolute()), str(path.resolve())}
        known = self._digests.get(path)
        digest = known[1] if known and known[0] == stamp else digest_file(path)
        with self._store.locked() as accounts:
            key, is_new = accounts.key, digest not in accounts.files
        prints = fingerprint_rows(path, key) if is_new else b""  # slow, so without the lock
        if _stamp(path) != stamp:
            raise TdmlError(f"The dataset {path} changed as it was read.")
        self._digests[path] = stamp, digest
        with self._store.locked() as accounts:
            now = (
                accounts
                if digest in accounts.files
                else self._add(accounts, digest, places, prints)
            )
            now = replace(now, paths=now.paths | dict.fromkeys(places, digest))
            if now != accounts:
                self._store.save(now)
        return digest

    def _add(self, accounts: Accounts, digest: Digest, places: set[str], prints: bytes) -> Accounts:
        replaced = {accounts.paths.get(place) for place in places}
        joined = {
            file.account
            for other, file in accounts.files.items()
            if other in replaced or self._may_overlap(file, prints)
        }
        account = min(joined, default=len(accounts.files))
        if joined:
            _log.warning("%s may hold rows of earlier files, and shares their budget.", min(places))
        else:
            _log.info("%s starts a privacy budget, kept in %s.", min(places), self._store.folder)
        files = {
            other: replace(file, account=account) if file.account in joined else file
            for other, file in accounts.files.items()
        }
        new = DatasetFile(account, self._store.keep_fingerprints(prints))
        return replace(accounts, files=files | {digest: new})

    def _may_overlap(self, file: DatasetFile, prints: bytes) -> bool:
        theirs = self._store.fingerprints(file.fingerprints)
        return theirs is None or share_a_row(prints, theirs)


def _stamp(path: Path) -> object:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
