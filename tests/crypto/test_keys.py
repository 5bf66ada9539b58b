import json
import math
import unicodedata

import pytest
from eth_account import Account

from tdml.cli.passwords import read_password
from tdml.core import FormatError, TdmlError, digest_of
from tdml.crypto.key_derivation import absurd_cost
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


@pytest.mark.parametrize("address", [None, "one1pdv9lrdwl0rg5vglh4xtyrv3wjk3wsqket7zxy", "xdc{}"])
def test_a_keystore_opens_however_its_wallet_writes_the_address(tmp_path, address):
    path, wallet = tmp_path / "key.json", seeded_wallet()
    save_keystore(path, wallet, "", light=True)
    written = {"address": address and address.format(wallet.address[2:])}
    path.write_text(json.dumps(json.loads(path.read_text()) | written))
    assert load_keystore(path, "").address == wallet.address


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
        pytest.param('{"a":' * 10**5, id="deep"),
        '{"version": 3, "crypto": {"kdf": "x"}}',
    ],
)
def test_a_file_that_is_no_keystore_is_named_and_not_quoted(tmp_path, text):
    (tmp_path / "key.json").write_text(text)
    with pytest.raises(FormatError, match="not an Ethereum keystore") as refusal:
        load_keystore(tmp_path / "key.json", "")
    assert "abab" not in str(refusal.value)


@pytest.mark.parametrize("kdf", ["scrypt", "pbkdf2"])
@pytest.mark.parametrize("saved_as", ["NFC", "NFD", "NFKC", "NFKD"])
def test_a_password_works_in_either_unicode_form_whichever_tool_saved_it(tmp_path, kdf, saved_as):
    path, wallet, password = tmp_path / "key.json", seeded_wallet(), "pässwörd 한글 ½"
    keystore = Account.encrypt(wallet.secret, unicodedata.normalize(saved_as, password), kdf, 16)
    path.write_text(json.dumps(keystore))
    for form in ("NFC", "NFD"):
        assert load_keystore(path, unicodedata.normalize(form, password)).secret == wallet.secret
    with pytest.raises(TdmlError, match="Wrong password"):
        load_keystore(path, password.replace("ä", "a"))


@pytest.mark.parametrize("spelling", [str.lower, str.upper])
@pytest.mark.parametrize(
    ("kdf", "settings"),
    [
        *(("scrypt", {"dklen": each}) for each in (math.inf, math.nan, 10**12, -1, "32", None)),
        *(("scrypt", each) for each in ({"n": 2**40}, {"r": 2**20}, {"p": 10**9}, {"n": 2**21})),
        ("scrypt", {"n": 2**18, "p": 200}),
        *(("pbkdf2", each) for each in ({"c": 2**31 - 1}, {"dklen": 2**30})),
    ],
)
def test_absurd_work_is_refused_before_any_is_done(tmp_path, monkeypatch, kdf, settings, spelling):
    keystore = Account.encrypt(seeded_wallet().secret, "", kdf, 16)
    crypto = keystore.pop("crypto")
    changed = {spelling(key): each for key, each in (crypto.pop("kdfparams") | settings).items()}
    keystore[spelling("crypto")] = crypto | {spelling("kdfparams"): changed}
    (tmp_path / "key.json").write_text(json.dumps(keystore))
    monkeypatch.setattr(Account, "decrypt", lambda *_: pytest.fail("It began the work."))
    with pytest.raises(FormatError, match=r"key\.json is damaged, or no wallet wrote it"):
        load_keystore(tmp_path / "key.json", "")


def test_the_costliest_settings_of_wallets_are_allowed():
    for settings in ({"n": 2**20, "r": 8, "p": 1}, {"n": 2**18, "r": 1, "p": 8}, {"c": 10**6}):
        assert absurd_cost({"crypto": {"kdfparams": settings | {"dklen": 32}}}) is None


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
