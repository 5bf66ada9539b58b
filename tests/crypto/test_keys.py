import json

import pytest
from eth_account import Account

from tdml.cli.passwords import read_password
from tdml.core import FormatError, TdmlError, digest_of
from tdml.crypto.keys import Identity, load_keystore, save_keystore
from tdml.wallet import Wallet
from tests.wallets import seeded_wallet


@pytest.mark.parametrize("light", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_keystore_is_private_and_standard(tmp_path, light):
    path, wallet = tmp_path / "key.json", seeded_wallet()
    save_keystore(path, wallet, "pässword", light=light)
    keystore = json.loads(path.read_text())
    assert (keystore["crypto"]["kdfparams"]["n"] < 2**18) == light
    assert Account.decrypt(keystore, "pässword") == wallet.secret
    assert load_keystore(path, "pässword").address == wallet.address
    assert wallet.secret.hex() not in path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_wrong_password_is_named_as_such(tmp_path):
    save_keystore(tmp_path / "key.json", seeded_wallet(), "right", light=True)
    with pytest.raises(TdmlError, match=r"Wrong password for the keystore .*key\.json"):
        load_keystore(tmp_path / "key.json", "wrong")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "0x" + "ab" * 32,
        "[]",
        "7",
        "{}",
        '{"version": 9}',
        '{"version": 3, "crypto": {"kdf": "x"}}',
    ],
)
def test_a_file_that_is_no_keystore_is_named_and_not_quoted(tmp_path, text):
    (tmp_path / "key.json").write_text(text)
    with pytest.raises(FormatError, match="not an Ethereum keystore") as refusal:
        load_keystore(tmp_path / "key.json", "")
    assert "abab" not in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TdmlError, match="Cannot read the keystore"):
        load_keystore(tmp_path / "absent", "")
    with pytest.raises(TdmlError, match="Cannot read the password file"):
        read_password(tmp_path / "absent")


@pytest.mark.parametrize("ending", ["", "\n", "\r\n", "\r\n\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_a_password_reads_the_same_however_it_was_saved(tmp_path, mark, encoding, ending):
    (tmp_path / "password").write_bytes(f"{mark} pass wörd {ending}".encode(encoding))
    assert read_password(tmp_path / "password") == " pass wörd "


def test_derived_keys_never_change():
    """Registered certificates and stored blobs depend on these exact bytes."""
    identity = Identity(Wallet(bytes(range(1, 33))))
    assert digest_of(identity.certificate)[:16] == "c6959d802f919557"
    assert identity.sealing_key.hex()[:16] == "102c72b195036e66"
    assert identity.storage_key("jobs").hex()[:16] == "c1cc5a21167a1db4"


def test_derived_keys_differ_by_wallet_and_label_and_stay_out_of_reprs():
    identities = [Identity(seeded_wallet()), Identity(seeded_wallet())]
    keys = {one.storage_key(label) for one in identities for label in ("a", "b", "")}
    assert len(keys) == 6
    assert identities[0].certificate != identities[1].certificate
    assert len(identities[0].certificate) < 320
    assert repr(identities[0]) == f"Identity({identities[0].wallet.address})"
