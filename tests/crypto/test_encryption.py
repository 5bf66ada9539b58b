import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdml.crypto.encryption import (
    decrypt_stream,
    encrypt_stream,
    encrypt_to,
    encrypted_size,
    new_key,
    plain_size,
)
from tdml.crypto.keys import Identity
from tdml.errors import FormatError
from tdml.wallet import Wallet

KEY = bytes(range(32))


def seal(data):
    return b"".join(encrypt_stream(KEY, [data], b"here"))


def decrypt(*pieces, key=KEY, context=b"here"):
    return b"".join(decrypt_stream(key, pieces, context))


def test_only_the_recipient_opens_a_sealed_key_and_only_in_its_context():
    recipient, key = Identity(Wallet()), new_key()
    sealed = encrypt_to(recipient.sealing_key, key, b"job 1")
    assert key not in sealed and recipient.decrypt(sealed, b"job 1") == key
    for identity, data, context in [
        (Identity(Wallet()), sealed, b"job 1"),
        (recipient, sealed, b"job 2"),
        *((recipient, sealed[:size], b"job 1") for size in range(len(sealed))),
    ]:
        with pytest.raises(FormatError, match="Cannot unseal"):
            identity.decrypt(data, context)


@pytest.mark.parametrize("public_key", [b"", b"short", bytes(32)])
def test_a_bad_public_key_is_a_format_error(public_key):
    with pytest.raises(FormatError, match="not a sealing key"):
        encrypt_to(public_key, b"secret", b"")


@pytest.mark.parametrize("size", [0, 1, 16383, 16384, 16385, 32768, 2**20, 2**20 + 1])
def test_a_stream_opens_however_it_is_cut_and_its_size_is_known_in_advance(size):
    data = os.urandom(size)
    sealed = seal(data)
    assert decrypt(sealed[:2], b"", sealed[2:9], sealed[9:70], sealed[70:]) == data
    assert (len(sealed), size) == (encrypted_size(size), plain_size(len(sealed)))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, encrypted_size(40_000) - 1))
def test_a_stream_with_a_flipped_missing_or_extra_byte_does_not_open(place):
    sealed = seal(bytes(40_000))
    flipped = sealed[:place] + bytes([sealed[place] ^ 1]) + sealed[place + 1 :]
    for damaged in (flipped, sealed[:place], sealed + b"\0"):
        with pytest.raises(FormatError):
            decrypt(damaged)


def test_a_stream_opens_only_with_its_key_and_context():
    for wrong in ({"key": new_key()}, {"context": b"there"}):
        with pytest.raises(FormatError, match="Cannot unseal"):
            decrypt(seal(b"secret"), **wrong)


def test_an_unknown_version_gets_a_clear_message():
    with pytest.raises(FormatError, match=r"format version 2.*Upgrade"):
        decrypt(b"TDML\x02" + seal(b"secret")[5:])


def test_a_stream_sealed_by_the_first_release_opens():
    sealed = bytes.fromhex(
        "54444d4c01db37c9d4b293a9cf341ca35a8b00034890f1d7b4da6a2ac0372873ff7689b3533adf2742"
        "645d5a0d446deadd018b834cd11e206266837cbb453359a376ed2372107b140231d8666d5416f155"
    )
    assert decrypt(sealed) == b"kept"
