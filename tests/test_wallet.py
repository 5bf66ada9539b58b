import pytest
from eth_account import Account
from eth_account.messages import encode_defunct

from tdml.digests import digest_of
from tdml.errors import TdmlError
from tdml.wallet import Wallet, parse_address, recover

WALLET = Wallet(bytes(range(1, 33)))


def test_a_signature_is_good_for_one_purpose_and_message():
    signature = WALLET.sign("call", b"hello")
    assert recover("call", b"hello", signature) == WALLET.address
    assert recover("boundary", b"hello", signature) != WALLET.address
    assert recover("call", b"hellO", signature) != WALLET.address


def test_other_ethereum_tools_can_check_a_signature():
    message = encode_defunct(text=f"TDML call {digest_of(b'hello')}")
    signer = Account.recover_message(message, signature=WALLET.sign("call", b"hello"))
    assert signer == WALLET.address == Account.from_key(WALLET.secret).address


@pytest.mark.parametrize("signature", [b"", bytes(65), bytes(64) + b"\x1b", b"\xff" * 64 + b"\x1c"])
def test_a_malformed_signature_has_no_signer(signature):
    assert recover("call", b"hello", signature) is None


def test_the_secret_stays_out_of_the_repr():
    assert repr(WALLET) == f"Wallet({WALLET.address})"


def test_an_address_is_read_in_any_case():
    for text in (WALLET.address.lower(), WALLET.address.upper(), f" {WALLET.address[2:]}\n"):
        assert parse_address(text) == WALLET.address
    with pytest.raises(TdmlError, match="40 hex digits"):
        parse_address(WALLET.address[:-1])
