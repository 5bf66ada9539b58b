"""Whatever happens to a file that is read back, it is made again, or named with the way out."""

import json
import re
import shutil
from functools import cache

import pytest
from msgspec.structs import replace

from tdml.chain.creation import Creation, creation_journal
from tdml.chain.sender import Sender, transaction_journal
from tdml.chain.sending.pending_tx import ContractCall, Fees, PendingTransaction
from tdml.core import DamagedFileError, TdmlError
from tdml.crypto.keys import load_keystore, save_keystore
from tdml.storage.folder import FolderStore
from tdml.storage.vault import Vault
from tdml_node.cli.keys import password_for
from tdml_node.devchain.chain import Chain
from tdml_node.devchain.database import Database
from tdml_node.privacy.accounts import AccountStore
from tdml_node.runtime.folder import NodeFolder
from tdml_node.runtime.moving_stake import _Move, stake_journal
from tdml_node.settings import DEV_PASSWORD
from tests.storage.damage import DAMAGES
from tests.wallets import seeded_wallet

WALLET = seeded_wallet()
CALL = ContractCall(WALLET.address, b"data", 10**18)
JOURNALS = {
    "journal.json": (
        transaction_journal,
        PendingTransaction(1, WALLET.address, CALL, 7, 21_000, (Fees(1, 10**9),), 100),
    ),
    "upgrade/contracts.json": (creation_journal, [Creation("0x" + "ab" * 32, 12)]),
    "upgrade/stake.json": (stake_journal, _Move(WALLET.address, 10**18, 3 * 10**18, 0)),
}
KEY, BLOB = bytes(32), b"weights" * 100
SIGNED = {"seat": (4, 1)}

each_damage = pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)


def vault_in(home):
    return Vault(FolderStore(home / "blobs"), KEY, FolderStore(home / "copies"))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A folder with every kind of file, and what reading it gives."""
    home = tmp_path_factory.mktemp("home")
    NodeFolder(home).claim("trainer")
    save_keystore(home / "keystore.json", WALLET, DEV_PASSWORD, light=True)
    for name, (journal, record) in JOURNALS.items():
        journal(home / name).write(record)
    with (store := AccountStore(home / "privacy", home)).locked() as accounts:
        store.save(replace(accounts, signed=SIGNED))
    digest, folder_at = vault_in(home).put(BLOB), cache(NodeFolder)  # which keeps its lock

    def read(home):
        (folder := folder_at(home)).claim("trainer")
        wallet = folder.wallet(password_for(folder.keystore, None, play_money=True))
        assert (folder.role(), wallet.address) == ("trainer", WALLET.address)
        for name, (journal, record) in JOURNALS.items():
            assert journal(home / name).read() == record
        with AccountStore(home / "privacy", home).locked() as accounts:
            assert accounts.signed == SIGNED
        assert vault_in(home).get(digest) == BLOB

    return home, read


@each_damage
def test_one_damaged_file_loses_nothing_unless_it_is_the_key(sound, damage, tmp_path):
    home, read = sound
    files = [each for each in sorted(home.rglob("*")) if each.is_file() and each.name != "lock"]
    assert len(files) == 14
    for number, file in enumerate(files):
        copy = shutil.copytree(home, tmp_path / str(number))
        damage(path := copy / file.relative_to(home))
        if file.name == "keystore.json":
            with pytest.raises(TdmlError, match=re.escape(str(path))):
                read(copy)
        else:
            read(copy)


@each_damage
@pytest.mark.parametrize("name", [*JOURNALS, "privacy/accounts"])
def test_a_journal_or_a_budget_with_no_sound_copy_is_named_and_never_begun_afresh(
    sound, name, damage, tmp_path
):
    home, read = sound
    path = shutil.copytree(home, tmp_path / "home") / name
    for each in (path, path.with_name(f"copy-of-{path.name}")):
        damage(each)
    for _ in range(2):
        with pytest.raises(TdmlError, match=rf"{re.escape(str(path))}.*([Dd]elete|Check the disk)"):
            read(tmp_path / "home")


def test_deleting_a_damaged_journal_as_its_error_says_is_enough(tmp_path):
    path, (_, pending) = tmp_path / "journal.json", JOURNALS["journal.json"]
    transaction_journal(path).write(pending)
    for each in list(tmp_path.iterdir()):
        DAMAGES["garbled"](each)
    with pytest.raises(DamagedFileError, match="delete the file"):
        Sender(None, WALLET, path)
    path.unlink()
    assert Sender(None, WALLET, path).recover() is None


def test_no_changed_digit_of_a_keystore_gives_another_key(tmp_path):
    save_keystore(path := tmp_path / "key.json", WALLET, "right", light=True)
    keystore = json.loads(path.read_text())
    crypto = keystore["crypto"]
    places = [(keystore, "address"), (crypto, "ciphertext"), (crypto, "mac")]
    for part, name in [*places, (crypto["cipherparams"], "iv"), (crypto["kdfparams"], "salt")]:
        sound = part[name]
        part[name] = sound[:-1] + ("1" if sound[-1] == "0" else "0")
        path.write_text(json.dumps(keystore))
        with pytest.raises(TdmlError, match=r"key\.json.* damaged.*backup"):
            load_keystore(path, "right")
        part[name] = sound


@pytest.mark.parametrize("damage", ["truncated", "emptied", "zero-filled", "unreadable", "page"])
def test_a_damaged_dev_chain_is_named_and_never_begun_afresh(damage, tmp_path):
    Chain(database := Database(tmp_path))
    database.close()
    path = tmp_path / "chain.sqlite"
    if damage == "page":
        path.write_bytes(path.read_bytes()[:-4096] + b"\xff" * 4096)
    else:
        DAMAGES[damage](path)
    with pytest.raises(TdmlError, match=rf"{re.escape(str(path))}.*another folder"):
        Database(tmp_path)
