import random

import pytest
from eth_account import Account
from eth_account.messages import encode_defunct
from eth_keys.backends import NativeECCBackend
from eth_keys.constants import SECPK1_N
from eth_keys.datatypes import PrivateKey

from tdml import wallet
from tdml.core import TdmlError, digest_of
from tdml.wallet import BtclibBackend, Wallet, parse_address, recover, recover_hash

WALLET = Wallet(bytes(range(1, 33)))


@pytest.fixture(params=["installed", "btclib"])
def backend(request, monkeypatch):
    """The backend that this Python gets, and the one that Python 3.14 gets."""
    if request.param == "btclib":
        pytest.importorskip("btclib_secp256k1")
        monkeypatch.setattr(wallet, "_BACKEND", BtclibBackend())


def test_every_backend_signs_and_recovers_alike(backend):
    draw = random.Random(0)
    for _ in range(20):
        signer, message_hash = Wallet(draw.randbytes(32)), draw.randbytes(32)
        reference = PrivateKey(signer.secret, NativeECCBackend())
        v, r, s = reference.sign_msg_hash(message_hash).vrs
        signature = r.to_bytes(32) + s.to_bytes(32) + bytes([27 + v])
        mirrored = r.to_bytes(32) + (SECPK1_N - s).to_bytes(32) + bytes([28 - v])
        assert signer.address == reference.public_key.to_checksum_address()
        assert signer.sign_hash(message_hash) == signature
        assert recover_hash(message_hash, signature) == signer.address
        assert recover_hash(message_hash, mirrored) == signer.address


def test_the_key_signs_transactions(backend):
    signer = Wallet(WALLET.secret)
    fields = {"nonce": 0, "gas": 21_000, "gasPrice": 1, "chainId": 1, "to": signer.address}
    signed = Account.sign_transaction(fields, signer.signing_key)
    assert Account.recover_transaction(signed.raw_transaction) == WALLET.address


def test_a_signature_is_good_for_one_purpose_and_message():
    signature = WALLET.sign("call", b"hello")
    assert recover("call", b"hello", signature) == WALLET.address
    assert recover("boundary", b"hello", signature) != WALLET.address
    assert recover("call", b"hellO", signature) != WALLET.address


def test_other_ethereum_tools_can_check_a_signature():
    message = encode_defunct(text=f"TDML call {digest_of(b'hello')}")
    signer = Account.recover_message(message, signature=WALLET.sign("call", b"hello"))
    assert signer == WALLET.address == Account.from_key(WALLET.secret).address


OFF_THE_CURVE = (5).to_bytes(32) * 2 + b"\x1b"


@pytest.mark.parametrize(
    "signature", [b"", bytes(65), bytes(64) + b"\x1b", b"\xff" * 64 + b"\x1c", OFF_THE_CURVE]
)
def test_a_malformed_signature_has_no_signer(signature, backend):
    assert recover("call", b"hello", signature) is None


def test_the_secret_stays_out_of_the_repr():
    assert repr(WALLET) == f"Wallet({WALLET.address})"


def test_an_address_is_read_in_any_case():
    for text in (WALLET.address.lower(), WALLET.address.upper(), f" {WALLET.address[2:]}\n"):
        assert parse_address(text) == WALLET.address
    with pytest.raises(TdmlError, match="40 hex digits"):
        parse_address(WALLET.address[:-1])


def test_a_wallet_is_not_taken_for_an_eth_account():
    """`Client` knows one of those by its `key`."""
    assert not hasattr(WALLET, "key")
