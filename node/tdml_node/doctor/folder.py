"""Checks of a node's folder: whether a daemon runs in it, its key, its files and its disk."""

import fcntl
import os
from pathlib import Path

from tdml.chain.creation import creation_journal
from tdml.chain.sender import transaction_journal
from tdml.core import DamagedFileError
from tdml.core.units import format_bytes
from tdml.crypto.keys import keystore_address, load_keystore
from tdml.storage.folder import FolderStore
from tdml.wallet import Address
from tdml_node.cli.keys import refuse_throwaway
from tdml_node.compute.datasets import count_rows
from tdml_node.doctor.report import Report, Status
from tdml_node.doctor.subject import store_of
from tdml_node.privacy.accounts import AccountStore
from tdml_node.runtime.disk import free_bytes, nearest_existing
from tdml_node.runtime.folder import NodeFolder
from tdml_node.runtime.moving_stake import stake_journal
from tdml_node.settings import NodeSettings

_FULL_BYTES, _LOW_BYTES = 64 * 2**20, 2**30


def is_running(folder: NodeFolder) -> bool:
    """Whether a daemon holds its lock. Asking through filelock would write the file."""
    try:
        with folder.lock_file.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False


def check_key(
    report: Report, folder: NodeFolder, password: str | None, *, real_money: bool
) -> Address | None:
    address, path = None, folder.keystore
    if not os.path.lexists(path):
        report.warn(
            "key",
            f"There is no key at {path}.",
            "Give the daemon's --home and role. For a new node, `tdml-node account new` makes one.",
        )
        return None
    with report.checking("key"):
        address = keystore_address(path)
        if real_money:
            refuse_throwaway(path)
        if password is None:
            report.ok("key", f"It is {address}. No password was given, so none was tried.")
        else:
            load_keystore(path, password)
            report.ok("key", f"It is {address}, and the password opens it.")
    return address


def check_files(report: Report, folder: NodeFolder, settings: NodeSettings) -> None:
    before, upgrade = len(report.findings), folder.path / "upgrade"
    with report.checking("files"):
        try:
            folder.check_role(settings.role)
        except DamagedFileError as error:
            report.note("files", str(error), "The daemon writes it again when it starts.")
    with report.checking("files"):
        transaction_journal(folder.journal).read(restore=False)
    for journal in (
        transaction_journal(upgrade / "transaction.json"),
        creation_journal(upgrade / "contracts.json"),
        stake_journal(upgrade / "stake.json"),
    ):
        with report.checking("files", Status.WARNING):  # only `tdml-node upgrade` reads these
            journal.read(restore=False)
    if settings.datasets and settings.privacy_folder:
        with report.checking("files"):
            AccountStore(settings.privacy_folder, folder.path).check()
    if len(report.findings) == before:
        report.ok("files", "None that a start reads is damaged beyond repair.")
    for name, path in settings.datasets.items():
        with report.checking("dataset"):
            report.ok("dataset", f"{name!r} has {count_rows(path):,} rows.")


def check_disk(report: Report, settings: NodeSettings) -> None:
    store = store_of(settings)
    folders = [settings.home, *([store.path] if isinstance(store, FolderStore) else [])]
    for folder in folders if settings.store else folders[:1]:
        _check_room(report, folder)
    used_bytes, limit = store.used_bytes(), format_bytes(settings.disk_bytes)
    text = f"It stores {format_bytes(used_bytes)} of the {limit} that --disk allows."
    if used_bytes < settings.disk_bytes:
        report.ok("disk.limit", text)
    else:
        report.fail("disk.limit", text, "Raise --disk, or wait until its jobs are settled.")


def _check_room(report: Report, folder: Path) -> None:
    existing = nearest_existing(folder)
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        way_out = "Let this user write there, or give another --home or --store."
        return report.fail("disk.free", f"{existing} is no folder that it can write to.", way_out)
    free = free_bytes(folder)
    text = f"The disk of {folder} has {format_bytes(free)} free."
    if free >= _LOW_BYTES:
        return report.ok("disk.free", text)
    status = Status.FAILED if free < _FULL_BYTES else Status.WARNING
    return report.add("disk.free", status, text, "Free some space, or move --home or --store.")
